"""Adds rows onto a running sum one after the other, and rounds at each step as `+=` would."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Float64, Int32, Int64, Uint16, Uint64, cute

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.kernels.primitives import elements, functions, memory, rounding
from cute_vsum.kernels.primitives.arithmetic import halves, where
from cute_vsum.kernels.primitives.memory import Words
from cute_vsum.kernels.start import start
from cute_vsum.plan.arguments import Arguments, OrderedSizes
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.ordered import thread_vectors
from cute_vsum.plan.spec import KernelSpec

Part = tuple[Words, ...]  # a thread's vectors of one row, as bits


class Job(NamedTuple):
    rows: Int64  # their address
    out: Int64
    sizes: OrderedSizes
    scale: Any  # of the type that torch computes the result's in


@cute.jit
def launch_ordered(spec: KernelSpec, given: Arguments) -> None:
    real = Float64 if cutlass.const_expr(spec.problem.result == "float64") else Float32
    job = Job(given.data.operands[0], given.data.out, given.sizes, real(1 / Float64(given.sizes.divisor)))
    blocks = ceil_div(given.sizes.elements, spec.max_threads * thread_vectors(spec) * spec.items)
    start(spec, ordered_kernel, (job,), blocks, spec.max_threads, given.stream)


@cute.kernel
def ordered_kernel(spec: Constexpr[KernelSpec], job: Job) -> None:
    sums = _read(spec, job, spec.problem.result, job.sizes.first, Boolean(True))
    for row in cutlass.range(0, Int32(job.sizes.rows), spec.loads, unroll=1):
        sums = _add_rows(spec, job, sums, row)
    places = _places(spec)
    for vector in cutlass.range_constexpr(len(places)):
        if places[vector] < job.sizes.elements:
            _store(spec, job.out + places[vector] * TYPES[spec.problem.result].size, sums[vector])


def _places(spec: KernelSpec) -> list[Int64]:
    block = Int64(cute.arch.block_idx()[0]) * (spec.max_threads * thread_vectors(spec))
    first = (block + Int64(cute.arch.thread_idx()[0])) * spec.items
    return [first + vector * spec.max_threads * spec.items for vector in range(thread_vectors(spec))]


def _read(spec: KernelSpec, job: Job, name: str, row: Int64, exists: Boolean) -> Part:
    size = TYPES[name].size
    return tuple(
        memory.load_words(row + place * size, spec.items * size, exists & (place < job.sizes.elements), False)
        for place in _places(spec)
    )


def _add_rows(spec: KernelSpec, job: Job, sums: Part, first: Int32) -> Part:
    name, rows = spec.problem.operands[0], [Int64(first + load) for load in range(spec.loads)]
    pitch = job.sizes.row_stride * TYPES[name].size
    batch = [_read(spec, job, name, job.rows + row * pitch, row < job.sizes.rows) for row in rows]
    cute.arch.sync_warp()  # as in `vectors.add_batch`
    for row, part in zip(rows, batch, strict=True):
        # A row that does not exist is zeros. Made negative, they change no sum, not even a negative zero.
        scale = where(row < job.sizes.rows, job.scale, -1)
        sums = tuple(_added(spec, *pair, scale) for pair in zip(sums, part, strict=True))
    return sums


def _added(spec: KernelSpec, running: Words, row: Words, scale: Any) -> Words:
    sums = elements.decode(spec.problem.result, running, spec.items, spec.arch)
    terms = elements.decode(spec.problem.operands[0], row, spec.items, spec.arch)
    pairs = zip(sums, map(scale.dtype, terms), strict=True)
    return _rounded(
        spec.problem.result, [functions.add(own, functions.multiply(x, scale)) for own, x in pairs]
    )


def _rounded(name: str, values: list[Any]) -> Words:
    if name == "float64":
        return tuple(half for value in values for half in halves(value.bitcast(Uint64)))
    return rounding.packed(name, values)


def _store(spec: KernelSpec, address: Int64, words: Words) -> None:
    if spec.items * TYPES[spec.problem.result].size == 2:
        memory.pointer(Uint16, address)[0] = Uint16(words[0])
    else:
        memory.store_packed(address, list(words))
