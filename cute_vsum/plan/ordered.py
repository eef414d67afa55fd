"""The plan of an *ordered* sum, which adds rows one after the other and rounds at each step."""

from typing import Final

from cute_vsum.ir import Problem
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.plan.arguments import OrderedSizes
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.spec import VECTOR_BYTES, KernelSpec, Plan, Step
from cute_vsum.plan.tuning import Card

WORDS_IN_FLIGHT: Final = 32  # of 32 bits, in a thread
MOST_ROW_WORDS: Final = 8
LEAST_THREADS: Final = 2**16


def classify_ordered(problem: Problem, rows: int, out: int, sizes: OrderedSizes) -> tuple[int, int]:
    """Return the items of a vector, and the rows in flight."""
    size = TYPES[problem.result].size
    loads = rows_in_flight(sizes.rows, sizes.elements * size)
    starts = rows // TYPES[problem.operands[0]].size, out // size, sizes.first // size
    items = vector_items(problem, loads)
    return 1 if any(own % items for own in (*starts, sizes.elements, sizes.row_stride)) else items, loads


def rows_in_flight(rows: int, row_bytes: int) -> int:
    """Short rows would leave too few threads, each waiting for many batches. Those take less of more rows."""
    words = min(1 << (row_bytes // (4 * LEAST_THREADS) | 1).bit_length() - 1, MOST_ROW_WORDS)
    return min(1 << (max(rows, 1) - 1).bit_length(), WORDS_IN_FLIGHT // words)


def vector_items(problem: Problem, loads: int) -> int:
    return max(min(VECTOR_BYTES, 4 * _row_words(loads)) // TYPES[problem.result].size, 1)


def thread_vectors(spec: KernelSpec) -> int:
    """Return those that a thread reads of each row."""
    return max(_row_words(spec.loads) // ceil_div(spec.items * TYPES[spec.problem.result].size, 4), 1)


def plan_ordered(problem: Problem, items: int, loads: int, card: Card) -> Plan:
    return [
        Step(KernelSpec("ordered", card.arch, problem, mapping="ordered", items=items, loads=loads), (), 0)
    ]


def _row_words(loads: int) -> int:
    return min(WORDS_IN_FLIGHT // loads, MOST_ROW_WORDS)
