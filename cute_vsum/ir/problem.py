"""What is computed, apart from any shape: a term, and the sink that takes its unrounded total."""

from typing import Final, NamedTuple

from cute_vsum.ir import dtypes
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.ir.terms import Term

# Accumulators that lose nothing. They keep their cells in shared memory.
FIXED_POINT: Final = ("bins", "limbs")


class Problem(NamedTuple):
    """The sinks:

    total  rounds it to `result`
    mean   divides it first
    root   takes its square root first
    state  adds it to an exact state, whose words are the `result`
    """

    term: Term = Term()
    sink: str = "total"
    result: str = "float32"
    # Signs that torch has yet to apply, to the real part, the imaginary part and the weights' sum.
    negate: tuple[bool, bool, bool] = (False, False, False)
    # Each output's number of positions. "equal" for all; or for groups, "known" from offsets or "counted".
    lengths: str = "equal"

    @property
    def parts(self) -> int:
        return 2 if dtypes.is_complex(self.term.element) else 1

    @property
    def sums_divisor(self) -> bool:
        """Whether a mean's divisor must be summed too, as it is not just the number of elements."""
        term = self.term
        is_selective = term.masked or term.ignore_nan or term.weight is not None
        return self.sink == "mean" and (is_selective or self.lengths == "counted")

    @property
    def has_divisors(self) -> bool:
        """Whether the sum has a by-product that its gradient needs: a mean's divisors, or unrounded roots."""
        return self.sums_divisor or self.sink == "root" or (self.sink == "mean" and self.lengths != "equal")

    @property
    def channels(self) -> int:
        """The sums behind each output: its parts, then any divisor."""
        return self.parts + self.sums_divisor

    @property
    def negated_channels(self) -> tuple[bool, ...]:
        return self.negate[: self.parts] + self.negate[2:] * self.sums_divisor

    @property
    def result_scalar(self) -> str:
        return TYPES[self.result].scalar

    @property
    def intermediate(self) -> str:
        """The type that an exact total is rounded for, on its way to the sink."""
        return self.result_scalar if self.sink == "total" else "float64"

    @property
    def divides_exactly(self) -> bool:
        """Whether an exact sum's division needs more bits than the float64 nearest to each total has."""
        return self.sink == "mean" and self.result_scalar == "float64"

    @property
    def divisor(self) -> str:
        """The type in which a mean's divisor, or an unrounded root, is kept for the gradient."""
        narrow = "float64" not in (self.result_scalar, TYPES[self.term.element].scalar)
        return "float32" if narrow and self.sink == "mean" and self.term.weight is None else "float64"


def choose_accumulator(problem: Problem, precision: str, count: int) -> str:
    """Return what `count` terms are added into."""
    factors = problem.term.factors
    if problem.term.is_integer:
        return "int64" if count <= most_int64_terms(problem) else "limbs"
    narrow = all(factor.size <= 4 for factor in factors)
    if precision == "exact":
        return "bins" if narrow and len(factors) == 1 else "limbs"
    return "float32" if precision == "fast" and narrow else "float64"


def most_int64_terms(problem: Problem) -> float:
    """Return how many integer terms an int64 can take. Only an integer result may see it wrap."""
    if problem.sink == "state" or not problem.term.is_integer:
        return -1
    if dtypes.is_integer(problem.result):
        return float("inf")
    room = 53 if problem.sink == "mean" else 63  # a mean divides in float64
    return ((1 << room) - 1) >> sum(factor.highest for factor in problem.term.factors)


def choose_bounds(problem: Problem) -> str | None:
    """Return the accumulator that decides most exact results in registers, if there is one."""
    if problem.sink == "state":
        return None
    if problem.result_scalar != "float64":
        return "interval"
    return "compensated" if problem.sink == "total" else None
