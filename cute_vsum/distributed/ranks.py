"""The collectives. All are all-reduces of integers, which every backend has and which no order can change."""

from collections.abc import Callable, Sequence
from functools import wraps
from math import prod
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.distributed import epilogues
from cute_vsum.runtime import states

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
        _add_words(own, group)
        states.normalize(own)


def gather(own: Tensor, groups: RankGrid) -> Tensor:
    """Join the ranks' tensors along dimension 0. Their elements are of 8 or 16 bytes."""
    for group in groups:
        slots = own.new_zeros((group.size(), *own.shape))
        slots[group.rank()] = own
        _add_words(slots.view(-1).view(torch.int64), group)  # adding zeros keeps every bit
        own = slots.flatten(0, 1)
    return own


def total(subtotals: Tensor, groups: RankGrid, dtype: torch.dtype) -> Tensor:
    """Add along dimension 0 and over the ranks, exactly and so alike on each, and round once."""
    result: Tensor = _Total.apply(subtotals, groups, dtype)
    return result


def _add_words(words: Tensor, group: Group) -> None:
    """Gradients that are offloaded to the host may have no group but NCCL's."""
    carried = words if words.is_cuda or "cpu:" in dist.get_backend_config(group) else words.cuda()
    dist.all_reduce(carried, group=group)
    if carried is not words:
        words.copy_(carried)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, subtotals: Tensor, groups: RankGrid, dtype: torch.dtype) -> Tensor:
        ctx.facts = groups, subtotals.shape, subtotals.dtype
        step = max(MAX_GATHERED // (len(subtotals) * prod(group.size() for group in groups)), 1)
        if subtotals[0].numel() <= step:
            return epilogues.of_subtotals(gather(subtotals, groups), dtype)
        chunks = [
            epilogues.of_subtotals(gather(part, groups), dtype)
            for part in subtotals.flatten(1).split(step, 1)
        ]
        return torch.cat(chunks).view(subtotals.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        groups, shape, dtype = ctx.facts
        return _Spread.apply(gradient.to(dtype), groups).expand(shape), None, None


class _Spread(torch.autograd.Function):
    """Each rank goes on to its own use of a replicated value, so their derivatives must be added."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, groups: RankGrid) -> Tensor:
        ctx.groups = groups
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return total(gradient[None], ctx.groups, gradient.dtype), None
