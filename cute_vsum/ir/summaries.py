"""What a statistic keeps of its terms in the place of their sum: a few float64 words that can be merged.

Each holds sums that are taken about a value near the terms, so that their size does no harm. Words that are
all zero stand for no terms. Products are fused by name: a compiler that chose could round one row two ways.
"""

import sys
from collections.abc import Sequence
from functools import reduce
from math import inf, nan
from typing import Any, Final, Protocol

from cute_vsum.ir.functions import Math

Words = tuple[Any, ...]
Terms = Sequence[tuple[Any, Any]]  # each value, which is zero unless it counts, and whether it does

LARGEST: Final = {"float32": (2 - 2**-23) * 2**127, "float64": sys.float_info.max}


class Summary(Protocol):
    """`real` is the type of the terms."""

    name: str
    words: int
    is_about_mean: bool  # or else its *centre* is the result itself

    def add(self, m: Math, running: Words, terms: Terms, real: str) -> Words: ...

    def merge(self, m: Math, left: Words, right: Words, real: str) -> Words: ...

    def result(self, m: Math, running: Words, numbers: Sequence[Any]) -> tuple[Any, Any]:
        """Return the statistic, and any divisor that it has."""

    def term(self, distance: Any) -> Any:
        """Take a traced value less the centre. The sum of these has the undivided result's derivative."""


class Moments:
    """A centre, the count, and the sums of the distances from that centre and of their squares.

    A thread's centre is its first term, so a constant leaves exact zeros. A merge moves it to about the mean.
    """

    name, words, is_about_mean = "moments", 4, True

    def add(self, m: Math, running: Words, terms: Terms, real: str) -> Words:
        centre, count, distances, squares = running
        first = reduce(lambda later, term: m.where(term[1], term[0], later), reversed(terms), terms[-1][0])
        centre = m.where(count == 0, m.convert(first, "float64"), centre)
        for value, counts in terms:
            distance = m.where(counts, m.convert(value, "float64") - centre, 0.0)
            distances, squares = distances + distance, m.fma(distance, distance, squares)
        added = _paired([m.convert(counts, "float32") for _, counts in terms])
        return centre, count + m.convert(added, "float64"), distances, squares

    def merge(self, m: Math, left: Words, right: Words, real: str) -> Words:
        count, base = left[1] + right[1], m.where(left[1] == 0, right[0], left[0])
        # Any centre is right and a near one is accurate, so a float32's division will do.
        share = 1 / m.convert(m.where(count == 0, 1.0, count), "float32")
        centre = m.fma(
            m.fma(right[1], right[0] - base, left[2] + right[2]), m.convert(share, "float64"), base
        )
        moved = zip(self._about(m, left, centre), self._about(m, right, centre), strict=True)
        return centre, count, *(own + other for own, other in moved)

    def result(self, m: Math, running: Words, numbers: Sequence[Any]) -> tuple[Any, Any]:
        """The one number is the correction."""
        _, count, distances, squares = running
        mean = distances / m.where(count == 0, nan, count)  # the DSL would raise for a constant zero
        total, divisor = m.fma(-distances, mean, squares), count - numbers[0]
        has_overflowed = (abs(distances) < inf) & ((abs(squares) == inf) | (squares != squares))
        total = m.where(has_overflowed, inf, m.where(total < 0, 0.0, total))
        divisor = m.where(divisor < 0, 0.0, divisor)
        return total / divisor + 0.0, divisor

    def term(self, distance: Any) -> Any:
        return distance * distance

    @staticmethod
    def _about(m: Math, running: Words, centre: Any) -> Words:
        old, count, distances, squares = running
        moved = m.fma(count, old - centre, distances)
        return moved, m.fma(old - centre, distances + moved, squares)


class Exponentials:
    """A finite reference near the largest term, and the sum of the exponentials of the terms less that."""

    name, words, is_about_mean = "exponentials", 2, False
    # The reference follows only a larger rise. Each move rounds the sum, and so must also shrink old errors.
    SLACK = 2.0

    def add(self, m: Math, running: Words, terms: Terms, real: str) -> Words:
        values, old = (
            [m.where(counts, value, -inf) for value, counts in terms],
            self._reference(m, running, real),
        )
        new = self._raised(m, old, reduce(m.fmax, values), real)
        added = _paired([m.quick_exp(value - new) for value in values])
        total = m.fma(running[1], self._scale(m, old, new), m.convert(added, "float64"))
        return m.convert(new, "float64"), total

    def merge(self, m: Math, left: Words, right: Words, real: str) -> Words:
        own, other = self._reference(m, left, real), self._reference(m, right, real)
        new = self._raised(m, own, other, real)
        total = m.fma(left[1], self._scale(m, own, new), m.multiply(right[1], self._scale(m, other, new)))
        return m.convert(new, "float64"), total

    def result(self, m: Math, running: Words, numbers: Sequence[Any]) -> tuple[Any, Any]:
        return m.add(running[0], m.log(running[1])), None

    def term(self, distance: Any) -> Any:
        return distance.exp()

    def _raised(self, m: Math, reference: Any, top: Any, real: str) -> Any:
        top = m.where(top == inf, LARGEST[real], top)
        return m.where(top - reference > self.SLACK, top, reference)

    @staticmethod
    def _reference(m: Math, running: Words, real: str) -> Any:
        return m.where(running[1] == 0, -LARGEST[real], m.convert(running[0], real))

    @staticmethod
    def _scale(m: Math, old: Any, new: Any) -> Any:
        return m.convert(m.quick_exp(old - new), "float64")


def _paired(values: list[Any]) -> Any:
    half = len(values) // 2
    return _paired(values[:half]) + _paired(values[half:]) if half else values[0]
