"""Takes outputs' unrounded totals, and applies the signs and the sink as `kernels.finish.epilogue` does."""

from typing import NamedTuple

import numpy as np

from cute_vsum.cpu import limbs, rounding
from cute_vsum.cpu.arrays import Array
from cute_vsum.ir.problem import Problem


class Outcome(NamedTuple):
    values: list[Array]  # each part of the results, ready to be rounded
    divisors: Array | None


def of_totals(problem: Problem, totals: list[Array], count: int, empty: float) -> Outcome:
    totals = [
        0 - total if negated else total
        for total, negated in zip(totals, problem.negated_channels, strict=True)
    ]
    if problem.sink == "root":
        roots = np.sqrt(totals[0].astype(np.float64))
        return Outcome([roots], roots)
    if problem.sink == "mean":
        divisors = totals[-1].astype(np.float64) if problem.sums_divisor else np.array(float(count))
        means = [total.astype(np.float64) / divisors + 0.0 for total in totals[: problem.parts]]
        values = [
            np.where(divisors == 0, other, mean) for mean, other in zip(means, (empty, 0.0), strict=False)
        ]
        return Outcome(values, divisors if problem.sums_divisor else None)
    return Outcome(totals, None)


def of_states(problem: Problem, states: list[Array], count: int, empty: float) -> Outcome:
    totals = list(map(limbs.leading_bits, states))
    rough = of_totals(
        problem, [rounding.value_of(total, problem.intermediate) for total in totals], count, empty
    )
    if not problem.divides_exactly:
        return rough
    signed = zip(totals, problem.negated_channels, strict=True)
    totals = [total._replace(sign=-total.sign) if negated else total for total, negated in signed]
    divisors = totals[-1] if problem.sums_divisor else count
    usable = (totals[-1].special == 0) & (totals[-1].mantissa != 0) if problem.sums_divisor else count != 0
    values = [
        np.where(usable & (total.special == 0), rounding.quotient(total, divisors) + 0.0, value)
        for total, value in zip(totals, rough.values, strict=False)
    ]
    return Outcome(values, rough.divisors)
