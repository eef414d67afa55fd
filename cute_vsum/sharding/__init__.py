"""Sums whose terms lie on several ranks. Each rank sums its own, and the unrounded subtotals meet.

Nothing here imports torch.distributed.tensor until it is given a DTensor: that would load torch's compiler.
"""

from cute_vsum.sharding.in_group import run_in_group
from cute_vsum.sharding.many import run_list
from cute_vsum.sharding.one import run_one
from cute_vsum.sharding.ranks import add_states, checked_group
from cute_vsum.sharding.shards import expanded, has_dtensor, is_dtensor, local_of, view_as_real
from cute_vsum.sharding.shares import Kind, kinds_of
from cute_vsum.sharding.stages import largest, listed_for, run_across
