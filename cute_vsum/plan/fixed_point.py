"""The fixed-point format of exact sums, shared by the kernels and the CPU. docs/exact.md explains it."""

from typing import Final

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
# Keeps the int64 sums over all threads from wrapping.
MAX_ELEMENTS: Final = 2**40


def limb_of(exponent: int) -> int:
    """Return the limb that holds the bit of weight 2**exponent."""
    return (exponent - LOWEST_EXPONENT) // LIMB_BITS


def limbs_in_use(accumulator: str, element: str) -> range:
    """Return the limbs that a kernel can touch."""
    if accumulator == "bins":
        first = limb_of(LOWEST_BIN_EXPONENT)
        return range(first, first + BINS // 2 + 1)
    # Weights of the last mantissa bit of the float64 values that are deposited. The narrow range
    # covers every integer and every square of a float32.
    lowest, highest = (-1074, 1024 - 52) if element == "float64" else (2 * -149 - 52, 2 * 128 - 52)
    return range(limb_of(lowest), limb_of(highest) + 2)
