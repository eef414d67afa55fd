"""Sums whose terms lie on several ranks. Each rank sums its own, and the unrounded subtotals meet.

Nothing here imports torch.distributed.tensor until it is given a DTensor: that would load torch's compiler.
"""

from cute_vsum.distributed.many import run_list
from cute_vsum.distributed.one import run_one
from cute_vsum.distributed.ranks import add_states, checked_group
from cute_vsum.distributed.shards import expanded, has_dtensor, is_dtensor, local_of, view_as_real
from cute_vsum.distributed.shares import Kind, kinds_of
from cute_vsum.distributed.stages import largest, listed_for, run_across
