"""The sum or mean of the plain tensors that a process group's ranks each pass."""

from math import prod

from torch import Tensor

from cute_vsum.ir import Along, Extras, Reduction
from cute_vsum.plan.superaccumulator import LOG_MAX_TERMS
from cute_vsum.runtime import checks, memory
from cute_vsum.sharding import many, ranks, shards
from cute_vsum.sharding.across import SumAcross
from cute_vsum.sharding.ranks import Group
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import is_transformed, may_be_dual


@ranks.between_graphs
def run_in_group(
    group: Group, reduction: Reduction, tensors: Tensors, out: Tensor | None, extras: Extras
) -> Tensor:
    """The ranks' tensors may differ in the extents that are summed."""
    group = ranks.checked_group(group)
    if not isinstance(reduction.mapping, Along):
        raise ValueError("by does not go with group; sum by groups on each rank, and all-reduce the results")
    if shards.has_dtensor([*tensors, out]):
        raise TypeError("group is for plain tensors; leave it out to sum a DTensor, or pass its .to_local()")
    reduction, shape = checks.resolve(reduction, tensors, out, None)
    if is_transformed() or any(map(may_be_dual, tensors)):
        raise RuntimeError("a sum with group has no forward mode and no torch.func transforms; use backward")
    if out is not None:
        checks.check_no_derivative([*tensors, out])
        shards.target_of(out)
    for name, tensor in zip(reduction.operands, tensors, strict=True):
        if memory.are_plain([tensor]):
            memory.readable([tensor], [name])
    checks.check_count("the input", tensors[0].numel() // max(prod(shape), 1), is_exact=True)
    result = SumAcross(reduction, tensors, extras.numbers, [group], 2**LOG_MAX_TERMS * group.size()).result()
    return many.delivered(result, out)
