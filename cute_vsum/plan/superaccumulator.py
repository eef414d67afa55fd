"""The fixed-point format of exact sums, shared by the kernels and the CPU. docs/exact.md explains it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Final, TypeVar

from cute_vsum.ir.dtypes import Type
from cute_vsum.ir.terms import Term

Number = TypeVar("Number")

LIMB_BITS: Final = 32
# Four bits below float64's smallest, so that every other float32 bin starts on a limb.
LOWEST_EXPONENT: Final = -1078
LIMBS: Final = 68

# A state is the limbs, then three flags. NaN raises both infinities, which sum to NaN anyway.
POSITIVE_INFINITY: Final = LIMBS
NEGATIVE_INFINITY: Final = LIMBS + 1
OVERFLOW: Final = LIMBS + 2
STATE_WORDS: Final = LIMBS + 3

BINS: Final = 16
BIN_BITS: Final = 16
LOWEST_BIN_EXPONENT: Final = -150

# A thread's bins and limbs never flush, so the planner gives it no more additions than this.
ADDITIONS_PER_THREAD: Final = {"bins": 2**12, "limbs": 2**10}
LOG_MAX_TERMS: Final = 40  # of one output in one call; keeps the int64 sums over all threads from wrapping
QUOTIENT_BITS: Final = 58  # of a total and of its divisor, in an exact float64 mean


def limb_of(exponent: int) -> int:
    """Return the limb that holds the bit of weight 2**exponent."""
    return (exponent - LOWEST_EXPONENT) // LIMB_BITS


@cache
def limbs_in_use(accumulator: str, term: Term) -> range:
    """Return the limbs that a kernel can touch. Any total fits the top one's digit, with no carry."""
    if accumulator == "bins":
        lowest, highest = LOWEST_BIN_EXPONENT, 128
    else:
        # A deposit is placed by the last bit of its float64 mantissa.
        lowest = max(sum(factor.lowest for factor in term.factors) - 52, -1074)
        highest = min(sum(factor.highest for factor in term.factors), 1024)
    return range(limb_of(lowest), limb_of(highest + LOG_MAX_TERMS + 2) + 1)


def carries_of(words: Any) -> Any:
    """Return what is above each word's digit in [-2**31, 2**31)."""
    return (words + 2 ** (LIMB_BITS - 1)) >> LIMB_BITS


def carry(states: Any) -> None:
    """Pass each limb's carry one step up, in an array or a tensor. All but the top stay below 2**33."""
    carries = carries_of(states[..., : LIMBS - 1])
    states[..., : LIMBS - 1] -= carries << LIMB_BITS
    states[..., 1:LIMBS] += carries


def two_sum(left: Any, right: Any) -> tuple[Any, Any]:
    """Return the rounded sum of float64 values, and what it lost (Knuth)."""
    total = left + right
    share = total - left
    return total, (left - (total - share)) + (right - share)


def is_halved(factor: Type) -> bool:
    """Tell whether a type is too wide for one float64, and so is given as two halves of 32 bits."""
    return factor.bits > 53


def exact_pieces(
    factors: Sequence[tuple[Type, list[Number]]],
    multiply: Callable[[Number, Number], Number],
    rounding_error: Callable[[Number, Number, Number], Number],
) -> list[Number]:
    """Return float64 values that add up to a product. Each factor comes as one float64, or as its halves."""
    widths = [LIMB_BITS if is_halved(factor) else factor.bits for factor, _ in factors]
    pieces, bits = factors[0][1], widths[0]
    for (_, halves), width in zip(factors[1:], widths[1:], strict=True):
        pairs = [(piece, half) for piece in pieces for half in halves]
        pieces = [multiply(*pair) for pair in pairs]
        bits += width
        if bits > 53:
            pieces += [rounding_error(*pair, product) for pair, product in zip(pairs, pieces, strict=True)]
    return pieces


@cache
def piece_count(term: Term) -> int:
    ones = [(factor, [1] * (1 + is_halved(factor))) for factor in term.factors]
    return len(exact_pieces(ones, min, min))


def terms_per_thread(accumulator: str, term: Term) -> int:
    return ADDITIONS_PER_THREAD[accumulator] // piece_count(term)
