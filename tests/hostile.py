"""Float64 lists whose correctly rounded sums are easy to get wrong."""

import math
import random
from fractions import Fraction

import torch

from tests.oracle import numbers, random_bits, ulp

TINY = 2.0**-1074


def near_ties(result):
    """Ties of both parities and signs, and the smallest step to either side, all over the range."""
    rng = random.Random(0)
    info = torch.finfo(result)
    lowest, highest = round(math.log2(info.smallest_normal)), math.frexp(info.max)[1] - 1
    starts = [
        info.max,
        info.smallest_normal,
        info.smallest_normal * (1 - info.eps),
        info.smallest_normal * info.eps,
        0.0,
    ]
    for exponent in [*range(-14, 15, 3), *rng.sample(range(lowest, highest), 25)]:
        starts += [math.ldexp(1 + steps * info.eps, exponent) for steps in (0, 1, 1 / info.eps - 1)]
    for start in starts:
        half = float(ulp(Fraction(start), result) / 2)
        for nudge in (0.0, TINY, -TINY, half * 2.0 ** -rng.randint(1, 70)):
            sign = rng.choice([1, -1])
            yield [sign * start, sign * half, nudge]


def carry_chains():
    """A borrow and a carry that run from the lowest limb to each other one."""
    for exponent in range(-1060, 1023, 29):
        ones = [math.ldexp(2**53 - 1, low) for low in range(-1074, exponent - 52, 53)]
        yield [2.0**exponent, -TINY]
        yield [-(2.0**exponent), TINY, 2.0**exponent]
        yield [*ones, TINY]


def cancelling(dtype, count=300):
    """Values from the whole range that cancel, but for a few."""
    for survivors in (0, 1, 2, 5, count):
        values = numbers(random_bits(count, dtype))
        mixed = values + [-value for value in values[survivors:]]
        random.Random(survivors).shuffle(mixed)
        yield mixed


def as_rows(cases):
    cases = list(cases)
    length = max(map(len, cases))
    return torch.tensor([case + [0.0] * (length - len(case)) for case in cases], dtype=torch.float64)
