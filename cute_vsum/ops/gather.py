"""The transpose of a sum by groups: each row gets its group's value."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cute_vsum.ir import Extras, Gathered, Grouped, Reduction
from cute_vsum.ops import operator
from cute_vsum.runtime.checks import NAMES
from cute_vsum.support import torch_private


def row_groups(mapping: Grouped, labels: Tensor, size: int, rows: slice) -> Tensor:
    """Return each of these rows' group, or the number of groups for a row that has none."""
    if mapping.labels == "offsets":
        positions = torch.arange(rows.start, rows.stop, device=labels.device)
        groups = torch.searchsorted(labels.long().contiguous(), positions, right=True) - 1
    else:
        groups = labels[rows].long()
    return torch.where(groups < 0, size, groups)


def with_empty_group(tensor: Tensor, dim: int) -> Tensor:
    """Append the zeros that rows of no group get."""
    if not torch_private.may_hold(tensor.shape[dim] > 0):  # under vmap, `cat` can fail on an empty vector
        return pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, 1))
    return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])], dim)


def gather(tensor: Tensor, groups: Tensor, dim: int, precision: str) -> Tensor:
    """`index_select`, whose own backward would add in an order that changes from run to run."""
    if not torch.is_grad_enabled() or tensor.dtype == torch.bool:
        return tensor.index_select(dim, groups)
    reduction = Reduction(mapping=Gathered((dim,)), precision=precision, result=NAMES[tensor.dtype])
    return operator.call(reduction, [tensor, groups], Extras(size=groups.shape[0]))[0]


def transposed(reduction: Reduction, gradient: Tensor, groups: Tensor, shape: torch.Size) -> Tensor:
    """Return a gather's gradient, which is a sum by the same index."""
    (dim,) = reduction.mapping.dims or ()
    by_index = reduction._replace(mapping=Grouped((dim,)))
    return operator.call(by_index, [gradient, groups], Extras(size=shape[dim]))[0]
