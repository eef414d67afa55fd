"""Operands that are read through an index. Their addresses are those of row 0 until this adds the row."""

from collections.abc import Iterable, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int64, Uint64, cute

from cute_vsum.ir.terms import BAD_ROW
from cute_vsum.kernels.load import axes
from cute_vsum.kernels.load.vectors import Addresses
from cute_vsum.kernels.primitives import control, elements, memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan.spec import KernelSpec

Spot = tuple[Addresses, Boolean]  # where a vector lies in each operand, and whether it is present
GatherSizes = Sequence[Sequence[Int64]]  # `arguments.Data.gathers`


def followed(spec: KernelSpec, sizes: GatherSizes, spots: Iterable[Spot]) -> Iterable[Spot]:
    """The whole warp must call this."""
    if not sizes:
        return spots
    batch = list(spots)
    return [moved(spec, sizes, *pair) for pair in zip(batch, rows_of(spec, sizes, batch), strict=True)]


def rows_of(spec: KernelSpec, sizes: GatherSizes, batch: list[Spot]) -> list[list[Int64]]:
    """Return the row that each index names at each spot, or a negative number for none."""
    gathers = spec.problem.term.gathers
    labels = [[Int64(_load(spec, gather.by, *spot)) for gather in gathers] for spot in batch]
    cute.arch.sync_warp()  # as in `vectors.add_batch`
    is_sound = Boolean(True)
    for (_, present), own in zip(batch, labels, strict=True):
        for place, (gather, (rows, *_)) in enumerate(zip(gathers, sizes, strict=True)):
            row, is_wrapped = own[place], gather.negatives == "wrapped"
            row = where(row < 0, row + rows, row) if is_wrapped else row
            is_inside = Uint64(row) < Uint64(rows)
            is_sound &= (is_inside if is_wrapped else row < rows) | cutlass.not_(present)
            own[place] = where(is_inside, row, -1)
    control.fail_unless(is_sound, BAD_ROW)
    return labels


def moved(spec: KernelSpec, sizes: GatherSizes, spot: Spot, rows: Sequence[Any]) -> Spot:
    addresses, present = list(spot[0]), spot[1]
    for gather, (_, *strides), row in zip(spec.problem.term.gathers, sizes, rows, strict=True):
        present &= row >= 0
        for operand, offset in zip(gather.operands, axes.times(row, tuple(strides)), strict=True):
            addresses[operand] += offset
    return tuple(addresses), present


def _load(spec: KernelSpec, index: int, addresses: Addresses, present: Boolean) -> Any:
    words = memory.load_words(addresses[index], spec.operand_bytes[index], present, False)
    return elements.decode(spec.problem.operands[index], words, 1, spec.arch)[0]
