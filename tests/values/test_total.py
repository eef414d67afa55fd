"""float32 totals, under every precision and strategy."""

import math
from fractions import Fraction

import pytest
import torch

from cute_vsum import reduce
from cute_vsum.leaderboard import custom_kernel
from tests.oracle import PRECISIONS, STRATEGIES, assert_is, assert_sum, fenced, small_integers

LONG = 2**20 + 3


@pytest.fixture(params=[(p, s) for p in PRECISIONS for s in STRATEGIES], ids="-".join)
def options(request):
    return dict(zip(("precision", "strategy"), request.param, strict=True))


@pytest.fixture
def total(device, options):
    def call(values, offset=0):
        out = torch.full((1,), math.nan, device=device)
        x = fenced(torch.as_tensor(values, dtype=torch.float32).to(device), offset)
        assert reduce(x, out, **options) is out
        return out[0]

    return call


def test_every_element_counts_once_at_any_length_and_alignment(total):
    for length in (1, 2, 3, 31, 32, 33, 63, 1023, 1024, 1025, 2048, 4103, 8191, 8193, 70001):
        for offset in (0, 1, 2, 3, 5, 31):
            values = small_integers(length)
            assert total(values, offset).item() == sum(values.tolist()), (length, offset)


def test_error_is_within_the_bound(total, options):
    values = torch.randn(100_003) * 3 + 1
    assert_sum(total(values), values.tolist(), options["precision"])


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
@pytest.mark.parametrize(("precision", "bits"), [("fast", 24), ("high", 53)])
def test_the_bound_holds_where_every_addition_loses_the_most(device, strategy, precision, bits):
    """Beside a 1, each subtotal of so many terms is lost whole. That counts the additions in its way."""
    length = 2**26 + 3 if device.type == "cuda" else LONG
    for log_terms in range(0, length.bit_length(), 2):
        term = 2.0 ** -(bits + log_terms) * (1 - 2**-10)
        for place in (0, -1):
            x = torch.full((length,), term, device=device)
            x[place] = 1
            total = reduce(x, dtype=torch.float64, precision=precision, strategy=strategy).item()
            expected = 1 + Fraction(term) * (length - 1)
            assert abs(Fraction(total) - expected) <= (128 + length / 2**14) * 2.0**-bits * expected


@pytest.mark.parametrize("values", [[], torch.empty(4, 0), [-0.0] * 5, [-0.0] * 70001, [1.0, -1.0]])
def test_zero_is_positive(total, values):
    assert_is(total(values), 0.0)


def test_special_values(total):
    for special, answer in (
        ([1, math.nan], math.nan),
        ([math.inf, -math.inf], math.nan),
        ([math.inf, 1], math.inf),
        ([1, -math.inf], -math.inf),
    ):
        assert_is(total(special), answer)
        for place in (0, LONG // 2, LONG - 2):
            values = torch.ones(LONG)
            values[place : place + 2] = torch.tensor(special)
            assert_is(total(values), answer)


def test_subnormals_are_not_flushed(total):
    assert_is(total([1e-40]), 1e-40)
    assert_is(total(torch.full((100_000,), 2.0**-149)), 100_000 * 2.0**-149)


@pytest.mark.parametrize("precision", ["high", "exact"])
def test_no_drift_and_no_loss_to_cancellation(device, precision):
    assert reduce(torch.full((2_000_000,), 0.1, device=device), precision=precision).item() == 200_000.0
    x = torch.zeros(10**7)
    x[[5, 1_234_567, 7_000_001, 10**7 - 1]] = torch.tensor([2.0**24, 1, 1, -(2.0**24)])
    assert reduce(x.to(device), precision=precision).item() == 2


def test_out_may_be_a_view(device):
    cells = torch.full((3, 3), 9.0, device=device)
    reduce(torch.tensor([1.0, 2.0], device=device), cells[1, 2])
    assert cells.tolist() == [[9, 9, 9], [9, 9, 3], [9, 9, 9]]


def test_out_may_lie_between_the_elements(device):
    x = torch.arange(6.0, device=device)
    reduce(x[::2], x[1])
    assert x.tolist() == [0, 6, 2, 3, 4, 5]


def test_without_out_the_result_is_new_and_0d(device):
    x = torch.ones(3, device=device)
    first, second = reduce(x), reduce(x + 1)
    assert (first.shape, first.device, first.item(), second.item()) == ((), x.device, 3, 6)


@pytest.mark.parametrize("length", [1023, 1024, 1025, 2048, 4096])
def test_leaderboard_entry(device, length):
    x, out = torch.randn(length, device=device) * 7 - 60, torch.empty(1, device=device)
    result = custom_kernel((x, out))
    assert result.shape == ()
    assert result.data_ptr() == out.data_ptr()
    assert_sum(result, x.tolist())
