"""The plan of an *ordered* sum, which adds rows one after the other and rounds at each step."""

from typing import Final

from cute_vsum.ir import Problem
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.plan.spec import VECTOR_BYTES, KernelSpec, Plan, Step
from cute_vsum.plan.tuning import Card

THREAD_WORDS: Final = 8  # the registers that a thread has for its part of a row
ROWS_IN_FLIGHT: Final = 4


def vector_items(problem: Problem) -> int:
    return VECTOR_BYTES // TYPES[problem.result].size


def thread_vectors(spec: KernelSpec) -> int:
    return THREAD_WORDS // max(spec.items * TYPES[spec.problem.result].size // 4, 1)


def plan_ordered(problem: Problem, is_aligned: bool, card: Card) -> Plan:
    items = vector_items(problem) if is_aligned else 1
    spec = KernelSpec("ordered", card.arch, problem, mapping="ordered", items=items, loads=ROWS_IN_FLIGHT)
    return [Step(spec, (), 0)]
