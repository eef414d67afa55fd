"""A gather's index that a sort carries along. `plan.sort` says why, and where it lies."""

from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.kernels.groups import operands
from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.arguments import SortBuffers, SortSizes
from cute_vsum.plan.sort import DIGITS, carried_start
from cute_vsum.plan.spec import LINE_BYTES, KernelSpec

MOST = 2**31 - 1  # an entry is clamped to this, and so stays out of range if it was


class Carried(NamedTuple):
    address: Int64
    stride: Int64  # in bytes
    rows: Int32
    ordered: Int64
    copy: Int64


def describe(spec: KernelSpec, buffers: SortBuffers, sizes: SortSizes, entries: Int64) -> Carried:
    stride = sizes.carried_stride * TYPES[spec.carried or spec.labels].size
    ordered = buffers.offsets + carried_start(entries)
    # In a line of its own, or the comparison could leave old entries in a cache for the sum to find.
    copy = (ordered + 4 * sizes.rows + LINE_BYTES - 1) & -LINE_BYTES
    return Carried(buffers.carried, stride, Int32(sizes.rows), ordered, copy)


def differs(spec: KernelSpec, index: Carried, rows: list[Int32]) -> Boolean:
    copies = [operands.load_int32(index.copy, row, row < index.rows) for row in rows]
    found = Boolean(False)
    for entry, copy in zip(_entries(spec, index, rows), copies, strict=True):
        found |= entry != copy  # both are zero beyond the last row
    return found


def copy_tile(spec: KernelSpec, index: Carried, first: Int32) -> None:
    rows = _rows_from(spec, first)
    _store(index, index.copy, rows, _entries(spec, index, rows))


@cute.jit
def put_in_order(
    spec: KernelSpec, index: Carried, words: Int64, row_bits: Int32, task: Int32, tasks: Int32
) -> None:
    tile = DIGITS * spec.loads
    for first in cutlass.range(task * tile, index.rows, tasks * tile, unroll=1):
        _order_tile(index, words, row_bits, _rows_from(spec, first + cute.arch.thread_idx()[0]))


def _order_tile(index: Carried, words: Int64, row_bits: Int32, places: list[Int32]) -> None:
    """The copy is read, as more of it fits the cache."""
    mask = (Int64(1) << Int64(row_bits)) - 1
    rows = [operands.load_word(words, place, place < index.rows) & mask for place in places]
    pairs = zip(rows, places, strict=True)
    entries = [operands.load_int32(index.copy, row, place < index.rows) for row, place in pairs]
    _store(index, index.ordered, places, entries)


def _rows_from(spec: KernelSpec, first: Int32) -> list[Int32]:
    return [first + load * DIGITS for load in range(spec.loads)]


def _entries(spec: KernelSpec, index: Carried, rows: list[Int32]) -> list[Int32]:
    load = partial(operands.load_label, str(spec.carried), index.address, index.stride)
    entries = [load(row, row < index.rows) for row in rows]
    return [Int32(cutlass.min(cutlass.max(entry, -MOST), MOST)) for entry in entries]


def _store(index: Carried, array: Int64, rows: list[Int32], entries: list[Int32]) -> None:
    for row, entry in zip(rows, entries, strict=True):
        memory.store_if(row < index.rows, memory.pointer(Int32, array) + row, entry)
