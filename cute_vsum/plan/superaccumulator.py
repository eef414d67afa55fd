"""The superaccumulator: the fixed-point format of exact sums. docs/exact.md explains it."""

from collections.abc import Callable
from functools import cache
from typing import Any, Final

from cute_vsum.ir import Factor, Product
from cute_vsum.ir.dtypes import Type

LOG_LIMB_BITS: Final = 5
LIMB_BITS: Final = 2**LOG_LIMB_BITS
# Four bits below float64's smallest, so that every other float32 bin starts on a limb.
LOWEST_EXPONENT: Final = -1078
LIMB_COUNT: Final = 68

# A state is the limbs, then three flags. NaN raises both infinities, which sum to NaN anyway.
POSITIVE_INFINITY: Final = LIMB_COUNT
NEGATIVE_INFINITY: Final = LIMB_COUNT + 1
OVERFLOW: Final = LIMB_COUNT + 2
STATE_WORDS: Final = LIMB_COUNT + 3

BIN_COUNT: Final = 16
BIN_BITS: Final = 16
LOWEST_BIN_EXPONENT: Final = -150

LOG_MAX_TERMS: Final = 40  # of one output in one call; keeps the int64 sums over all threads from wrapping
QUOTIENT_BITS: Final = 58  # of a total and of its divisor, in an exact float64 mean


def limb_of(exponent: int) -> int:
    """Return the limb that holds the bit of weight 2**exponent."""
    return (exponent - LOWEST_EXPONENT) // LIMB_BITS


def carries_of(words: Any) -> Any:
    """Return what is above each word's digit in [-2**31, 2**31)."""
    return (words + 2 ** (LIMB_BITS - 1)) >> LIMB_BITS


def carry(states: Any) -> None:
    """Pass each limb's carry one step up, in an array or a tensor. All but the top stay below 2**33."""
    carries = carries_of(states[..., : LIMB_COUNT - 1])
    states[..., : LIMB_COUNT - 1] -= carries << LIMB_BITS
    states[..., 1:LIMB_COUNT] += carries


def is_halved(factor: Type) -> bool:
    """Tell whether a type is too wide for one float64, and so is given as two halves of 32 bits."""
    return factor.bits > 53


def exact_pieces(
    product: Product,
    halves_of: Callable[[Factor], list[Any]],
    multiply: Callable[[Any, Any], Any],
    rounding_error: Callable[[Any, Any, Any], Any],
) -> list[Any]:
    """Return float64 values that add up to a finite product. `halves_of` gives a factor as one, or as two."""
    widths = [LIMB_BITS if is_halved(factor.type) else factor.type.bits for factor in product]
    pieces, *others = ([abs(half) if own.is_absolute else half for half in halves_of(own)] for own in product)
    bits = widths[0]
    for halves, width in zip(others, widths[1:], strict=True):
        pairs = [(piece, half) for piece in pieces for half in halves]
        pieces = [multiply(*pair) for pair in pairs]
        bits += width
        if bits > 53:
            pieces += [rounding_error(*pair, rounded) for pair, rounded in zip(pairs, pieces, strict=True)]
    return pieces


@cache
def piece_count(factors: tuple[Type, ...]) -> int:
    ones = tuple(Factor(factor, 1) for factor in factors)
    return len(exact_pieces(ones, lambda factor: [1] * (1 + is_halved(factor.type)), min, min))
