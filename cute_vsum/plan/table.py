"""The *table* that a sum by index adds into when it does not sort: int64 words.

A header says which planes were added to, and whether any flag is up. Then come the *planes*, each with a
word for every channel and output. Plane -1 holds the two infinity flags, in its halves. The others
stand for the bins or the limbs of the superaccumulator, lowest first. An int64 total is one plane alone.

Zeroing a large table takes a good part of a sum's time, and most planes are never added to. So a first
*round* zeroes and adds to only a *window* of planes. A second does the others, if any term needs them.

Where empty groups are skipped, a byte for each group lies before the header, and says that a row named it.
"""

from typing import Final

from cute_vsum.plan.accumulators import Planes
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.spec import LINE_BYTES, SECTOR_BYTES, KernelSpec

HEADER_WORDS: Final = LINE_BYTES // 8
FLAG_PLANE: Final = -1


def planes(spec: KernelSpec) -> Planes:
    return spec.accumulator.planes(spec.problem)


def flag_planes(spec: KernelSpec) -> int:
    return int(spec.has_cells)


def all_planes(spec: KernelSpec, rows: int) -> range:
    own = planes(spec)
    return range(-flag_planes(spec), own.filled + own.spare * (rows > own.rows))


def words_per_output(spec: KernelSpec, rows: int) -> int:
    return spec.problem.channels * len(all_planes(spec, rows))


def name_words(spec: KernelSpec, groups: int) -> int:
    return ceil_div(groups, LINE_BYTES) * (LINE_BYTES // 8) if spec.skips_empty else 0


def padded_width(width: int) -> int:
    """Atomics cost by the sector, so a group's words start on one."""
    words = SECTOR_BYTES // 8
    return width if width <= 2 else ceil_div(width, words) * words
