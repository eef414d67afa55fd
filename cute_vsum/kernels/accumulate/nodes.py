"""Carries either kind of accumulator across a warp, and from launch to launch as a node's 64-bit words."""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.accumulate.registers import State
from cute_vsum.kernels.accumulate.superaccumulator import Column
from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.spec import KernelSpec

WORDS_IN_FLIGHT = 8

Slot = tuple[cute.Pointer, Boolean]  # a node's first word, and whether there is a node


def batch_size(spec: KernelSpec) -> int:
    return 1 if spec.has_cells else min(max(WORDS_IN_FLIGHT // spec.node_words, 1), 4)


def add_to_registers(spec: KernelSpec, state: State, slots: list[Slot], stride: Int64) -> State:
    """Add a batch of nodes to a settled state. A node's words are `stride` apart."""
    # An earlier launch wrote them while this one may have run already.
    batch = [
        [memory.load_coherent(first + word * stride, present, Int64(0)) for word in range(spec.node_words)]
        for first, present in slots
    ]
    for words in batch:
        state = _merged(spec, state, [_from_bits(spec, word) for word in words])
    return state


def store_registers(spec: KernelSpec, state: State, first: cute.Pointer, stride: Int64) -> None:
    for index, word in enumerate(sum(state, ())):
        first[index * stride] = Int64(word.bitcast(Uint32)) if word.dtype is Float32 else word.bitcast(Int64)


def add_neighbours_registers(spec: KernelSpec, state: State, distance: Int32) -> State:
    return _merged(spec, state, [cute.arch.shuffle_sync_bfly(word, distance) for word in sum(state, ())])


@cute.jit
def add_to_cells(spec: KernelSpec, column: Column, slots: list[Slot], stride: Int64) -> Column:
    first, present = slots[0]
    for row in cutlass.range(spec.node_words, unroll=4):
        cell = column.cells + row * spec.max_threads
        cell[0] = cell[0] + memory.load_coherent(first + Int64(row) * stride, present, Int64(0))
    return column


@cute.jit
def store_cells(spec: KernelSpec, column: Column, first: cute.Pointer, stride: Int64) -> None:
    for row in cutlass.range(spec.node_words, unroll=1):
        first[Int64(row) * stride] = column.cells[row * spec.max_threads]


@cute.jit
def add_neighbours_cells(spec: KernelSpec, column: Column, distance: Int32) -> Column:
    for row in cutlass.range(spec.node_words, unroll=2):
        cell = column.cells + row * spec.max_threads
        word = cell[0]
        cell[0] = word + cute.arch.shuffle_sync_bfly(word, distance)
    return column


def _merged(spec: KernelSpec, state: State, words: list[Any]) -> State:
    each = len(state[0])
    return tuple(
        registers.merge(spec, sums, tuple(words[item * each : (item + 1) * each]))
        for item, sums in enumerate(state)
    )


def _from_bits(spec: KernelSpec, bits: Int64) -> Any:
    dtype = registers.word_type(spec)
    return (Uint32(bits) if dtype is Float32 else bits).bitcast(dtype)
