"""Works out a gradient one box of the input at a time, so that its temporaries stay small beside that."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from cute_vsum.ops.formulas import Like
from cute_vsum.ops.saved import Box, Saved, cut
from cute_vsum.plan import layout

SLAB_ELEMENTS = 2**22
MOST_GROUPED_SLABS = 32  # each has a gather too, and more of them would wait for the host

Rule = Callable[[Tensor, Saved], Tensor]  # takes a factor that is ready to spread, and a part


def gradient_in_slabs(saved: Saved, index: int, rule: Rule, factor: Tensor) -> Tensor:
    """Return operand `index`'s gradient. Where the operand is broadcast, boxes add up in float64."""
    (shape, dtype), operand, ndim = saved.inputs[index], saved.operands[index], len(saved.shape)
    gradient = factor.new_empty(shape, dtype=dtype) if operand is None else torch.empty_like(operand)
    pieces = layout.cuts(
        saved.shape, max(SLAB_ELEMENTS, saved.is_grouped * saved.shape.numel() // MOST_GROUPED_SLABS)
    )
    extents = (1,) * (ndim - len(shape)) + shape
    shared = [dim for dim in range(ndim) if extents[dim] == 1 and len(pieces[dim]) > 1]
    part = Like(shape, torch.float64 if shared else dtype)
    saved = saved._replace(inputs=[*saved.inputs[:index], part, *saved.inputs[index + 1 :]])

    def boxes_beside(first: Box) -> "product[Box]":
        return product(*(pieces[dim] if dim in shared else [first[dim]] for dim in range(ndim)))

    for first in product(*(pieces[dim][:1] if dim in shared else pieces[dim] for dim in range(ndim))):
        parts = (rule(factor, saved.part(box)) for box in boxes_beside(first))
        cut(gradient, first).copy_(sum(parts, next(parts)))
    return gradient
