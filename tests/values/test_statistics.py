"""`var`, `std` and `logsumexp`."""

import math
import random
import statistics
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch

from cute_vsum import Groups, logsumexp, std, var
from cute_vsum.cpu import functions
from cute_vsum.ir import LOGSUMEXP, VARIANCE
from cute_vsum.ops import slabs
from tests import oracle

INF, NAN = math.inf, math.nan
PEERS = {var: torch.var, std: torch.std, logsumexp: torch.logsumexp}
each_statistic = pytest.mark.parametrize("function", PEERS)
assert_close = partial(torch.testing.assert_close, equal_nan=True)


def every_way(function, x, **options):
    """Return the results for one vector of terms, from each kind of kernel."""
    many = x[:, None].expand(-1, 12).contiguous()
    index, ends = x.new_zeros(len(x), dtype=torch.int64), torch.tensor([0, len(x)], device=x.device)
    results = [function(x, **options), function(many, dim=0, **options)]
    results += [function(many.T.contiguous(), dim=1, **options)]
    for by in (Groups.from_index(index, 1), Groups.from_offsets(ends)):
        results += [function(x, by=by, **options), function(many, by=by, **options)]
    return torch.cat([result.flatten() for result in results]).cpu()


def exact_variance(x):
    values, counts = x.double().unique(return_counts=True)
    pairs = [(Fraction(value), count) for value, count in zip(values.tolist(), counts.tolist(), strict=True)]
    mean = sum(value * count for value, count in pairs) / len(x)
    return float(sum((value - mean) ** 2 * count for value, count in pairs) / (len(x) - 1))


def true_logsumexp(values):
    top = max(values)
    return top + math.log(math.fsum(math.exp(value - top) for value in values))


@pytest.mark.parametrize("count", [3, 300, 300_000])
def test_a_large_mean_costs_no_accuracy(device, count):
    cycle, spike = 1e7 + torch.arange(count) % 3, torch.full((count,), 0.1)
    spike[0] = 12345.678
    last_bit = torch.full((count,), 3e18)
    last_bit[-1] = last_bit[0].nextafter(torch.tensor(INF))
    for x in (cycle, spike, last_bit, (200 + torch.randn(count)).bfloat16(), 2**30 + torch.arange(count) % 7):
        expected = exact_variance(x)
        for function, wanted in ((var, expected), (std, math.sqrt(expected))):
            found = every_way(function, x.to(device), dtype=torch.float32).double()
            assert_close(found, torch.full_like(found, wanted), rtol=2**-23, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_constant_has_no_variance(device, dtype):
    for value in (0.1, -0.0, 1e7 + 1, torch.finfo(dtype).max, -torch.finfo(dtype).tiny / 8):
        found = every_way(var, torch.full((70_001,), value, dtype=dtype, device=device))
        oracle.assert_is(found, [0.0] * len(found))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("function", [var, std])
def test_the_conventions_are_torchs(device, function):
    for values in ([], [3], [3, 3], [1, 3], [1, 2, 6], [1, INF], [INF, 1], [NAN, 1], [1e200, -1e200, 1]):
        x = torch.tensor(values, dtype=torch.float64)
        for correction in (0, 1, 2, 2.5, 9):
            found = every_way(function, x.to(device), correction=correction)
            assert_close(found, PEERS[function](x, correction=correction).expand_as(found))
    assert std(torch.tensor([3e38, -3e38], device=device), correction=0).item() == pytest.approx(3e38)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_logsumexp_at_the_edges(device, dtype):
    most = torch.finfo(dtype).max
    for values, expected in (
        ([800, 800], 800 + math.log(2)),
        ([-800, -INF, -800], -800 + math.log(2)),
        ([-INF] * 300, -INF),
        ([], -INF),
        ([1, INF, -INF, INF] * 99, INF),
        ([INF, NAN], NAN),
        ([NAN, -INF], NAN),
        ([-most] * 2, -most),
        ([-most, most, most], most),
        ([0.1], 0.1),
    ):
        found = every_way(logsumexp, torch.tensor(values, dtype=dtype, device=device))
        assert_close(found, torch.full_like(found, expected), rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [5, 1000, 300_000])
def test_the_error_of_logsumexp_does_not_grow_with_its_terms(device, dtype, count):
    for x in (torch.linspace(-1, 0, count), torch.linspace(-500, 0, count), 4 * torch.randn(count)):
        x = (x - x.logsumexp(0)).to(dtype)
        found = every_way(logsumexp, x.to(device), dtype=torch.float64)
        slack = 2**-20 if dtype is torch.float32 else 1e-13
        assert_close(found, torch.full_like(found, true_logsumexp(x.tolist())), rtol=0, atol=slack)


@pytest.mark.parametrize("seed", range(20))
def test_a_thread_may_add_any_batches_and_merge_in_any_order(seed):
    """The CPU path itself adds one term at a time."""
    rng = random.Random(seed)
    centre, spread = rng.choice([0, 1e4, -3e6]), rng.choice([1, 30])
    for summary in (VARIANCE.summary, LOGSUMEXP.summary):
        threads, values = [(np.zeros(1),) * summary.words] * 5, []
        with np.errstate(all="ignore"):
            for _ in range(60):
                flags = [rng.random() < 0.6 for _ in range(rng.choice([1, 3, 16]))]
                batch = np.float32([rng.gauss(centre, spread) * flag for flag in flags])
                values += batch[flags].tolist()
                terms, own = (
                    list(zip(batch[:, None], np.array(flags)[:, None], strict=True)),
                    rng.randrange(4),
                )
                threads[own] = summary.add(functions, threads[own], terms, "float32")
            while len(threads) > 1:
                rng.shuffle(threads)
                threads.append(summary.merge(functions, threads.pop(), threads.pop(), "float32"))
            found = summary.result(functions, threads[0], [1.0])[0].item()
        if summary.is_about_mean:
            assert found == pytest.approx(statistics.variance(values), rel=1e-13)
        else:
            assert found == pytest.approx(true_logsumexp(values), abs=2**-20, rel=0)


@each_statistic
def test_masks_and_groups_leave_out_any_value(device, function):
    x = torch.tensor([NAN, 1e7, 5, 1e7 + 2, INF, 7, 1e7 + 1], device=device, requires_grad=True)
    by = Groups.from_index(torch.tensor([-1, 0, 2, 0, 0, 2, 0], device=device), 3)
    found = function(x, by=by, where=x != INF)
    wide = x.detach().double().requires_grad_()
    expected = torch.stack([PEERS[function](wide[rows], 0) for rows in ([1, 3, 6], [2, 5])])
    assert_close(found[::2], expected.float(), rtol=2**-23, atol=0)
    oracle.assert_is(found[1].detach(), -INF if function is logsumexp else NAN)
    (gradient,), (wanted,) = (
        torch.autograd.grad(found, x, torch.ones_like(found)),
        torch.autograd.grad(expected.sum(), wide),
    )
    assert_close(gradient, wanted.float(), rtol=1e-6, atol=0)


def test_gradients_where_there_is_no_slope(device):
    x = torch.tensor([[2.0, 2], [-INF, -INF]], device=device, requires_grad=True)
    for result in (std(x[0]), var(x[0, :1]), std(x[0, :1]), logsumexp(x[1])):
        assert not torch.autograd.grad(result, x)[0].any()
    assert torch.autograd.functional.jvp(std, x[0, :1], x[0, :1])[1].item() == 0


@each_statistic
def test_derivatives(device, function, monkeypatch):
    x = torch.randn(6, 4, dtype=torch.float64, device=device, requires_grad=True)
    mask = torch.arange(24, device=device).view(6, 4) % 7 != 0
    by = Groups.from_index(torch.tensor([1, 0, 1, -1, 0, 1], device=device), 2)
    for options in ({}, {"dim": 1, "where": mask, "keepdim": True}, {"by": by}):
        call = partial(function, **options)
        assert torch.autograd.gradcheck(
            call, x, check_forward_ad=True, check_batched_grad=True, fast_mode=True
        )
        assert torch.autograd.gradgradcheck(call, x, check_fwd_over_rev=True, fast_mode=True)
    whole = torch.autograd.grad(function(x, by=by).sum(), x)
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 5)
    assert_close(torch.autograd.grad(function(x, by=by).sum(), x), whole, rtol=0, atol=0)


@each_statistic
def test_under_vmap_and_the_compiler(device, function):
    x, call = torch.randn(3, 50, device=device, requires_grad=True), partial(function, dim=-1)
    expected = call(x)
    (gradient,) = torch.autograd.grad(expected.sum(), x)
    assert torch.equal(torch.vmap(call)(x), expected)
    assert_close(torch.vmap(torch.func.grad(call))(x), gradient)
    torch.compiler.reset()
    found = torch.compile(lambda x: function(x, dim=-1), fullgraph=True, backend="aot_eager", dynamic=True)(x)
    assert torch.equal(found, expected)
    assert torch.equal(torch.autograd.grad(found.sum(), x)[0], gradient)


@each_statistic
@pytest.mark.parametrize("length", [7, 128, 4099, 40_000])
def test_rows_are_batch_invariant(device, function, length):
    x = torch.randn(37, length, device=device).bfloat16()
    call = partial(function, dim=1, dtype=torch.float64)
    whole = call(x)
    assert all(torch.equal(call(x[row : row + 1]), whole[row : row + 1]) for row in (0, 5, 36))
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert torch.equal(call(shifted), whole)


@each_statistic
def test_types_out_and_the_negative_bit(device, function):
    x = torch.tensor([1.0, 2, 6], device=device)
    expected = PEERS[function](x, 0)
    for given in (x.to(torch.uint8), x.long(), x.to(torch.float8_e4m3fn), torch.complex(x, -x).conj().imag):
        assert_close(function(given), expected)
    out = x.new_empty((), dtype=torch.float16)
    assert function(x, out, precision="fast") is out
    assert_close(out, expected.half())


@each_statistic
def test_refusals(function):
    x = torch.ones(3)
    with pytest.raises(ValueError, match="cannot be exact; use precision='high'"):
        function(x, precision="exact")
    with pytest.raises(TypeError, match="real types only"):
        function(x.cfloat())
    with pytest.raises(TypeError, match="choose a float dtype"):
        function(x.int(), dtype=torch.int64)
    with pytest.raises(TypeError, match="correction must be a real number"):
        var(x, correction=None)
