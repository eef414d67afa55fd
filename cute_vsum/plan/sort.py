"""The plan of our own sort of an index, and the sizes that it is quick for."""

from typing import Final

from cute_vsum.plan.grids import SortTile
from cute_vsum.plan.spec import FIRST_PARTIAL_WORD, KernelSpec, Plan, Step
from cute_vsum.plan.tuning import Card

SORT_BLOCK_BUCKETS: Final = 512

# From times on an NVIDIA H100 80GB HBM3, and used on every card.
MOST_SHORT_SORT_ROWS = 2**17
SHORT_SORT_BLOCKS = 64


def is_short_sort(rows: int, groups: int, card: Card) -> bool:
    return rows <= MOST_SHORT_SORT_ROWS and groups + 2 <= SORT_BLOCK_BUCKETS * card.multiprocessors


def plan_sort(program: str, labels: str, negatives: str, card: Card) -> Plan:
    spec = KernelSpec(
        program, card.arch, mapping="sort", labels=labels, negatives=negatives, loads=8, max_threads=1024
    )
    return [Step(spec, SortTile(SHORT_SORT_BLOCKS), FIRST_PARTIAL_WORD if spec.is_repair else 0)]
