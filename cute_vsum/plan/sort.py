"""The plan of our radix sort of an index, and the two forms of offsets that it can give.

A row's *key* is 0 if it has no group, g + 1 for group g, and the number of groups plus one if its index is
out of range. The sort orders *words*, each with a key above a row's number.

*Dense* offsets have an entry for each group. Where most groups are empty, *sparse* ones have an entry for
each word instead: the position of the first word with its key. So the last word of each group stands for
that group, and all others for empty ones.

A sort can *carry* the index of a gather, since looking that up at random for each word takes a quarter of a
large sum. After the offsets then come its entries in the words' order, and a copy in their own, as int32.
"""

from typing import Any, Final

from cute_vsum.plan.grids import SortTile, ceil_div
from cute_vsum.plan.spec import FIRST_PARTIAL_WORD, LINE_BYTES, KernelSpec, Plan, Step
from cute_vsum.plan.tuning import Card

MOST_SORTED: Final = 2**30  # rows, or entries of dense offsets: they are counted in 32 bits
WORD_BITS: Final = 63
HALF_BITS: Final = 32
DIGIT_BITS: Final = 9  # at most
DIGITS: Final = 2**DIGIT_BITS  # and a thread for each
MOST_PASSES: Final = WORD_BITS // DIGIT_BITS
# A block takes a *share* of the words. The digits are counted for each share, and for each *run* of shares.
RUN_SHARES: Final = 16
MOST_RUNS: Final = 20

# From times on an NVIDIA H200, and used on every card.
SORT_LOADS = 7  # an eighth gains little, and spills registers before sm_90
SORT_BLOCKS_PER_MULTIPROCESSOR = 2
LEAST_SPARSE_GROUPS_PER_ROW = 4


def key_bits(groups: int) -> int:
    return (groups + 1).bit_length()


def row_bits(groups: int) -> int:
    """Give the row the low half of its word, unless the key needs some. Reading it then takes no mask."""
    return min(HALF_BITS, WORD_BITS - key_bits(groups))


def can_sort(rows: int, groups: int, is_sparse: bool) -> bool:
    return rows <= min(MOST_SORTED, 2 ** row_bits(groups)) and (is_sparse or groups <= MOST_SORTED)


def prefers_sparse(rows: int, groups: int) -> bool:
    return rows > 0 and groups >= min(LEAST_SPARSE_GROUPS_PER_ROW * rows, MOST_SORTED)


def carried_start(entries: Any) -> Any:
    """Return the bytes from the offsets to any carried entries."""
    return 4 * (entries + 1)


def offset_cells(rows: int, entries: int, carries: bool) -> int:
    """Return the int32 cells for the offsets and for all that is carried."""
    return entries + 1 + (2 * rows + LINE_BYTES // 4) * carries


def alternate_words(rows: int) -> int:
    """Return the memory for a second array of words, and then for each share's int32 counts."""
    return rows + min(ceil_div(rows + 1, DIGITS * SORT_LOADS), MOST_RUNS * RUN_SHARES) * (DIGITS // 2)


def plan_sort(labels: str, negatives: str, carried: str | None, card: Card) -> Plan:
    spec = KernelSpec("sort", card.arch, mapping="sort", labels=labels, negatives=negatives, loads=SORT_LOADS)
    spec = spec._replace(carried=carried, max_threads=DIGITS, min_blocks=SORT_BLOCKS_PER_MULTIPROCESSOR)
    blocks = min(SORT_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors, MOST_RUNS * RUN_SHARES)
    return [Step(spec, SortTile(blocks), FIRST_PARTIAL_WORD + MOST_PASSES * MOST_RUNS * DIGITS // 2)]
