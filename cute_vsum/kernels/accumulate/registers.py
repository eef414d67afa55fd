"""The accumulators that live in registers.

One running sum is a few words of one type. `Sums` is the words of every channel of one output, and a
thread's state has `spec.width` of those. No word of a sum is -0.0 once it is settled: the partials' encoding
relies on that.
"""

from functools import partial, reduce
from itertools import chain
from typing import Any, Protocol

from cutlass import Float32, Float64, Int32, Int64, cute

from cute_vsum.ir import Factor, Product, enclosures
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.ir.enclosures import Enclosure, two_sum
from cute_vsum.ir.summaries import Summary
from cute_vsum.kernels.accumulate import terms
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import elements, functions
from cute_vsum.kernels.primitives.arithmetic import subtract_upward
from cute_vsum.kernels.primitives.functions import add_upward
from cute_vsum.plan import accumulators
from cute_vsum.plan.spec import KernelSpec

Sum = tuple[Any, ...]
Sums = tuple[Any, ...]
State = tuple[Sums, ...]


class Form(Protocol):
    """The code of one of `plan.accumulators`."""

    dtype: Any
    words: int
    tensor_core_rounding: str | None  # the PTX modifier with which a matrix product merges as it does
    makes_nan: bool  # of an infinite term
    takes_batches: bool  # or else each vector's terms apart

    def add(self, running: Sum, products: list[Product]) -> Sum: ...

    def merge(self, left: Sum, right: Sum) -> Sum: ...

    def bounds(self, running: Sum) -> tuple[Any, ...]:
        """Return the total; or two values that it lies between, once it is rounded to a float64."""


class Plain:
    words, makes_nan, takes_batches = 1, False, False

    def __init__(self, dtype: Any, tensor_core_rounding: str | None = None) -> None:
        self.dtype, self.tensor_core_rounding = dtype, tensor_core_rounding

    def add(self, running: Sum, products: list[Product]) -> Sum:
        (total,), dtype = running, self.dtype
        if len(products[0]) > 1:
            for product in products:
                # The weight comes first: a square that overflowed would make NaN of a zero one.
                last, *firsts = (factor.widened(dtype) for factor in product)
                scale = firsts[0] * firsts[1] if len(firsts) > 1 else firsts[0]
                # Fused by name: a compiler that chose where to fuse could round one row two ways.
                total = total + scale * last if dtype is Int64 else cute.math.fma(scale, last, total)
            return (total,)
        # A vector of narrow integers cannot overflow 32 bits.
        narrow = dtype is Int64 and products[0][0].type.size <= 2
        values = [factor.widened(Int32 if narrow else dtype) for (factor,) in products]
        while len(values) > 1:
            values = [a + b for a, b in zip(values[::2], values[1::2], strict=True)]
        return (total + dtype(values[0]),)

    def merge(self, left: Sum, right: Sum) -> Sum:
        return (left[0] + right[0],)

    def bounds(self, running: Sum) -> tuple[Any, ...]:
        return running


class Interval:
    """The sum and the sum of the negatives, both rounded up. They agree for as long as no bit is lost."""

    dtype, words, makes_nan, takes_batches = Float64, 2, False, False
    tensor_core_rounding: str | None = ".rp"

    def add(self, running: Sum, products: list[Product]) -> Sum:
        upper, negated = running
        for piece in (piece for product in products for piece in terms.exact_pieces(product)):
            upper, negated = add_upward(upper, piece), subtract_upward(negated, piece)
        return upper, negated

    def merge(self, left: Sum, right: Sum) -> Sum:
        return tuple(map(add_upward, left, right))

    def bounds(self, running: Sum) -> tuple[Any, ...]:
        return Float64(0) - running[1], running[0]


class Compensated:
    """A rounded sum, and an `Interval` of what its roundings lost."""

    dtype, words, makes_nan, takes_batches = Float64, 3, True, False
    tensor_core_rounding: str | None = None

    def add(self, running: Sum, products: list[Product]) -> Sum:
        for piece in (piece for product in products for piece in terms.exact_pieces(product)):
            running = self._add_piece(running, piece)
        return running

    def merge(self, left: Sum, right: Sum) -> Sum:
        return self._add_piece((left[0], *map(add_upward, left[1:], right[1:])), right[0])

    def bounds(self, running: Sum) -> tuple[Any, ...]:
        return running[0] - running[2], running[0] + running[1]

    @staticmethod
    def _add_piece(running: Sum, piece: Float64) -> Sum:
        total, lost = two_sum(functions.add, running[0], piece)
        return total, add_upward(running[1], lost), subtract_upward(running[2], lost)


class Enclosed:
    """One of `ir.enclosures`. A batch is summed by itself first, which keeps a long sum narrow at no cost."""

    dtype, words, makes_nan, takes_batches = Float32, 3, True, True
    tensor_core_rounding: str | None = None

    def add(self, running: Sum, products: list[Product]) -> Sum:
        return self.merge(running, reduce(partial(enclosures.add, functions), map(terms.enclosed, products)))

    def merge(self, left: Sum, right: Sum) -> Sum:
        return tuple(enclosures.add(functions, Enclosure(*left), Enclosure(*right)))

    def bounds(self, running: Sum) -> tuple[Any, ...]:
        return -add_upward(-running[0], running[2]), add_upward(*running[:2])


class Summarized:
    """One of `ir.summaries`, for terms of the type `real`."""

    dtype, makes_nan, takes_batches = Float64, False, True
    tensor_core_rounding: str | None = None

    def __init__(self, summary: Summary, real: str) -> None:
        self._summary, self._real, self.words = summary, real, summary.words

    def add(self, running: Sum, products: list[Product]) -> Sum:
        pairs = [(value.value, counts.value) for value, counts in products]
        return self._summary.add(functions, running, pairs, self._real)

    def merge(self, left: Sum, right: Sum) -> Sum:
        return self._summary.merge(functions, left, right, self._real)

    def bounds(self, running: Sum) -> tuple[Any, ...]:
        return (running,)


FORMS: dict[accumulators.Accumulator, Form] = {
    accumulators.FLOAT32: Plain(Float32),
    accumulators.FLOAT64: Plain(Float64, tensor_core_rounding=""),
    accumulators.INT64: Plain(Int64),
    accumulators.INTERVAL: Interval(),
    accumulators.COMPENSATED: Compensated(),
    accumulators.ENCLOSURE: Enclosed(),
}


def form(spec: KernelSpec) -> Form:
    summary = spec.problem.epilogue.summary
    return FORMS[spec.accumulator] if summary is None else Summarized(summary, spec.problem.value_type)


def word_type(spec: KernelSpec) -> Any:
    return form(spec).dtype


def zero(spec: KernelSpec) -> Sums:
    return tuple(word_type(spec)(0) for _ in range(form(spec).words * spec.problem.channels))


def start(spec: KernelSpec) -> State:
    return tuple(zero(spec) for _ in range(spec.width))


def add(spec: KernelSpec, state: State, vectors: list[Vector]) -> State:
    batches = [vectors] if form(spec).takes_batches else [[vector] for vector in vectors]
    return reduce(partial(_add_together, spec), batches, state)


def _add_together(spec: KernelSpec, state: State, vectors: list[Vector]) -> State:
    if _adds_bytes(spec):
        return ((state[0][0] + Int64(elements.sum_bytes(spec.problem.operands[0], vectors[0].loads[0][0])),),)
    found = []
    for sums, *parts in zip(state, *(terms.products(spec, vector) for vector in vectors), strict=True):
        channels = ([*chain(*channel)] for channel in zip(*parts, strict=True))
        found.append(sum(map(form(spec).add, _channels(spec, sums), channels), ()))
    return tuple(found)


def settle(spec: KernelSpec, state: State) -> State:
    """A negative product that underflows is the one way from +0.0 to -0.0."""
    if not spec.problem.term.is_weighted:
        return state
    return tuple(tuple(word + word.dtype(0) for word in sums) for sums in state)


def add_values(spec: KernelSpec, state: State, outputs: list[list[Any]]) -> State:
    def add_value(running: Sum, value: Any) -> Sum:
        return form(spec).add(running, [(Factor(TYPES[spec.problem.result_scalar], value),)])

    pairs = zip(state, outputs, strict=True)
    return tuple(sum(map(add_value, _channels(spec, sums), values), ()) for sums, values in pairs)


def merge(spec: KernelSpec, left: Sums, right: Sums) -> Sums:
    return sum(map(form(spec).merge, _channels(spec, left), _channels(spec, right)), ())


def bounds(spec: KernelSpec, sums: Sums) -> list[tuple[Any, ...]]:
    return list(map(form(spec).bounds, _channels(spec, sums)))


def enclosures_of(spec: KernelSpec, sums: Sums) -> list[Enclosure]:
    return [Enclosure(*channel) for channel in _channels(spec, sums)]


def _channels(spec: KernelSpec, sums: Sums) -> list[Sum]:
    words = form(spec).words
    return [sums[first : first + words] for first in range(0, len(sums), words)]


def _adds_bytes(spec: KernelSpec) -> bool:
    are_bytes = word_type(spec) is Int64 and spec.operand_bytes == (1,) and spec.readers == ("vector",)
    return are_bytes and spec.width == spec.problem.channels == 1 and not spec.problem.term.is_transformed
