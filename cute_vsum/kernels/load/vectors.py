"""Reads the same few positions of every operand. A vector's items are the same however it is read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int64, cute

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.kernels.primitives import elements, functions, memory
from cute_vsum.kernels.primitives.memory import Words
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.spec import KernelSpec

Addresses = tuple[Int64, ...]  # or strides in bytes: one for each operand


class Vector(NamedTuple):
    """Bits that are not decoded yet. Padding is a vector that is not present, and is all zeros."""

    present: Boolean
    loads: tuple[list[Words], ...]  # each operand's
    numbers: tuple[Any, ...] = ()  # the term's, which are the same for all


# Adds vectors of `spec.items` positions to an accumulator's state, and returns the new state.
Add = Callable[[KernelSpec, Any, list[Vector]], Any]


def read(
    spec: KernelSpec, addresses: Addresses, item_strides: Sequence[Any], present: Boolean, streaming: bool
) -> Vector:
    loads: list[list[Words]] = []
    term = spec.problem.term
    operands = zip(spec.readers, spec.operand_bytes, addresses, item_strides, strict=True)
    for position, (reader, size, address, stride) in enumerate(operands):
        if position in term.indices:
            loads.append([])
        elif reader == "scalars":
            places = [address + item * stride for item in range(spec.items)]
            loads.append([memory.load_words(place, size, present, False) for place in places])
        elif reader == "same" or spec.items == 1:  # not streamed: other threads want the rest of the line
            loads.append([memory.load_words(address, size, present, False)])
        else:
            is_streamed = streaming and position not in term.gathered  # whose rows come again
            loads.append([memory.load_words(address, size * spec.items, present, is_streamed)])
    return Vector(present, tuple(loads))


def add_batch(spec: KernelSpec, add: Add, state: Any, vectors: list[Vector]) -> Any:
    """Add vectors whose loads are all in flight. The whole warp must call this."""
    cute.arch.sync_warp()  # keeps ptxas from delaying the later loads to save registers
    return add(spec, state, vectors)


def term_numbers(spec: KernelSpec, given: Arguments) -> tuple[Any, ...]:
    """The host rounds them, so that they take no registers."""
    return tuple(functions.convert(number, spec.problem.value_type) for number in given.data.term_numbers)


def items_of(spec: KernelSpec, vector: Vector, operand: int) -> list[list[Any]]:
    """Return the scalars of each item: one, or a complex number's two."""
    if operand in spec.problem.term.indices:
        return [[]] * spec.items
    element = TYPES[spec.problem.operands[operand]]
    parts = element.size // TYPES[element.scalar].size
    count = parts * (spec.items if spec.readers[operand] == "vector" else 1)
    scalars = [
        scalar
        for words in vector.loads[operand]
        for scalar in elements.decode(element.scalar, words, count, spec.arch)
    ]
    items = [scalars[first : first + parts] for first in range(0, len(scalars), parts)]
    return items * spec.items if spec.readers[operand] == "same" else items
