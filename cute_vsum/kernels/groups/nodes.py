"""Carries either kind of accumulator across a warp, and from launch to launch as a node's 64-bit words."""

from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.accumulate.registers import State
from cute_vsum.kernels.accumulate.superaccumulator import Column
from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.spec import KernelSpec

WORDS_IN_FLIGHT = 8

Slot = tuple[cute.Pointer, Boolean]  # a node's first word, and whether there is a node


def batch_size(spec: KernelSpec) -> int:
    return 1 if spec.is_fixed_point else min(max(WORDS_IN_FLIGHT // spec.node_words, 1), 4)


def add(spec: KernelSpec, state: Any, slots: list[Slot], stride: Int64) -> Any:
    """Add a batch of nodes to a settled state. A node's words are `stride` apart."""
    if spec.is_fixed_point:
        _add_to_cells(spec, state, *slots[0], stride)
        return state
    # An earlier launch wrote them while this one may have run already.
    batch = [
        [memory.load_coherent(first + word * stride, present, Int64(0)) for word in range(spec.node_words)]
        for first, present in slots
    ]
    for words in batch:
        state = _merged(spec, state, [_from_bits(spec, word) for word in words])
    return state


def store(spec: KernelSpec, state: Any, first: cute.Pointer, stride: Int64) -> None:
    if spec.is_fixed_point:
        _store_cells(spec, state, first, stride)
        return
    for index, word in enumerate(sum(state, ())):
        first[index * stride] = Int64(word.bitcast(Uint32)) if word.dtype is Float32 else word.bitcast(Int64)


@cute.jit
def team_sum(spec: Constexpr[KernelSpec], state: Any, nearest: Int32, members: Int32) -> Any:
    """Add up members that lie `nearest` lanes apart. The whole warp must call this."""
    distance = nearest
    while distance < nearest * members:
        state = _with_neighbour(spec, state, distance)
        distance <<= 1
    return state


def _with_neighbour(spec: KernelSpec, state: Any, distance: Int32) -> Any:
    if spec.is_fixed_point:
        _add_neighbours_cells(spec, state, distance)
        return state
    return _merged(spec, state, [cute.arch.shuffle_sync_bfly(word, distance) for word in sum(state, ())])


def _merged(spec: KernelSpec, state: State, words: list[Any]) -> State:
    each = len(state[0])
    return tuple(
        registers.merge(spec, sums, tuple(words[item * each : (item + 1) * each]))
        for item, sums in enumerate(state)
    )


def _from_bits(spec: KernelSpec, bits: Int64) -> Any:
    dtype = registers.word_type(spec)
    return (Uint32(bits) if dtype is Float32 else bits).bitcast(dtype)


@cute.jit
def _add_to_cells(
    spec: Constexpr[KernelSpec], column: Column, first: cute.Pointer, present: Boolean, stride: Int64
) -> None:
    for row in cutlass.range(spec.node_words, unroll=4):
        cell = column.cells + row * spec.max_threads
        cell[0] = cell[0] + memory.load_coherent(first + Int64(row) * stride, present, Int64(0))


@cute.jit
def _store_cells(spec: Constexpr[KernelSpec], column: Column, first: cute.Pointer, stride: Int64) -> None:
    for row in cutlass.range(spec.node_words, unroll=1):
        first[Int64(row) * stride] = column.cells[row * spec.max_threads]


@cute.jit
def _add_neighbours_cells(spec: Constexpr[KernelSpec], column: Column, distance: Int32) -> None:
    for row in cutlass.range(spec.node_words, unroll=2):
        cell = column.cells + row * spec.max_threads
        word = cell[0]
        cell[0] = word + cute.arch.shuffle_sync_bfly(word, distance)
