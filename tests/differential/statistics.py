"""What `var`, `std` and `logsumexp` must give."""

import math
from fractions import Fraction

import torch

from tests import oracle

WIDE = {torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64}  # a float32 cannot hold these


def bounds(case, terms, dtype):
    """Return the least and the greatest result that is allowed. Take the counts of the terms."""
    counts = [(float(value), times) for (value, _), times in terms.items()]
    found = (_logsumexp if case.kind.function == "logsumexp" else _spread)(case, counts)
    return found * 2 if len(found) == 1 else [oracle.rounded(end, dtype) for end in found]


def in_float64(case, values, owners, outputs):
    """Take the values that count, and the output of each."""

    def summed(terms):
        return terms.new_zeros(outputs).index_add(0, owners, terms)

    counts = summed(torch.ones_like(values))
    if case.kind.function == "logsumexp":
        tops = values.new_zeros(outputs).scatter_reduce(
            0, owners, values.detach(), "amax", include_self=False
        )
        tops = tops.where(tops.isfinite(), 0)
        return tops + summed((values - tops[owners]).exp()).log()
    for _ in range(2):  # the second takes out the first mean's error
        values = values - (summed(values) / counts).detach()[owners]
    divisors = counts - case.options["correction"]
    is_defined = (divisors > 0) & (counts > 0)
    results = summed(values**2) / divisors.where(is_defined, 1)
    if case.kind.function == "std":
        results = results.where(results != 0, 1).sqrt().where(results != 0, 0)
    return results.where(is_defined, math.nan)


def _logsumexp(case, counts):
    if any(math.isnan(value) for value, _ in counts):
        return [math.nan]
    if math.isinf(top := max([value for value, _ in counts], default=-math.inf)):
        return [top]
    rest = math.log(math.fsum(times * math.exp(value - top) for value, times in counts))
    true = Fraction(top) + Fraction(rest)
    # The last part is for a rounding to float64 on the way to a narrower result.
    slack = Fraction(1e-13 if case.kind.dtypes[0] in WIDE else 2**-20) + oracle.ulp(true, torch.float64) / 2
    return [true - slack, true + slack]


def _spread(case, counts):
    if not counts or not all(math.isfinite(value) for value, _ in counts):
        return [math.nan]
    count = sum(times for _, times in counts)
    mean = sum(Fraction(value) * times for value, times in counts) / count
    total = sum((Fraction(value) - mean) ** 2 * times for value, times in counts)
    if (divisor := count - Fraction(case.options["correction"])) <= 0:
        return [math.inf if total else math.nan]
    true = total / divisor
    if case.kind.function == "std":
        true = Fraction(math.isqrt(int(true * 2**2400)), 2**1200)
    error = Fraction(count + 2, 2**52) if case.kind.dtypes[0] in WIDE else Fraction(1, 2**30)
    return [true * (1 - error), true * (1 + error)]
