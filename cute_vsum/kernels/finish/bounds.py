"""Decides results from float64 bounds on their totals."""

from functools import reduce
from itertools import product
from operator import or_
from typing import Any

import cutlass
from cutlass import Boolean, cute

from cute_vsum.ir.enclosures import DIVISOR_TOLERANCE
from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.finish.epilogue import Result, Target, marked, result_of
from cute_vsum.plan.spec import KernelSpec

Bounds = list[tuple[Any, ...]]  # for each channel, its total or two values that it lies between


@cute.jit
def results_of(spec: KernelSpec, outputs: list[Bounds], target: Target) -> list[Result]:
    results = [result_of(spec, [channel[-1] for channel in bounds], target) for bounds in outputs]
    if cutlass.const_expr(spec.is_bounds):
        if _any_differ(outputs):  # seldom, as most sums lose no bit
            results = [_checked(spec, *pair, target) for pair in zip(results, outputs, strict=True)]
    return results


def _any_differ(outputs: list[Bounds]) -> Boolean:
    return reduce(or_, (cutlass.not_(low == high) for bounds in outputs for low, high in bounds))


def _checked(spec: KernelSpec, result: Result, bounds: Bounds, target: Target) -> Result:
    """An epilogue is monotonic in a total and in a divisor of one sign, so the corners bound the result."""
    parts, undecided = spec.problem.parts, _is_doubtful(spec, bounds)
    *corners, _ = product(zip(*bounds[:parts], strict=True), *bounds[parts:])
    for totals, *divisor in corners:
        corner = result_of(spec, [*totals, *divisor], target).bits
        for own, other in zip(result.bits, corner, strict=True):
            undecided |= own != other
    return marked(spec, result._replace(undecided=undecided))


def _is_doubtful(spec: KernelSpec, bounds: Bounds) -> Boolean:
    """Find what agreeing corners do not show: a NaN that is not the input's, or a vague divisor."""
    doubtful = Boolean(False)
    if spec.fallback or registers.form(spec).makes_nan or len(spec.problem.factors) > 1:
        for low, _ in bounds:
            doubtful |= low != low
    if spec.problem.sums_divisor:
        low, high = bounds[-1]
        doubtful |= high - low > DIVISOR_TOLERANCE * abs(high)  # so also if it may be zero
    return doubtful
