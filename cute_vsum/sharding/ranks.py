"""The collectives. They move bits or add integers, so no order among the ranks can change a result."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from math import prod
from typing import ParamSpec, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.ir import NO_EXTRAS, Along, Reduction
from cute_vsum.ops import autograd
from cute_vsum.runtime import states
from cute_vsum.sharding import subtotals

Group: TypeAlias = "dist.ProcessGroup"
RankGrid: TypeAlias = Sequence[Group]  # the axes of a grid of ranks
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_GATHERED = 2**24  # subtotals at once; bounds the memory of a sum with many outputs


def between_graphs(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `torch.compiler.disable`, which would import the compiler along with this package."""

    @wraps(function)
    def untraced(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        run = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return run(*arguments, **keywords)

    return untraced


def checked_group(group: object) -> Group:
    """Return the group, or the default one."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("there is no process group; call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in group; call on the group's own ranks only")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, as from mesh.get_group(), not {type(group).__name__}")
    return group


def add_states(own: Tensor, groups: RankGrid) -> None:
    """Replace exact states with their sums over the ranks."""
    for group in groups:
        carried = _for_backend(own, group)
        dist.all_reduce(carried, group=group)
        states.normalize(own.copy_(carried))


def gather(own: Tensor, groups: RankGrid) -> Tensor:
    """Join the ranks' tensors along dimension 0."""
    for group in groups:
        carried = _for_backend(own, group).contiguous()
        slots = carried.new_empty((group.size(), *own.shape))
        dist.all_gather(list(slots), carried, group=group)
        own = slots.flatten(0, 1).to(own.device)
    return own


def total(own: Tensor, groups: RankGrid, dtype: torch.dtype) -> Tensor:
    """Add over the ranks, exactly and so alike on each, and round once. No gradient flows through it."""
    parts = (
        own.detach().reshape(1, -1).split(max(MAX_GATHERED // prod(group.size() for group in groups), 1), 1)
    )
    first, *others = (subtotals.rounded(gather(part, groups), dtype) for part in parts)
    return (torch.cat([first, *others]) if others else first).view(own.shape)


def as_total_of(own: Tensor, value: Tensor, groups: RankGrid) -> Tensor:
    """Take a total that every rank has, and give it the derivatives of this rank's subtotal."""
    if not (own.requires_grad and torch.is_grad_enabled()):
        return value
    result = with_derivatives_of(own, value)
    result.register_hook(partial(_as_replicated, groups))
    return result


def with_derivatives_of(own: Tensor, value: Tensor) -> Tensor:
    """It is recorded as a sum of one term."""
    reduction = Reduction(mapping=Along((0,)))
    return autograd.record(lambda *_: (value.clone(),), reduction, [own[None]], NO_EXTRAS)[0]


def _as_replicated(groups: RankGrid, gradient: Tensor | None) -> Tensor | None:
    """Each rank goes on to its own use of a total's gradient, so their derivatives in it must be added."""
    if gradient is None or not (gradient.requires_grad and torch.is_grad_enabled()):
        return gradient
    shared = gradient.view_as(gradient)
    shared.register_hook(
        lambda own: None if own is None else as_total_of(own, total(own, groups, own.dtype), groups)
    )
    return shared


def _for_backend(tensor: Tensor, group: Group) -> Tensor:
    """Gradients that are offloaded to the CPU may have no group but NCCL's."""
    return tensor if tensor.is_cuda or "cpu:" in dist.get_backend_config(group) else tensor.cuda()
