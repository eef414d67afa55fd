"""Outputs that start from what they hold. Their value joins the settled sum as one more term."""

from functools import reduce
from operator import or_
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int64, cute

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.kernels.accumulation import accumulation
from cute_vsum.kernels.finish import epilogue, repair
from cute_vsum.kernels.finish.epilogue import Result, Target
from cute_vsum.kernels.primitives import elements, memory
from cute_vsum.plan.spec import KernelSpec


def prefetch(spec: KernelSpec, target: Target, output: Int64, present: Boolean) -> None:
    """A load this early would hold registers while the rows are added."""
    memory.prefetch(target.out + output * TYPES[spec.problem.result].size, present)


def added(spec: KernelSpec, state: Any, target: Target, output: Int64, stride: Any = 0) -> Any:
    """Add the values of one output, or of a vector of them. A divisor gains one."""
    problem, size = spec.problem, TYPES[spec.problem.result].size
    places = [target.out + (output + item * stride) * size for item in range(spec.width)]
    loads = [memory.load_words(place, size, Boolean(True), False) for place in places]
    items = [elements.decode(problem.result_scalar, words, problem.parts, spec.arch) for words in loads]
    return accumulation(spec).add_values(
        spec, state, [[*parts, *[Float32(1)] * problem.sums_divisor] for parts in items]
    )


@cute.jit
def store_or_mark(
    spec: KernelSpec,
    results: list[Result],
    target: Target,
    output: Int64,
    stride: Int64,
    marks: Int64,
    bit: Int64,
) -> None:
    """A repair needs the initial values, so what bounds leave undecided is marked in a bitmap instead."""
    if cutlass.const_expr(spec.is_bounds):
        if reduce(or_, [result.undecided for result in results]):
            bits = Int64(2**spec.width - 1) << (bit & 63)
            memory.add_and_go_on(memory.pointer(Int64, marks) + (bit >> 6), bits)
            repair.ask(target.workspace, Boolean(True))
        else:
            epilogue.store(spec, results, target, output, stride)
    else:
        epilogue.store(spec, results, target, output, stride)


def is_marked(marks: Int64, bit: Int64, present: Boolean) -> Boolean:
    (byte,) = memory.load_words(marks + (bit >> 3), 1, present, False)
    return (Int64(byte) >> (bit & 7)) & 1 != 0
