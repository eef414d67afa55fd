"""The float32 arithmetic of `ir.enclosures`, run as it is written and held to fractions."""

import math
import random
from fractions import Fraction
from functools import partial, reduce

import pytest
import torch

from cute_vsum.ir import enclosures
from cute_vsum.ir.enclosures import Enclosure
from tests import float32 as m
from tests import hostile
from tests.float32 import Float32
from tests.oracle import rounded

RESULTS = torch.float32, torch.bfloat16, torch.float16


def draw(rng, count, kind):
    """Few bits make ties, and the ends of the range make overflows and subnormals."""
    bits, centre, spread = {
        "usual": (24, 0, 3),
        "ties": (rng.choice([3, 8, 11, 22]), 0, 0),
        "wide": (24, rng.randrange(-100, 100), 40),
        "tiny": (rng.choice([1, 24]), rng.choice([-145, -126, -72, -60, -50]), 4),
        "huge": (rng.choice([1, 24]), rng.choice([42, 63, 127]), 1),
    }[kind]
    exponents = (min(centre + rng.randint(-spread, spread), 127) for _ in range(count))
    mantissas = (
        rng.choice([-1, 1, 1]) * (1 + rng.getrandbits(bits - 1) / 2 ** (bits - 1)) for _ in range(count)
    )
    return [m.multiply(own, 2.0**exponent) for own, exponent in zip(mantissas, exponents, strict=True)]


def summed(rng, products):
    """Return an enclosure of their sum in a random order of additions, and the sum itself."""
    parts = [reduce(partial(enclosures.times, m), others, Enclosure(first)) for first, *others in products]
    while len(parts) > 1:
        parts.append(enclosures.add(m, parts.pop(rng.randrange(len(parts))), parts.pop()))
    zero = Enclosure(*[Float32(0)] * 3)
    return enclosures.add(m, zero, parts[0]), sum(math.prod(map(Fraction, own)) for own in products)


def interval(own):
    value, above, below = map(Fraction, own)
    return value - below, value + above


def is_decided(own, expected):
    """Whatever it decides must be the rounding of the expected number, down to the sign of a zero."""
    decided = []
    for dtype in RESULTS:
        ends = torch.tensor(enclosures.ends(m, own, dtype != torch.float32)).to(dtype).tolist()
        decided.append(str(ends[0]) == str(ends[1]) != "nan")
        assert not decided[-1] or str(ends[0]) == str(rounded(Fraction(expected), dtype)), (own, dtype)
    return all(decided)


def cases(kind, count=150):
    for seed in range(count):
        rng = random.Random(f"{kind} {seed}")
        yield rng, partial(draw, rng, rng.choice([1, 2, 3, 6, 8, 41]), kind)


KINDS = ["usual", "ties", "wide", "tiny", "huge"]
ORDINARY = KINDS[:2]


@pytest.mark.parametrize("factors", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_sums_of_products(kind, factors):
    for rng, values in cases(kind, 60):
        own, total = summed(rng, list(zip(*(values() for _ in range(factors)), strict=True)))
        if all(map(math.isfinite, own)):
            assert interval(own)[0] <= total <= interval(own)[1]
        assert is_decided(own, total) or kind not in ORDINARY
        assert is_decided(enclosures.negated(own), -total) or kind not in ORDINARY


@pytest.mark.parametrize("result", RESULTS, ids=str)
def test_near_ties(result):
    for row in hostile.as_rows(hostile.near_ties(result)).float().tolist():
        if all(map(math.isfinite, row)):
            own, total = summed(random.Random(0), [[Float32(value)] for value in row])
            for enclosure in (own, enclosures.quotient(m, own, Enclosure(*map(Float32, (1, 0, 0))))[0]):
                is_decided(enclosure, total if enclosure is own else float(total))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_means_have_the_bits_of_a_division_in_float64(kind, is_weighted):
    undecided = 0
    for rng, values in cases(kind):
        terms = values()
        weights = (
            draw(rng, len(terms), rng.choice([kind, "ties"])) if is_weighted else [Float32(1)] * len(terms)
        )
        (own, total), (by, divisor) = (
            summed(rng, list(zip(terms, weights, strict=True))),
            summed(rng, list(zip(weights))),
        )
        found, is_empty = enclosures.quotient(m, own, by)
        assert divisor == 0 or not is_empty
        if all(map(math.isfinite, found)):
            assert interval(found)[0] <= total / divisor <= interval(found)[1]
        undecided += not (is_empty or is_decided(found, float(total) / float(divisor) if divisor else 0))
    assert kind not in ORDINARY or undecided <= is_weighted


@pytest.mark.parametrize("count", [2, 3, 6, 41, 47, 4096, 2**16 - 1])
def test_a_mean_that_is_a_tie_is_decided(count):
    for tie in (1 + 2.0**-24, 2 - 3 * 2.0**-24, 1 + 2.0**-8, 1.5 + 2.0**-11):
        product = m.multiply(tie, count)
        rest = Float32(tie * count - float(product))
        total, divisor = Enclosure(product, rest, -rest), Enclosure(*map(Float32, (count, 0, 0)))
        assert is_decided(enclosures.quotient(m, total, divisor)[0], tie)


@pytest.mark.parametrize("kind", KINDS)
def test_roots_have_the_bits_of_one_in_float64(kind):
    for rng, values in cases(kind):
        own, total = summed(rng, [(value, value) for value in values()])
        found = enclosures.root(m, own)
        if all(map(math.isfinite, found)):
            assert max(interval(found)[0], 0) ** 2 <= total <= interval(found)[1] ** 2
        assert is_decided(found, math.sqrt(total)) or kind not in ORDINARY


def test_a_root_that_is_a_tie_is_decided():
    for tie in (257, 387, 511, 2049, 4095):
        assert is_decided(enclosures.root(m, Enclosure(*map(Float32, (tie * tie, 0, 0)))), tie)


def test_zeros_are_decided():
    zero, three = (Enclosure(*map(Float32, (value, 0, 0))) for value in (0, -3))
    assert is_decided(enclosures.root(m, zero), 0)
    assert is_decided(enclosures.quotient(m, zero, three)[0], 0)
    assert enclosures.quotient(m, three, zero)[1]
