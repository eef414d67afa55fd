"""Derivatives, torch.func and torch's modes."""

from functools import partial
from itertools import permutations, product

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from cute_vsum import Groups, mean, norm, reduce, reduce_all
from tests.caches import warm
from tests.oracle import small_integers


def check_derivatives(function, *inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def leaf(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("transform", [None, "abs", "square"])
@pytest.mark.parametrize(
    ("dim", "keepdim"), [(None, False), (None, True), (-1, False), ((0, 2), False), (1, True)]
)
def test_gradcheck(device, transform, dim, keepdim):
    check_derivatives(partial(reduce, dim=dim, keepdim=keepdim, transform=transform), leaf(device, 2, 3, 2))


def test_gradcheck_of_complex_and_exact_sums(device):
    check_derivatives(lambda z: reduce(z.conj(), dim=0), leaf(device, 3, 2, dtype=torch.complex128))
    check_derivatives(partial(reduce, dtype=torch.complex128), leaf(device, 3))
    check_derivatives(partial(reduce, precision="exact"), leaf(device))


@pytest.mark.parametrize("transform", [None, "abs", "square"])
def test_gradcheck_of_reduce_all(device, transform):
    constant = torch.arange(3, device=device)
    check_derivatives(
        lambda a, b: reduce_all([a, constant, b.t(), a], transform=transform),
        leaf(device, 3),
        leaf(device, 2, 2),
    )


@pytest.mark.parametrize(
    "function", [reduce, partial(reduce, transform="square"), mean], ids=["sum", "squares", "mean"]
)
@pytest.mark.parametrize("shape", [(3, 4), (4,), (3, 1), ()], ids=str)
@pytest.mark.parametrize("dim", [None, 1])
def test_gradcheck_with_weights_and_a_mask(device, function, shape, dim):
    where = torch.tensor([True, False, True, True], device=device)
    weights = (leaf(device, *shape).abs() + 1).detach().requires_grad_()
    check_derivatives(lambda x, w: function(x, dim=dim, weights=w, where=where), leaf(device, 3, 4), weights)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradcheck_of_means_and_norms(device, dtype):
    x, where = leaf(device, 3, 2, dtype=dtype), torch.tensor([[True], [False], [True]], device=device)
    for function in (
        partial(mean, dim=0),
        partial(mean, dim=1, where=where, empty=0),
        partial(mean, ignore_nan=True),
        partial(norm, dim=1, keepdim=True),
        lambda x: norm([x, x.real[0]]),
        lambda x: norm([x, x.real[0]], each=True),
        lambda x: norm(x.real, ord=1),
        lambda x: reduce_all([x, x[0]], each=True),
    ):
        check_derivatives(function, x)
    check_derivatives(lambda x, w: mean(x, dim=0, weights=w.exp()), x, leaf(device, 3, 1))


@pytest.mark.parametrize("precision", ["fast", "high", "exact"])
@pytest.mark.parametrize("grouped", [False, True])
def test_the_mean_of_one_value_does_not_depend_on_its_weight(device, precision, grouped):
    seeded = torch.Generator().manual_seed(0)
    x, weights = (torch.rand(2, 100, 1, generator=seeded) / 100 + 1e-3).to(device)
    by = Groups.from_offsets(torch.arange(101, device=device)) if grouped else None

    def means(weights):
        return mean(x, dim=0 if grouped else 1, weights=weights, by=by, precision=precision)

    slack = 2.0**-51 * x / weights  # the derivative is (x - mean) / weight, with a mean in float64
    _, tangent = torch.func.jvp(means, (weights,), (torch.ones_like(weights),))
    (gradient,) = torch.autograd.grad(means(weights.requires_grad_()).sum(), weights)
    assert (tangent.view_as(x).abs() <= slack).all()
    assert (gradient.abs() <= slack).all()


@pytest.mark.parametrize("grouped", [False, True])
class TestTheTangentOfAMeansWeights:
    @pytest.fixture(autouse=True)
    def _setting(self, device, grouped):
        self.tensor = lambda *values: torch.tensor(values, dtype=torch.float64, device=device)
        self.by = Groups.from_offsets(torch.tensor([0, 3], device=device)) if grouped else None

    def tangent(self, x, weights, change, where=None):
        function = partial(mean, x, where=where, by=self.by, empty=0)
        return torch.func.jvp(lambda weights: function(weights=weights).sum(), (weights,), (change,))[1]

    def test_loses_nothing_to_a_common_offset(self):
        x, weights, change = self.tensor(0, 1, 2) + 1e15, self.tensor(1, 1, 1), self.tensor(0.1, 0.2, -0.3)
        orders = torch.func.jvp(lambda x: self.tangent(x, weights, change), (x,), (x,))
        assert [order.item() for order in orders] == pytest.approx([-0.4 / 3] * 2, rel=1e-15, abs=0)

    def test_survives_a_divisors_tangent_that_overflows(self):
        change = self.tensor(0, 1, 1.5) * 2.0**1023
        assert self.tangent(self.tensor(1, 1, 1.5), self.tensor(0, 1, 1), change).item() == 2.0**1019

    @pytest.mark.parametrize(("weights", "masked"), [((1, -1, 0), False), ((1, 1, 1), True)])
    def test_passes_back_no_nan_from_what_does_not_count(self, weights, masked):
        x, change = self.tensor(1, 1, torch.nan), self.tensor(1, -1, torch.inf)
        tangent = partial(self.tangent, where=x == x if masked else None)
        gradients = torch.func.grad(tangent, (0, 1, 2))(x, self.tensor(*weights), change)
        assert torch.stack(gradients).tolist() == [[masked / 2, -masked / 2, 0], [0] * 3, [0] * 3]

    def test_reaches_no_gradient_of_an_output_without_a_divisor(self):
        gradient = torch.func.grad(lambda x, w: mean(x, weights=w.sqrt(), by=self.by, empty=0).sum())
        assert not torch.func.jacfwd(gradient, 1)(self.tensor(1, 2, 3), self.tensor(0, 0, 0)).any()

    def test_is_zero_where_the_divisor_is_only_a_rounding_error(self, device, grouped):
        cancelling = self.tensor(0.1, 0.2, 0.7, -0.2, -0.7, -0.1).float()
        weights = torch.stack([cancelling[[*order]] for order in [*permutations(range(6))][::60]], 1)
        ones = torch.ones_like(weights)
        by = Groups.from_index(torch.zeros(6, dtype=torch.int64, device=device), 1) if grouped else None

        def total(x, weights):
            return mean(x, dim=0, weights=weights, by=by, precision="fast", empty=0).sum()

        assert weights.is_cuda or total(ones, weights) != 0  # whether a GPU rounds here depends on its plan
        modes = torch.func.jacfwd, torch.func.jacrev
        assert not any(mode(total, 1)(ones, weights).any() for mode in modes)
        torch.testing.assert_close(*(mode(torch.func.grad(total), 1)(ones, weights) for mode in modes))


def test_backward_keeps_no_input_that_it_does_not_read(device):
    x, saved = leaf(device, 100), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        reduce(x), mean(x), mean(x, where=x > 0), reduce(x, weights=x.detach().float())
    assert [tensor.dtype for tensor in saved if tensor.numel() > 1] == [torch.bool, torch.float32]


def test_the_gradient_has_the_input_type_and_survives_widening(device):
    x = torch.full((3,), 2.0**15, dtype=torch.float16, device=device, requires_grad=True)
    (reduce(x, transform="square", dtype=torch.float32) * 2.0**-30).backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.float16, [2.0**-14] * 3)


def test_a_derivative_in_range_survives_factors_that_are_not(device):
    def tensor(*values):
        return torch.tensor(values, device=device).squeeze().requires_grad_()

    for scale in (2.0**100, 2.0**-100):
        x = tensor(3 * scale, 4 * scale)
        assert torch.func.jvp(norm, (x,), (x,))[1].item() == 5 * scale
    halves = tensor(300.0, 1).half()
    assert (
        torch.func.jvp(lambda w: reduce(halves, weights=w), (tensor(1.0),), (tensor(300.0),))[1].item()
        == 90_300
    )

    x, weights = tensor(2.0**-30, 2.0**70), tensor(2.0**127, 1)
    total = reduce(x, weights=weights, transform="square")
    assert torch.autograd.grad(total, x, retain_graph=True)[0].tolist() == [2.0**98, 2.0**71]
    assert torch.autograd.grad(total, weights, tensor(2.0**-20))[0].tolist() == [2.0**-80, 2.0**120]

    weights = tensor(1.0, 1).double()
    total = reduce(tensor(1 + 0j, 3), weights=weights).real * 2.0**200
    assert torch.autograd.grad(total, weights)[0].tolist() == [2.0**200, 3 * 2.0**200]


def test_vectorized_forward_mode_of_lists(device):
    jacobian = partial(torch.autograd.functional.jacobian, vectorize=True, strategy="forward-mode")
    x = torch.ones(2, device=device)
    assert jacobian(lambda x: norm([x, x]), x).tolist() == [1, 1]
    assert jacobian(lambda x: reduce_all([x, x[1]], each=True), x).tolist() == [[1, 1], [0, 1]]


def test_writing_out_bumps_its_version(device):
    weight, out = leaf(device), torch.ones((), dtype=torch.float64, device=device)
    product = weight * out
    reduce(torch.ones(3, device=device), out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_out_is_refused_in_forward_mode(device):
    x = torch.ones(3, device=device)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="automatic differentiation"):
        reduce(forward_ad.make_dual(x, x), x.new_empty(()))
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torch.func.jvp(torch.vmap(lambda x: reduce(x, x.new_empty(()))), (x,), (x,))


def test_a_sparse_gradient(device):
    x = torch.ones(2, 3, 1, device=device, requires_grad=True)
    table = reduce(x, dim=1, transform="square")
    torch.nn.functional.embedding(torch.tensor([1], device=device), table, sparse=True).sum().backward()
    assert x.grad.flatten().tolist() == [0, 0, 0, 2, 2, 2]


def test_parameters_and_inference_mode(device):
    weight = torch.nn.Parameter(torch.ones(5, device=device))
    assert reduce(weight).requires_grad
    with torch.no_grad():
        assert reduce(weight, weight.new_empty(())).item() == 5
    with torch.inference_mode():
        out = reduce(weight * 2, weight.new_empty(()))
    with pytest.raises(RuntimeError, match="inference mode"):
        reduce(weight.detach(), out)
    assert out.item() == 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32], ids=str)
def test_autocast_gives_the_type_that_torch_does(device, dtype):
    x = torch.ones(1001, dtype=dtype, device=device)
    assert warm(reduce, x).dtype == x.sum().dtype  # what this leaves cached must not serve the next
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(reduce(x), x.sum())
        assert reduce(x).dtype == reduce_all([x, x]).dtype == x.sum().dtype
        if dtype.is_floating_point:
            assert (mean(x).dtype, norm(x).dtype) == (x.mean().dtype, x.sum().dtype)


@pytest.mark.parametrize(("dim", "keepdim"), [(None, False), (None, True), (0, False), (-1, True)])
@pytest.mark.parametrize("batch_dim", [0, 2])
def test_vmap(device, dim, keepdim, batch_dim):
    x = small_integers(3, 4, 5).to(device)
    ours, theirs = (
        torch.vmap(partial(f, dim=dim, keepdim=keepdim), batch_dim)(x) for f in (reduce, torch.sum)
    )
    assert torch.equal(ours, theirs)


def test_torch_func(device):
    x = small_integers(3, 4).to(device)
    squares = partial(reduce, transform="square")
    assert torch.equal(torch.vmap(reduce)(x[0]), x[0])
    assert torch.equal(torch.vmap(torch.func.grad(squares))(x), 2 * x)
    assert torch.equal(torch.func.jvp(squares, (x,), (x,))[1], 2 * (x * x).sum())
    assert torch.equal(torch.func.hessian(squares)(x[0]), 2 * torch.eye(4, device=device))
    assert torch.equal(torch.vmap(lambda row: reduce_all([row, x]))(x), x.sum(1) + x.sum())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(reduce, transform="square"), lambda x: (x * x).sum()),
        (lambda x: reduce(x**3), lambda x: (x**3).sum()),
        (lambda x: reduce_all([x, x**2], transform="square"), lambda x: (x**2 + x**4).sum()),
        (lambda x: mean(x, weights=x.exp()), lambda x: (x * x.softmax(0)).sum()),
        (norm, torch.linalg.vector_norm),
        (lambda x: norm([x, x[0]]), lambda x: torch.cat([x, x[:1]]).square().sum().sqrt()),
    ],
    ids=["squares", "cubes", "list", "mean", "norm", "norm of a list"],
)
def test_nested_transforms(device, ours, theirs):
    x = torch.tensor([1.0, -2.0], dtype=torch.float64, device=device)

    def along_ones(function):
        return lambda x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]

    def over_a_batch(function):
        return lambda x: torch.vmap(function)(torch.stack([x, 3 * x]))

    transforms = (along_ones, torch.func.jacfwd, torch.func.jacrev, over_a_batch)
    for outer, inner in product(transforms, repeat=2):
        torch.testing.assert_close(outer(inner(ours))(x), outer(inner(theirs))(x), rtol=1e-12, atol=1e-12)


def test_vmap_over_any_operand(device):
    x, weights, where = (
        small_integers(4, 5).to(device),
        small_integers(3, 5).to(device),
        torch.rand(4, 3) < 0.5,
    )
    where = where.to(device)
    ours = torch.vmap(lambda w, m: reduce(x, dim=0, weights=w, where=m[:, None]), (0, 1))(weights, where)
    assert torch.equal(ours, (x * weights[:, None] * where.t()[..., None]).sum(1))


def test_vmap_over_an_empty_batch(device):
    x = torch.ones(0, 3, device=device)
    for function in (reduce, mean, lambda row: reduce_all([row, row]), lambda row: norm([row, row])):
        assert torch.vmap(function)(x).shape == (0,)


def test_zeros_without_memory(device):
    zeros = torch._efficientzerotensor((4, 3), device=device)
    assert reduce(zeros, dim=0).tolist() == [0, 0, 0]
    assert reduce_all([zeros, zeros + 1]).item() == 12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_gradient_of_squares_overflows_only_if_it_is_too_large(device, dtype):
    largest = torch.finfo(dtype).max
    x = torch.tensor([2.0**-100, 0, largest], dtype=dtype, device=device, requires_grad=True)
    upstream = x.new_tensor([largest, largest, 2.0**-100])
    (gradient,) = torch.autograd.grad(reduce(x[:, None], dim=1, transform="square"), x, upstream)
    assert gradient.tolist() == [largest * 2.0**-99, 0, largest * 2.0**-99]
