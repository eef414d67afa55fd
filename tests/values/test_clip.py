"""clip_grad_norm_ in one process. tests/sharded has it over several."""

import inspect
import math

import pytest
import torch

from cute_vsum import clip_grad_norm_, norm
from tests.oracle import FLOATS, assert_is
from tests.sharded.clipping import expected_norm, parameters_with


def test_has_the_arguments_of_torchs():
    ours, theirs = (
        [(name, given.default) for name, given in inspect.signature(function).parameters.items()]
        for function in (clip_grad_norm_, torch.nn.utils.clip_grad_norm_)
    )
    assert ours == [*theirs, ("precision", "high"), ("group", None)]


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("order", [1, 2.0, "inf"])
def test_mixed_types_and_layouts(device, order, foreach):
    wholes = [torch.randn(5, 7).to(dtype) for dtype in FLOATS[1:] * 2] + [
        torch.randn(7, 5).t(),
        torch.empty(0),
    ]
    expected = expected_norm(wholes[:-1], float(order)).item()
    for _ in range(3):  # cold and warm
        gradients = [whole.to(device, copy=True) for whole in wholes]
        parameters = [torch.ones(2, requires_grad=True), *parameters_with(gradients)]
        total = clip_grad_norm_(iter(parameters), 1.5, order, foreach=foreach)
        assert (total.shape, total.dtype, total.device.type) == ((), torch.float32, device.type)
        assert_is(total, expected)
        assert parameters[0].grad is None
        for gradient, whole in zip(gradients, wholes, strict=True):
            scaled, info = whole.double() * 1.5 / (expected + 1e-6), torch.finfo(whole.dtype)
            torch.testing.assert_close(
                gradient.cpu().double(), scaled, rtol=2 * info.eps, atol=info.tiny * info.eps
            )


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_agrees_with_torch(device, dtype, order):
    gradient = torch.randn(100, dtype=dtype, device=device)
    (ours,), (theirs,) = parameters_with([gradient.clone()]), parameters_with([gradient])
    torch.testing.assert_close(
        clip_grad_norm_(ours, 1, order), torch.nn.utils.clip_grad_norm_(theirs, 1, order)
    )
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=4 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("precision", ["high", "exact"])
def test_a_long_list(device, order, precision):
    wholes = [
        torch.randn(index % 9).to(torch.bfloat16 if index % 5 else torch.float32) for index in range(150)
    ]
    expected = expected_norm(wholes, order).item()
    for _ in range(3):
        gradients = [whole.to(device, copy=True) for whole in wholes]
        assert_is(
            clip_grad_norm_(parameters_with(gradients), expected / 4, order, precision=precision), expected
        )
        quarters = torch.cat(wholes) / 4
        torch.testing.assert_close(torch.cat(gradients).cpu(), quarters, rtol=2**-22, atol=0)


@pytest.mark.parametrize("order", [1, 2])
def test_the_norm_has_the_bits_that_norm_gives(device, order):
    for _ in range(30):
        sizes = torch.randint(1, 300, (70,)).tolist()
        gradients = [torch.randn(size, dtype=torch.float64, device=device) for size in sizes]
        expected = norm(gradients, ord=order).item()
        assert_is(clip_grad_norm_(parameters_with(gradients), 1, order), expected)


def test_small_gradients_keep_their_bits(device):
    gradient = torch.randn(100, device=device)
    for limit in (100, math.inf):
        (parameter,) = parameters_with([gradient.clone()])
        clip_grad_norm_(parameter, limit)
        assert torch.equal(parameter.grad, gradient)


def test_a_norm_past_its_type_still_scales(device):
    (parameter,) = parameters_with([torch.full((4,), 2.0**15, dtype=torch.float16, device=device)])
    assert clip_grad_norm_(parameter, 2**10, error_if_nonfinite=True).item() == math.inf
    assert parameter.grad.tolist() == [2**9] * 4


@pytest.mark.parametrize("limit", [1, 0.1])
def test_a_factor_below_float16s_range_keeps_its_bits(device, limit):
    (parameter,) = parameters_with([torch.full((10**6,), 3e4, dtype=torch.float16, device=device)])
    clip_grad_norm_(parameter, limit)
    assert parameter.grad.double().norm().item() == pytest.approx(limit, rel=2**-9)


@pytest.mark.parametrize(("order", "expected"), [(1, 34), (2, math.sqrt(202)), (math.inf, 9)])
def test_an_embeddings_repeated_rows_are_added_first(device, order, expected):
    table = torch.nn.Embedding(50, 2, sparse=True, device=device)
    rows, seeds = torch.tensor([7, 3, 7, 7], device=device), torch.tensor([5.0, 4, -1, 5], device=device)
    others = parameters_with(list(torch.ones(2, 4, device=device)))
    for _ in range(3):
        table.zero_grad()
        for other in others:
            other.grad.fill_(1)
        (table(rows) * seeds[:, None]).sum().backward()
        before = table.weight.grad.to_dense()
        assert_is(clip_grad_norm_([others[0], table.weight, others[1]], 1, order), expected)
        assert table.weight.grad.is_sparse
        torch.testing.assert_close(table.weight.grad.to_dense(), before / expected, rtol=2**-20, atol=0)


@pytest.mark.parametrize("order", [2, math.inf])
def test_embeddings_that_share_their_gradients_values_are_scaled_once(device, order):
    tables = [torch.nn.Embedding(9, 2, sparse=True, device=device) for _ in range(2)]
    rows = torch.tensor([1, 2, 2], device=device)
    shift = torch.ones(3, 2, device=device, requires_grad=True)
    (tables[0](rows) + tables[1](rows) + shift).square().sum().backward()
    parameters = [tables[0].weight, tables[1].weight, shift]
    before = [parameter.grad.to_dense().clone() for parameter in parameters]
    total = clip_grad_norm_(parameters, 0.01, order)
    for parameter, whole in zip(parameters, before, strict=True):
        torch.testing.assert_close(parameter.grad.to_dense(), whole * 0.01 / total, rtol=1e-5, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("order", [2, math.inf])
def test_a_nonfinite_norm(device, bad, order):
    parameters = parameters_with([torch.ones(2, device=device), torch.tensor([bad], device=device)])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parameters, 1, order, error_if_nonfinite=True)
    assert parameters[0].grad.tolist() == [1, 1]
    assert clip_grad_norm_(parameters, 1, order).item() == pytest.approx(bad, nan_ok=True)
    assert parameters[0].grad[0].item() == pytest.approx(1 / bad, nan_ok=True)


def test_no_gradients():
    assert_is(clip_grad_norm_([torch.ones(2, requires_grad=True)], 1), 0.0)
    with pytest.warns(UserWarning, match="empty generator"):
        assert_is(clip_grad_norm_(torch.nn.ReLU().parameters(), 1), 0.0)


def test_bad_arguments_change_nothing(device):
    fine, wide = parameters_with([torch.ones(2, device=device), torch.ones(2, device=device).double()])
    (narrow,) = parameters_with([torch.ones(2, device=device).to(torch.float8_e5m2)])
    for error, message, call in (
        (ValueError, "norm_type must be", lambda: clip_grad_norm_([fine], 1, 3)),
        (ValueError, "precision must be", lambda: clip_grad_norm_([fine], 1, precision="best")),
        (ValueError, "exact squares", lambda: clip_grad_norm_([fine, wide], 1, precision="exact")),
        (TypeError, "cannot scale", lambda: clip_grad_norm_([fine, narrow], 1)),
        (TypeError, r"module.parameters\(\)", lambda: clip_grad_norm_([fine, ("name", fine)], 1)),
        (TypeError, "parameters must be an iterable", lambda: clip_grad_norm_(torch.nn.ReLU(), 1)),
        (RuntimeError, "init_process_group", lambda: clip_grad_norm_([fine], 1, group="world")),
    ):
        with pytest.raises(error, match=message):
            call()
    assert fine.grad.tolist() == [1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("order", [2, math.inf])
def test_gradients_on_two_devices(order):
    parameters = parameters_with([torch.tensor([3.0, 4], device="cuda"), torch.tensor([12.0])])
    expected = 13 if order == 2 else 12
    assert clip_grad_norm_(parameters, expected / 2, order).item() == expected
    assert torch.cat([p.grad.cpu() for p in parameters]).tolist() == pytest.approx([1.5, 2, 6], rel=2**-22)


@pytest.mark.gpu
@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_never_waits_for_the_gpu(order):
    table = torch.nn.Embedding(50, 4, sparse=True, device="cuda")
    table(torch.tensor([7, 3, 7], device="cuda")).square().sum().backward()
    dense = parameters_with([torch.ones(9, device="cuda", dtype=dtype) for dtype in FLOATS[1:] * 2])
    clip_grad_norm_([table.weight, *dense], 2, order)
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = [clip_grad_norm_([table.weight, *dense], 1, order) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [total.item() for total in totals] == pytest.approx([2, 1, 1], rel=2**-6)
