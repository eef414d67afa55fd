"""The *table* that a sum by index adds into when it does not sort: int64 words.

A header says which planes were added to, and whether any flag is up. Then come the *planes*, each with a
word for every channel and output. Plane -1 holds the two infinity flags, in its halves. The others
stand for the bins or the limbs of `plan.superaccumulator`, lowest first. An int64 total is one plane alone.

Zeroing a large table takes a good part of a sum's time, and most planes are never added to. So a first
*round* zeroes and adds to only a *window* of planes. A second does the others, if any term needs them.
"""

from typing import Final

from cute_vsum.plan import superaccumulator
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.spec import LINE_BYTES, SECTOR_BYTES, KernelSpec
from cute_vsum.plan.superaccumulator import BIN_BITS, BINS, LIMB_BITS, LOG_MAX_TERMS, limb_of

HEADER_WORDS: Final = LINE_BYTES // 8
SPARE_PLANES: Final = 3  # take the carries of 2**LOG_MAX_TERMS rows
USUAL_EXPONENTS: Final = -127, 32  # of the least and the greatest term; only speed depends on them
FLOAT32_BIAS: Final = 127
FLAG_PLANE: Final = -1


def spacing(spec: KernelSpec) -> int:
    """Return the bits from one plane's weight to the next's."""
    return BIN_BITS if spec.accumulator == "bins" else LIMB_BITS


def flag_planes(spec: KernelSpec) -> int:
    return int(spec.is_fixed_point)


def most_planes(spec: KernelSpec) -> int:
    if not spec.is_fixed_point:
        return 1
    return BINS + SPARE_PLANES if spec.accumulator == "bins" else len(spec.limbs)


def usual_planes(spec: KernelSpec) -> range:
    """Return the planes that terms of ordinary size are added to."""
    least, greatest = USUAL_EXPONENTS
    if spec.accumulator == "bins":
        return range((least + FLOAT32_BIAS) // BIN_BITS, (greatest + FLOAT32_BIAS) // BIN_BITS + 1)
    if spec.accumulator == "limbs":  # from a float64's last bit, to the carry above its first
        first, end = limb_of(least - 52) - spec.limbs.start, limb_of(greatest) + 2 - spec.limbs.start
        return range(max(first, 0), min(end, most_planes(spec)))
    return range(1)


def rows_per_launch(spec: KernelSpec) -> int:
    """Return how many rows the words have room for, before their carries must be passed up."""
    if spec.accumulator == "limbs":  # digits of 32 bits
        return 2**30 // superaccumulator.piece_count(spec.problem.term)
    return 2**24 if spec.accumulator == "bins" else 2**LOG_MAX_TERMS  # a bin's values are below 2**39


def all_planes(spec: KernelSpec, rows: int) -> range:
    is_short = spec.accumulator == "bins" and rows <= rows_per_launch(spec)
    return range(-flag_planes(spec), most_planes(spec) - SPARE_PLANES * is_short)


def words_per_output(spec: KernelSpec, rows: int) -> int:
    return spec.problem.channels * len(all_planes(spec, rows))


def padded_width(width: int) -> int:
    """Atomics cost by the sector, so a group's words start on one."""
    words = SECTOR_BYTES // 8
    return width if width <= 2 else ceil_div(width, words) * words
