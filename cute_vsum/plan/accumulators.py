"""What a thread adds its terms into: all that the planner and the CPU path need to know of each kind.

`kernels.accumulate` has their code. Other modules ask for an accumulator's properties, never for its name.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Final, NamedTuple

from cute_vsum.ir import Problem, dtypes
from cute_vsum.plan import superaccumulator
from cute_vsum.plan.superaccumulator import BIN_BITS, LIMB_BITS, LOG_MAX_TERMS, LOWEST_BIN_EXPONENT, limb_of

USUAL_EXPONENTS: Final = -127, 32  # of the least and the greatest term; only speed depends on them
FLOAT32_BIAS: Final = 127
SPARE_PLANES: Final = 3  # take the carries of 2**LOG_MAX_TERMS rows


class Planes(NamedTuple):
    """`plan.table` explains them."""

    spacing: int  # the bits from one plane's weight to the next's
    filled: int  # that terms are added to
    usual: range  # that terms of ordinary size are added to
    rows: int  # that the words have room for, before their carries must be passed up
    spare: int = 0  # above those, for the carries


@dataclass(frozen=True, eq=False)
class Accumulator:
    """A running sum of a few words, in registers."""

    name: str
    word: str  # their type
    words: int = 1  # that carry one sum to another block, beside any limbs
    is_bounds: bool = False  # it gives two values that the sum lies between
    can_be_lossless: bool = False  # its bounds show when no bit was lost; either is then a valid partial
    is_heavy: bool = False  # in registers, which leaves a kernel none to spare
    is_lean: bool = False  # a sum by groups has registers left for more warps
    joins_lossless: bool = False  # as a fallback, it can take in other blocks' lossless partials
    makes_room: bool = False  # it can pass its carries up midway, and then take as many terms again
    avoids_float64: bool = False  # it serves the cards that are slow at that

    has_cells = False  # in shared memory

    def __repr__(self) -> str:
        return self.name

    @property
    def is_associative(self) -> bool:
        """Whether every order of additions gives the same bits."""
        return self.word == "int64"

    def partial_words(self, problem: Problem) -> int:
        return len(self.limbs(problem)) + self.words

    def limbs(self, problem: Problem) -> range:
        """Return the limbs that a kernel can touch. Any total fits the top one's digit, with no carry."""
        return range(0)

    def cells(self, problem: Problem) -> int:
        """Return the 64-bit cells of one sum."""
        return 0

    def most_terms(self, problem: Problem) -> int:
        """Return how many terms one thread may add."""
        return 2**50

    def bounds(self, problem: Problem) -> "Accumulator | None":
        """Return a cheaper accumulator that decides most of this one's results, if there is one."""
        return None

    def for_one_term(self, problem: Problem) -> "Accumulator":
        return self

    def planes(self, problem: Problem) -> Planes:
        """Return how a table holds its sums. Only an associative accumulator has one."""
        return Planes(LIMB_BITS, 1, range(1), 2**LOG_MAX_TERMS)


@dataclass(frozen=True, eq=False, repr=False)
class Superaccumulator(Accumulator):
    """A fixed-point sum that loses nothing, in a thread's own cells. docs/exact.md explains both kinds."""

    additions: int = 0  # that its cells have room for

    has_cells = True

    def limbs(self, problem: Problem) -> range:
        return _limbs_between(*self._exponents(problem))

    def cells(self, problem: Problem) -> int:
        return self.partial_words(problem)

    def most_terms(self, problem: Problem) -> int:
        return self.additions // superaccumulator.piece_count(problem.factors)

    def bounds(self, problem: Problem) -> Accumulator | None:
        if not problem.epilogue.rounds:
            return None
        if self.avoids_float64:
            return ENCLOSURE if problem.can_be_enclosed else None
        if problem.result_scalar != "float64":
            return INTERVAL
        return COMPENSATED if problem.epilogue.is_identity else None

    def planes(self, problem: Problem) -> Planes:
        limbs, (least, greatest) = self.limbs(problem), USUAL_EXPONENTS
        # From a float64's last bit, to the carry above its first.
        first, end = limb_of(least - 52) - limbs.start, limb_of(greatest) + 2 - limbs.start
        rows = 2**30 // superaccumulator.piece_count(problem.factors)  # digits of 32 bits
        return Planes(LIMB_BITS, len(limbs), range(max(first, 0), min(end, len(limbs))), rows)

    def _exponents(self, problem: Problem) -> tuple[int, int]:
        """A deposit is placed by the last bit of its float64 mantissa."""
        lowest = sum(factor.lowest for factor in problem.factors) - 52
        return max(lowest, -1074), min(sum(factor.highest for factor in problem.factors), 1024)


class Bins(Superaccumulator):
    def cells(self, problem: Problem) -> int:
        return superaccumulator.BIN_COUNT

    def for_one_term(self, problem: Problem) -> Accumulator:
        """A float64 holds it as it is."""
        return FLOAT64 if problem.epilogue.rounds and not self.avoids_float64 else self

    def planes(self, problem: Problem) -> Planes:
        least, greatest = ((exponent + FLOAT32_BIAS) // BIN_BITS for exponent in USUAL_EXPONENTS)
        rows = 2**24  # a bin's values are below 2**39
        return Planes(BIN_BITS, superaccumulator.BIN_COUNT, range(least, greatest + 1), rows, SPARE_PLANES)

    def _exponents(self, problem: Problem) -> tuple[int, int]:
        return LOWEST_BIN_EXPONENT, 128


FLOAT32: Final = Accumulator("float32", "float32", is_lean=True)
FLOAT64: Final = Accumulator("float64", "float64", is_lean=True)
INT64: Final = Accumulator("int64", "int64", words=2)
INTERVAL: Final = Accumulator("interval", "float64", 2, is_bounds=True, can_be_lossless=True, is_lean=True)
COMPENSATED: Final = Accumulator("compensated", "float64", 3, is_bounds=True, is_heavy=True)
# Their two words beside the limbs are the flags for the infinities.
BINS: Final = Bins("bins", "int64", 2, additions=2**12, joins_lossless=True)
LIMBS: Final = Superaccumulator("limbs", "int64", 2, is_heavy=True, makes_room=True, additions=2**10)
ENCLOSURE: Final = Accumulator("enclosure", "float32", 3, is_bounds=True, is_heavy=True, avoids_float64=True)
INTEGER_BINS: Final = Bins("integer_bins", "int64", 2, additions=2**20, avoids_float64=True)
INTEGER_LIMBS: Final = replace(LIMBS, name="integer_limbs", avoids_float64=True)


def choose_accumulator(
    problem: Problem, precision: str, count: int, slow_float64: bool = False
) -> Accumulator:
    """Return what `count` terms are added into. Where float64 is slow, the exact sum is the quicker one."""
    if (summary := problem.epilogue.summary) is not None:
        return _holding(summary.name, summary.words)
    if problem.is_integer:
        return INT64 if count <= most_short_terms(problem) else LIMBS
    if slow_float64 and precision != "fast" and problem.fits_float32 and count <= most_short_terms(problem):
        return INTEGER_BINS if len(problem.factors) == 1 else INTEGER_LIMBS
    narrow = all(factor.size <= 4 for factor in problem.factors)
    if precision == "exact":
        return BINS if narrow and len(problem.factors) == 1 else LIMBS
    return FLOAT32 if precision == "fast" and narrow else FLOAT64


def most_short_terms(problem: Problem) -> float:
    """Return the one count at which the choice may change: the most that an int64 takes, or fixed point."""
    if not problem.is_integer:
        return float(2**LOG_MAX_TERMS)
    if not problem.epilogue.rounds:
        return -1
    if dtypes.is_integer(problem.result):  # which alone may see it wrap
        return float("inf")
    room = 53 if problem.epilogue.divides else 63  # a mean divides in float64
    return ((1 << room) - 1) >> sum(factor.highest for factor in problem.factors)


@cache
def _holding(name: str, words: int) -> Accumulator:
    return Accumulator(name, "float64", words, is_heavy=True)


@cache
def _limbs_between(lowest: int, highest: int) -> range:
    return range(limb_of(lowest), limb_of(highest + LOG_MAX_TERMS + 2) + 1)
