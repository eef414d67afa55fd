"""Operands that are read through an index. Their arrays hold each element's place in row 0."""

from collections.abc import Sequence

import numpy as np

from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.ir import Problem
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.ir.terms import BAD_ROW
from cute_vsum.plan.arguments import Data
from cute_vsum.plan.layout import Axis


def operands_of(problem: Problem, data: Data, axes: Sequence[Axis]) -> list[Array]:
    """Also check every index, so that a bad one leaves nothing written."""
    shape, *strides = ([axis[field] for axis in axes] for field in range(1 + len(problem.operands)))
    arrays = list(map(view_of, data.operands, problem.operands, [shape] * len(strides), strides))
    for gather, (rows, *_) in zip(problem.term.gathers, data.gathers, strict=True):
        index = arrays[gather.by]
        index = index[*(slice(None) if stride else slice(1) for stride in index.strides), ...]
        if index.size and (index.max() >= rows or (gather.negatives == "wrapped" and index.min() < -rows)):
            raise IndexError(f"{BAD_ROW}; it has {rows}")
        for operand in gather.operands:
            steps = zip(shape, strides[operand], strict=True)
            places = np.ix_(*(np.arange(extent if stride else 1) * stride for extent, stride in steps))
            arrays[operand] = np.broadcast_to(sum(places), shape)
    return arrays


def followed(problem: Problem, data: Data, boxes: list[Array], present: Array | bool) -> Array | bool:
    """Replace the places by the elements, and return the positions that are still present."""
    for gather in problem.term.gathers:
        present = present & ((boxes[gather.by] >= 0) | (gather.negatives == "wrapped"))
    for gather, (rows, *strides) in zip(problem.term.gathers, data.gathers, strict=True):
        row = boxes[gather.by][present].astype(np.int64)
        for operand, stride in zip(gather.operands, strides, strict=True):
            name = problem.operands[operand]
            places = boxes[operand][present] + np.where(row < 0, row + rows, row) * (
                stride // TYPES[name].size
            )
            memory = view_of(data.operands[operand], name, (places.max(initial=0) + 1,), (1,))
            boxes[operand] = np.zeros(boxes[operand].shape, memory.dtype)
            boxes[operand][present] = memory[places]
    if problem.term.gathers:  # as in a kernel, what is absent is all zero bits
        boxes[:] = [np.where(present, box, box.dtype.type(0)) for box in boxes]
    return present
