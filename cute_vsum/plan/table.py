"""The *table* that a sum by index adds into when it does not sort: int64 words, zero at first.

A header says which planes were added to, and whether any flag is up. Then come the *planes*, each with a
word for every channel and output. The first holds the two infinity flags, in its halves. The others
stand for the bins or the limbs of `plan.fixed_point`, lowest first. An int64 total is one plane alone.
"""

from typing import Final

from cute_vsum.plan import fixed_point
from cute_vsum.plan.fixed_point import BIN_BITS, BINS, LIMB_BITS, LOG_MAX_TERMS
from cute_vsum.plan.spec import LINE_BYTES, SECTOR_BYTES, KernelSpec

HEADER_WORDS: Final = LINE_BYTES // 8
SPARE_PLANES: Final = 3  # take the carries of 2**LOG_MAX_TERMS rows


def spacing(spec: KernelSpec) -> int:
    """Return the bits from one plane's weight to the next's."""
    return BIN_BITS if spec.accumulator == "bins" else LIMB_BITS


def flag_planes(spec: KernelSpec) -> int:
    return int(spec.is_fixed_point)


def most_planes(spec: KernelSpec) -> int:
    if not spec.is_fixed_point:
        return 1
    return BINS + SPARE_PLANES if spec.accumulator == "bins" else len(spec.limbs)


def rows_per_launch(spec: KernelSpec) -> int:
    """Return how many rows the words have room for, before their carries must be passed up."""
    if spec.accumulator == "limbs":  # digits of 32 bits
        return 2**30 // fixed_point.piece_count(spec.problem.term)
    return 2**24 if spec.accumulator == "bins" else 2**LOG_MAX_TERMS  # a bin's values are below 2**39


def words_per_output(spec: KernelSpec, rows: int) -> int:
    is_short = spec.accumulator == "bins" and rows <= rows_per_launch(spec)
    return spec.problem.channels * (flag_planes(spec) + most_planes(spec) - SPARE_PLANES * is_short)


def padded_width(width: int) -> int:
    """Atomics cost by the sector, so a group's words start on one."""
    words = SECTOR_BYTES // 8
    return width if width <= 2 else -(-width // words) * words
