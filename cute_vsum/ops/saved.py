"""What a sum's derivatives are worked out from, for the whole input or for one box of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.ir import Along, Extras, Factored, Gathered, Grouped, Reduction, factored, row_dim
from cute_vsum.ops import formulas, operator
from cute_vsum.ops.formulas import Like
from cute_vsum.runtime.checks import shapes_as_read
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.support.torch_private import may_hold

Box = tuple[slice, ...]


class Saved(NamedTuple):
    reduction: Reduction
    term: Factored
    dtype: torch.dtype  # the result's
    inputs: list[Like]  # of each operand
    operands: Sequence[Any]  # None for those that no formula reads
    numbers: tuple[Any, ...] = ()  # the term's
    labels: Any = None
    size: Any = None
    divisors: Any = None
    unrounded: Any = None
    sorts: Any = None  # as in `Extras`
    centre: Sequence[Tensor] = ()  # a statistic's, in a high and a low part that are ready to spread
    box: Box | None = None  # the part of the input that `inputs` and `operands` stand for
    row_groups: Any = None  # each row's group, or the number of groups for a row that has none

    @property
    def weights(self) -> Tensor | None:
        return None if self.term.weight is None else self.operands[self.term.weight]

    @property
    def shape(self) -> torch.Size:
        """That of the positions."""
        if not self.term.gathers:
            return self.inputs[0].shape
        return torch.Size(shapes_as_read(self.term, [shape for shape, _ in self.inputs])[0])

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.reduction.mapping, Grouped)

    @property
    def has_formula(self) -> bool:
        """Whether its derivative is that of a formula."""
        return self.term.is_computed or self.reduction.epilogue.summary is not None

    @property
    def is_weighted_mean(self) -> bool:
        return self.term.is_weighted and self.reduction.epilogue.divides

    @property
    def grouped_dim(self) -> int:
        return row_dim(self.reduction.mapping.dims, len(self.shape))

    def sum_alike(self, reduction: Reduction, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run another reduction over this one's groups, if it has any. An empty mean is zero."""
        if isinstance(reduction.mapping, Grouped):
            reduction = reduction._replace(mapping=reduction.mapping._replace(is_sorted=False))
        tensors = operands if self.labels is None else [*operands, self.labels]
        numbers = self.numbers[: factored(reduction.term).numbers] + (0.0,) * reduction.epilogue.numbers
        return operator.call(reduction, tensors, Extras(numbers, self.size))

    def part(self, box: Box | None) -> "Saved":
        """Return what the formulas take: a box of one input, or all of it."""
        saved = self
        if box is not None:
            inputs = [Like(_cut_shape(shape, box), dtype) for shape, dtype in self.inputs]
            operands = [None if operand is None else cut(operand, box) for operand in self.operands]
            saved = self._replace(inputs=inputs, operands=operands, box=box)
        mapping = self.reduction.mapping
        if not isinstance(mapping, Grouped):
            return saved
        rows = slice(0, self.shape[self.grouped_dim]) if box is None else box[self.grouped_dim]
        if mapping.labels == "offsets":
            groups = groups_by_offsets(self.labels, rows)
        else:
            groups = self.labels[rows].long()
        return saved._replace(row_groups=torch.where(groups < 0, self.size, groups))

    def ready_to_spread(self, tensor: Tensor) -> Tensor:
        """Take a tensor like the result. This step serves every part."""
        if not self.is_grouped:
            return with_summed_dims(self.reduction.mapping, tensor, len(self.shape))
        if self.term.gathers:  # a kernel spreads it
            return tensor
        dim = self.grouped_dim  # it gains the zeros that rows of no group get
        if not may_hold(tensor.shape[dim] > 0):  # under vmap, `cat` can fail on an empty vector
            return torch.nn.functional.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, 1))
        return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])], dim)

    def spread(self, ready: Tensor) -> Tensor:
        """Return what broadcasts to this part, and gives each position its output's value."""
        if not self.is_grouped:
            return ready if self.box is None else cut(ready, self.box)
        dim = self.grouped_dim
        columns = ready if self.box is None else ready[(*self.box[:dim], slice(None), *self.box[dim + 1 :])]
        if not torch.is_grad_enabled() or ready.dtype == torch.bool:
            return columns.index_select(dim, self.row_groups)
        # The backward of `index_select` would add in an order that changes from run to run.
        precision, result = self.reduction.precision, NAMES[ready.dtype]
        gather = Reduction(mapping=Gathered((dim,)), precision=precision, result=result)
        return operator.call(gather, [columns, self.row_groups], Extras(size=self.row_groups.shape[0]))[0]

    def counted(self) -> Tensor | None:
        """Return the positions that count, or None if all do, or if their spread gradient is enough."""
        masks = [self.operands[position] for position in self.term.masks]
        if self.is_grouped and (self.term.is_transformed or self.term.is_weighted or self.has_formula):
            has_group = self.row_groups != self.size
            masks.append(has_group[(..., *[None] * (len(self.shape) - 1 - self.grouped_dim))])
        return formulas.counted(self.term, self.operands, self.numbers, masks)


def groups_by_offsets(offsets: Tensor, rows: slice) -> Tensor:
    """Give -1 to the rows before the first offset, and the number of groups to those from the last on."""
    positions = torch.arange(rows.start, rows.stop, device=offsets.device)
    return torch.searchsorted(offsets.long().contiguous(), positions, right=True) - 1


def with_summed_dims(mapping: Any, tensor: Tensor, ndim: int) -> Tensor:
    """Return a view of a tensor like the result that broadcasts to an input with `ndim` dimensions."""
    if isinstance(mapping, Along) and mapping.dims and ndim and not mapping.keepdim:
        for dim in sorted([dim % ndim for dim in mapping.dims]):
            tensor = tensor.unsqueeze(dim)
    return tensor


def cut(tensor: Tensor, box: Box) -> Tensor:
    """Return the part of a tensor that broadcasts to a box of the input."""
    return tensor[_own_box(tensor.shape, box)]


def _cut_shape(shape: torch.Size, box: Box) -> torch.Size:
    return torch.Size(piece.stop - piece.start for piece in _own_box(shape, box))


def _own_box(shape: torch.Size, box: Box) -> Box:
    pieces = zip(shape, box[len(box) - len(shape) :], strict=True)
    return tuple(slice(0, 1) if extent == 1 else piece for extent, piece in pieces)
