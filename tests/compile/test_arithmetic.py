"""The kernels' own exact accumulators and rounding, compiled for the host and run as one thread."""

import math
from fractions import Fraction
from functools import cache, partial

import pytest
import torch

from cute_vsum.ir.epilogues import MEAN, ROUND
from cute_vsum.ir.problem import lower
from cute_vsum.ir.reduction import describe
from cute_vsum.plan import grids
from cute_vsum.plan.accumulators import BINS, LIMBS, choose_accumulator
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.runtime.torch_types import NAMES
from tests import hostile
from tests.oracle import FLOAT8S, FLOATS, assert_is, assert_sum, numbers, random_bits, true_sum, ulp


@cache
def compiled(spec):
    from tests.compile.host_thread import compile_thread

    return compile_thread(spec)


@pytest.fixture(params=[False, True], ids=["with float64", "in integers"])
def one_thread(request):
    return partial(run_thread, request.param)


def run_thread(slow_float64, values, result, transform=None, epilogue=ROUND):
    problem = lower(describe(transform=transform, epilogue=epilogue), [NAMES[values.dtype]], NAMES[result])
    accumulator, items = choose_accumulator(problem, "exact", 2**40, slow_float64), 16 // values.itemsize
    spec = KernelSpec("sum", 80, problem, accumulator, items=items, max_threads=1)
    vectors = grids.ceil_div(len(values), items)
    padded = torch.zeros(vectors * items, dtype=values.dtype)
    padded[: len(values)] = values
    cells, out = torch.empty(spec.cell_rows, dtype=torch.int64), torch.empty((), dtype=result)
    compiled(spec)(padded.data_ptr(), vectors, len(values), cells.data_ptr(), out.data_ptr())
    return out


@pytest.mark.parametrize("result", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_ties_and_carries(one_thread, dtype, result):
    rows = hostile.as_rows([*hostile.near_ties(result), *hostile.carry_chains()]).to(dtype)
    for row in rows[rows.isfinite().all(1)]:
        assert_sum(one_thread(row, result), numbers(row), "exact")


@pytest.mark.parametrize("dtype", FLOATS + FLOAT8S, ids=str)
def test_cancellation_and_special_values(one_thread, dtype):
    for values in hostile.cancelling(dtype):
        assert_sum(
            one_thread(torch.tensor(values, dtype=torch.float64).to(dtype), torch.float64), values, "exact"
        )
    for special in (math.nan, math.inf, -math.inf):
        values = torch.tensor([1, special, -2]).to(dtype)
        total = math.fsum(numbers(values))  # float8_e4m3fn has no infinities
        assert_is(one_thread(values, torch.float64), math.nan if math.isnan(total) else total)


@pytest.mark.parametrize(
    ("dtype", "transform"),
    [(torch.float32, "abs"), (torch.int32, "square"), (torch.int64, "abs")]
    + [(dtype, "square") for dtype in FLOATS[1:] + FLOAT8S],
    ids=str,
)
def test_transforms(one_thread, dtype, transform):
    values = random_bits(500, dtype)
    assert_sum(one_thread(values, torch.float64, transform), numbers(values), "exact", transform)


@pytest.mark.parametrize(("dtype", "accumulator"), [(torch.float32, BINS), (torch.float64, LIMBS)], ids=str)
def test_the_longest_run_of_the_largest_mantissa(one_thread, dtype, accumulator):
    """At every exponent near one and at the ends of the range, closed by a value that shows any lost bit."""
    info, count = torch.finfo(dtype), accumulator.additions
    largest = [math.ldexp(2 - info.eps, exponent) for exponent in range(-32, 33)]
    for value in (*largest, info.max / count, info.max, info.smallest_normal * (1 - info.eps)):
        for sign in (1, -1):
            values = torch.full((count,), sign * value, dtype=dtype)
            assert_sum(one_thread(values, torch.float64), numbers(values), "exact")
            values[-1] *= 2.0**-15
            assert_sum(one_thread(values, torch.float64), numbers(values), "exact")


def test_a_float64_mean_is_within_an_ulp_even_where_its_total_overflows(one_thread):
    large = torch.rand(7, dtype=torch.float64) * torch.finfo(torch.float64).max
    for values in (large, *(random_bits(count, torch.float64) for count in range(1, 200))):
        mean = true_sum(numbers(values)) / len(values)
        result = one_thread(values, torch.float64, epilogue=MEAN)
        assert abs(Fraction(result.item()) - mean) < ulp(mean, torch.float64)
