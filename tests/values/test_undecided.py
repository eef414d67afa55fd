"""Exact outputs that bounds cannot decide, among ordinary ones, in every way that a sum is dealt out."""

import math

import pytest
import torch

from cute_vsum import mean, norm, reduce, reduce_all
from cute_vsum.device import workspace
from tests.oracle import assert_is, small_integers

# Outputs and their lengths. Between them they take one launch and two, in threads, blocks and splits.
SHAPES = [(5000, 3), (100_001, 4), (300, 99), (37, 3000), (3, 70_000), (1, 70_001), (4100, 4096), (5, 2**22)]


def hard_terms(dtype):
    """Yield three terms and their correctly rounded sum."""
    info = torch.finfo(dtype)
    half, tiny, huge = info.eps / 2, info.smallest_normal * info.eps, 2.0**100
    yield [1, half, 0], 1
    yield [1 + info.eps, half, 0], 1 + 2 * info.eps
    yield [huge, huge * half, tiny], huge * (1 + info.eps)
    yield [-huge * (1 + info.eps), -huge * half, tiny], -huge * (1 + info.eps)
    yield [huge, tiny, -huge], tiny
    yield [info.max, info.max, -info.max], info.max
    yield [math.inf, 1, -math.inf], math.nan
    yield [huge, -math.inf, tiny], -math.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(("outputs", "length"), SHAPES)
def test_one_hard_output_among_easy_ones(device, dtype, dim, outputs, length):
    if device.type == "cpu" and outputs * length > 2**20:
        outputs, length = min(outputs, 5), min(length, 2**18)
    easy = torch.zeros(outputs, length, dtype=dtype, device=device)
    places = [0, length // 2, length - 1]
    easy[:, places] = small_integers(outputs, 3).to(easy)
    easy_totals = easy[:, places].double().sum(1).to(dtype)
    x = easy if dim == 1 else easy.t().contiguous().t()
    for turn, (terms, total) in enumerate(hard_terms(dtype)):
        row = (outputs - 1, 0, outputs // 3)[turn % 3]
        before, expected = x[row, places], easy_totals.clone()
        x[row, places], expected[row] = x.new_tensor(terms).roll(turn), total
        result = reduce(x if dim == 1 else x.t(), dim=dim, precision="exact")
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        x[row, places] = before
    assert not any(buffer.any() for buffer in workspace.buffers())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(("outputs", "length"), SHAPES[:6])
def test_every_output_is_hard(device, dim, outputs, length):
    """Large pairs cancel, and leave each output its own number."""
    large = torch.randn(outputs, (length - 1) // 2) * 2.0 ** torch.randint(40, 120, (outputs, 1))
    own = torch.arange(outputs).float()
    rows = torch.cat([large, own[:, None], torch.zeros(outputs, 1 - length % 2), -large], 1).to(device)
    x = rows if dim == 1 else rows.t().contiguous()
    twos = x.new_full((), 2)
    assert torch.equal(reduce(x, dim=dim, precision="exact").cpu(), own)
    assert torch.equal(reduce(x, dim=dim, precision="exact", weights=twos).cpu(), 2 * own)
    assert torch.equal(mean(x, dim=dim, precision="exact").cpu(), (own.double() / length).float())


@pytest.mark.parametrize("length", [3, 70_001, 2**23 + 9])
def test_a_tiny_term_decides_a_huge_total(device, length):
    x = torch.zeros(length, device=device)
    x[0], x[-1] = 2.0**120, 2.0**96
    for tiny, total in ((0, 2.0**120), (2.0**-149, 2.0**120 + 2.0**97), (-(2.0**-149), 2.0**120)):
        x[length // 2] = tiny
        assert_is(reduce(x, precision="exact"), total)


def test_long_totals_and_lists_that_are_hard(device):
    """Where float64 is slow these go by bounds, and the default too is exact."""
    x = torch.ones(2**22 + 1000, device=device)
    x[[0, 5000, -900, -1]] = x.new_tensor([2.0**100, 2.0**50, -(2.0**50), -(2.0**100)])
    easy, count = torch.ones(70_001, device=device), len(x) - 4
    for _ in range(2):
        assert reduce(x, precision="exact") == count
        assert mean(x, where=x != 0, precision="exact") == torch.tensor(count / len(x))
        assert reduce(x, weights=x.new_full(x.shape, 2), precision="exact") == 2 * count
        assert reduce_all([easy, *x.chunk(7)], precision="exact") == count + len(easy)
        assert reduce_all([easy, x, easy[:0]], each=True, precision="exact").tolist() == [len(easy), count, 0]
        assert norm([x[1:2] * 2.0**70, torch.zeros_like(x)], precision="exact") == 2.0**70
    assert not any(buffer.any() for buffer in workspace.buffers())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("function", [reduce, mean, norm])
def test_an_output_has_the_same_bits_beside_a_hard_one(device, dim, function):
    for length in (8, 300, 70_000):
        rows = torch.randn(40, length, device=device)
        hard = rows.clone()
        hard[7, :4] = rows.new_tensor([2.0**100, 2.0**50, -(2.0**50), -(2.0**100)])
        alone, beside = (function(x if dim else x.t().contiguous(), dim=dim) for x in (rows, hard))
        assert (alone != beside).nonzero().flatten().tolist() == [7]


def test_the_range_is_that_of_float64(device):
    for dim in (None, 1):
        x = torch.tensor([[3e38, 3e38, -3e38]], device=device).expand(2 if dim else 1, 3)
        assert (reduce(x, dim=dim) == 3e38).all()
        for size in (1e-30, 1e30, 2.0**-149):
            assert (norm(torch.full_like(x[:, :1], size), dim=dim) == size).all()
            assert (mean(torch.full_like(x, size), dim=dim, weights=torch.full_like(x, size)) == size).all()


def test_a_subnormal_term_is_rounded_before_it_is_added(device):
    """An exponential ends in a product, which an assembler would like to fuse with the addition."""
    torch.manual_seed(0)
    nothing = torch.full((2**22,), -math.inf, device=device)
    for _ in range(12):
        x = torch.where(torch.rand(4067) < 0.5, -103.28, -math.inf).to(device)
        x[-1] = torch.empty(()).uniform_(-88, -87.4)
        terms = reduce(x[:, None], dim=1, transform=torch.exp)
        found = reduce_all([x, nothing], transform=torch.exp, precision="exact")
        assert found.item() == math.fsum(terms.tolist())


def test_a_decided_mean_with_an_undecided_divisor(device):
    x = torch.zeros(2, 3, device=device, requires_grad=True)
    weights = torch.tensor([2.0**60, 300, -(2.0**60)], device=device)
    mean(x, dim=1, weights=weights, precision="exact").sum().backward()
    assert x.grad[:, 1].tolist() == [1, 1]
