"""The transpose of a sum by groups: each row gets its group's value."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cute_vsum.ops import operators
from cute_vsum.runtime.options import Grouping, Options
from cute_vsum.support import torch_private


def row_groups(by: Grouping, rows: slice) -> Tensor:
    """Return each of these rows' group, or the number of groups for a row that has none."""
    if by.size is None:
        positions = torch.arange(rows.start, rows.stop, device=by.labels.device)
        groups = torch.searchsorted(by.labels.long().contiguous(), positions, right=True) - 1
    else:
        groups = by.labels[rows].long()
    return torch.where(groups < 0, by.groups, groups)


def with_empty_group(tensor: Tensor, dim: int) -> Tensor:
    """Append the zeros that rows of no group get."""
    if not torch_private.may_hold(tensor.shape[dim] > 0):  # under vmap, `cat` can fail on an empty vector
        return pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, 1))
    return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])], dim)


def gather(tensor: Tensor, groups: Tensor, dim: int, precision: str) -> Tensor:
    if not torch.is_grad_enabled():
        return tensor.index_select(dim, groups)
    gathered: Tensor = _Gather.apply(tensor, groups, dim, precision)
    return gathered


class _Gather(torch.autograd.Function):
    """`index_select`, whose own backward would add in an order that changes from run to run."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, groups: Tensor, dim: int, precision: str) -> Tensor:
        return tensor.index_select(dim, groups)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int, str], output: Tensor) -> None:
        tensor, groups, ctx.dim, ctx.precision = inputs
        ctx.size = tensor.shape[ctx.dim]
        ctx.save_for_backward(groups)
        ctx.save_for_forward(groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        options = Options((ctx.dim,), dtype=gradient.dtype, precision=ctx.precision)
        by = Grouping(ctx.saved_tensors[0], ctx.size)
        return operators.call(options.grouped(by), [gradient])[0], None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        with torch_private.forward_mode(True):  # as in `autograd.Sum.jvp`
            return gather(tangent, ctx.saved_tensors[0], ctx.dim, ctx.precision)
