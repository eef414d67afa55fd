"""`mean`."""

import enum
import math
from fractions import Fraction

import pytest
import torch

from cute_vsum import mean
from tests.oracle import FLOATS, PRECISIONS, assert_is, bits, numbers, random_bits, rounded, true_sum, ulp


@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_divides_before_it_rounds(device, precision):
    assert_is(mean(torch.ones(100_000, dtype=torch.float16, device=device), precision=precision), 1.0)


def test_the_divisor_is_what_counts(device):
    x = torch.tensor([[1, 2, math.nan, 9], [4, 8, 6, math.inf]], device=device)
    where = torch.tensor([True, True, True, False], device=device)
    weights = torch.tensor([3, 1, 4, 5], device=device)
    assert mean(x, dim=1, where=where, ignore_nan=True).tolist() == [1.5, 6]
    assert mean(x, dim=1, where=where, ignore_nan=True, weights=weights).tolist() == [1.25, 5.5]
    assert mean(x[:, :2], weights=weights[:2]).item() == 25 / 8  # broadcast weights count each time


@pytest.mark.parametrize("precision", ["high", "exact"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_output_with_nothing_gets_empty_and_no_gradient(device, precision, create_graph):
    x = torch.tensor([[1.0, 3], [5, 7]], device=device, requires_grad=True)
    weights = torch.tensor([[1.0, 1], [2, -2]], device=device, requires_grad=True)
    for options in ({"where": torch.tensor([[True], [False]], device=device)}, {"weights": weights}):
        assert_is(mean(x, dim=1, precision=precision, **options), [2, math.nan])
        result = mean(x, dim=1, precision=precision, empty=-1, **options)
        assert_is(result, [2, -1.0])
        gradients = torch.autograd.grad(
            result.sum(), [x, weights], create_graph=create_graph, allow_unused=True
        )
        assert gradients[0].tolist() == [[0.5, 0.5], [0, 0]]
        assert "where" in options or gradients[1].tolist() == [[-0.5, 0.5], [0, 0]]
    assert_is(mean(x[:, :0], dim=1, precision=precision, empty=0), [0.0, 0.0])
    assert_is(mean(x[:0], precision=precision), math.nan)


def test_integers_give_the_default_float_type_and_do_not_wrap(device):
    assert_is(mean(torch.tensor([True, False, False, False], device=device)), 0.25)
    result = mean(torch.full((5,), 2**62, device=device))
    assert (result.dtype, result.item()) == (torch.float32, 2**62)


def test_complex(device):
    assert mean(torch.tensor([1 + 2j, 3 + 5j], device=device).conj()).item() == 2 - 3.5j


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_an_exact_mean_is_within_an_ulp_with_the_same_bits_anywhere(device, dtype):
    rows = random_bits(40 * 1001, dtype).view(40, -1)
    rows[0] = torch.finfo(dtype).max
    results = mean(rows.to(device), dim=1, precision="exact")
    for row, result in zip(rows, numbers(results), strict=True):
        expected = true_sum(numbers(row)) / len(row)
        assert abs(Fraction(result) - expected) < ulp(expected, dtype)
    shuffled = rows[:, torch.randperm(1001)].t().contiguous()
    assert bits(results) == bits(mean(shuffled.to(device), dim=0, precision="exact"))
    assert bits(results) == bits(mean(shuffled, dim=0, precision="exact"))


def test_an_exact_divisor(device):
    x, weights = torch.tensor([[1, 1, 1, 1], [2.0**100, 3, -(2.0**100), 4]], device=device)
    x[1] = 2
    assert_is(mean(x, weights=weights, precision="exact"), rounded(Fraction(10, 7), torch.float32))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bool])
def test_bytes_with_ignore_nan(device, dtype):
    x = (torch.arange(4096, device=device) % 4 == 0).to(dtype)
    assert mean(x, ignore_nan=True).item() == 0.25


def test_an_option_may_be_a_subclass_of_str(device):
    precision = enum.StrEnum("Precision", ["exact"]).exact
    weights = torch.ones(2, device=device, requires_grad=True)
    mean(torch.tensor([1.0, 5.0], device=device), weights=weights, precision=precision).backward()
    assert weights.grad.tolist() == [-1, 1]
