"""What a sum's derivatives are worked out from, for the whole input or for one box of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.ops import gather
from cute_vsum.ops.products import both, counted
from cute_vsum.runtime.options import Options
from cute_vsum.support import torch_private

Box = tuple[slice, ...]


class Saved(NamedTuple):
    options: Options
    dtype: torch.dtype  # the result's
    inputs: list[tuple[torch.Size, torch.dtype]]
    operands: list[Any]  # None for those that no formula reads
    divisors: Any
    box: Box | None = None  # the part of the input that `inputs` and `operands` stand for
    row_groups: Any = None  # as `gather.row_groups` gives them

    @property
    def weights(self) -> Tensor | None:
        return self.operands[1] if self.options.weighted else None

    @property
    def shape(self) -> torch.Size:
        return self.inputs[0][0]

    @property
    def grouped_dim(self) -> int:
        return (self.options.dim or (0,))[0] % len(self.shape)

    def part(self, box: Box | None) -> "Saved":
        """Return what the formulas take: a box of one input, or all of it."""
        saved = self
        if box is not None:
            inputs = [(_cut_shape(shape, box), dtype) for shape, dtype in self.inputs]
            operands = [None if operand is None else cut(operand, box) for operand in self.operands]
            saved = self._replace(inputs=inputs, operands=operands, box=box)
        if self.options.by is None:
            return saved
        rows = slice(0, self.shape[self.grouped_dim]) if box is None else box[self.grouped_dim]
        return saved._replace(row_groups=gather.row_groups(self.options.by, rows))

    def ready_to_spread(self, tensor: Tensor) -> Tensor:
        """Take a tensor like the result. This step serves every part."""
        if self.options.by is None:
            return with_summed_dims(self.options, tensor, len(self.shape))
        return gather.with_empty_group(tensor, self.grouped_dim)

    def spread(self, ready: Tensor) -> Tensor:
        """Return what broadcasts to this part, and gives each position its output's value."""
        if self.options.by is None:
            return ready if self.box is None else cut(ready, self.box)
        dim = self.grouped_dim
        columns = ready if self.box is None else ready[(*self.box[:dim], slice(None), *self.box[dim + 1 :])]
        return gather.gather(columns, self.row_groups, dim, self.options.precision)

    def spread_in_tangent(self, tensor: Tensor) -> Tensor:
        """Spread a tensor like the result over the whole input, inside a formula of forward mode.

        torch.func cannot run `gather`'s node from there. Indexing has a repeatable backward too.
        """
        ready = self.ready_to_spread(tensor)
        if self.options.by is None or not torch_private.is_transformed():
            return self.spread(ready)
        return ready[(*[slice(None)] * self.grouped_dim, self.row_groups)]

    def counted(self) -> Tensor | None:
        """Return the positions that count, or None if all do, or if their spread gradient is enough."""
        options = self.options
        mask: Tensor | None = self.operands[-1] if options.masked else None
        if options.by is not None and (options.transform or options.weighted):
            has_group = self.row_groups != options.by.groups
            has_group = has_group[(..., *[None] * (len(self.shape) - 1 - self.grouped_dim))]
            mask = both(mask, has_group)
        return counted(self.operands[0], self.weights, mask) if options.ignore_nan else mask


def with_summed_dims(options: Options, tensor: Tensor, rank: int) -> Tensor:
    """Return a view of a tensor like the result that broadcasts to an input of this rank."""
    if options.dim and rank and not options.keepdim:
        for dim in sorted([dim % rank for dim in options.dim]):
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
