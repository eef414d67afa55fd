"""Operands that are read through an index. Their addresses are those of row 0 until this adds the row."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int64, Uint64, cute

from cute_vsum.ir.terms import BAD_ROW
from cute_vsum.kernels.load.vectors import Addresses
from cute_vsum.kernels.primitives import control, elements, memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan.spec import KernelSpec

Spot = tuple[Addresses, Boolean]  # where a vector lies in each operand, and whether it is present


def followed(spec: KernelSpec, sizes: Sequence[Sequence[Int64]], batch: list[Spot]) -> list[Spot]:
    """Take `arguments.Data.gathers`. The whole warp must call this."""
    gathers = spec.problem.term.gathers
    if not gathers:
        return batch
    labels = [[_load(spec, gather.by, *spot) for gather in gathers] for spot in batch]
    cute.arch.sync_warp()  # as in `vectors.add_batch`
    found, is_sound = [], Boolean(True)
    for (addresses, present), own in zip(batch, labels, strict=True):
        moved, is_wanted = list(addresses), present
        for gather, label, (rows, *strides) in zip(gathers, own, sizes, strict=True):
            row = Int64(label)
            if gather.negatives == "wrapped":
                row = where(row < 0, row + rows, row)
            is_inside = Uint64(row) < Uint64(rows)
            is_sound &= (row < rows if gather.negatives == "skipped" else is_inside) | cutlass.not_(is_wanted)
            present &= is_inside
            for operand, stride in zip(gather.operands, strides, strict=True):
                moved[operand] += row * stride
        found.append((tuple(moved), present))
    control.fail_unless(is_sound, BAD_ROW)
    return found


def _load(spec: KernelSpec, index: int, addresses: Addresses, present: Boolean) -> Any:
    words = memory.load_words(addresses[index], spec.operand_bytes[index], present, False)
    return elements.decode(spec.problem.operands[index], words, 1, spec.arch)[0]
