"""Sums by groups under autograd, torch.func, the compiler, and of jagged tensors."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nested import nested_tensor_from_jagged

from cute_vsum import Groups, mean, norm, reduce
from tests.oracle import small_integers

INDEX, OFFSETS = [2, -1, 0, 2, 2, 0], [1, 3, 3, 5]


def groups_on(device, kind):
    if kind == "index":
        return Groups.from_index(torch.tensor(INDEX, device=device), 3)
    return Groups.from_offsets(torch.tensor(OFFSETS, device=device))


def plain(x, index, size):
    return x.new_zeros(size + 1, *x.shape[1:]).index_add(0, index % (size + 1), x)[:size]


@pytest.mark.parametrize("kind", ["index", "offsets"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, by: reduce(x * w, by=by),
        lambda x, w, by: reduce(x.t(), dim=-1, weights=w.t(), transform="square", by=by),
        lambda x, w, by: mean(x, weights=w, where=x.detach() > -1, empty=0, by=by),
        lambda x, w, by: mean(x * w, empty=0, by=by),
        lambda x, w, by: norm(x * w, by=by),
    ],
)
def test_derivatives(device, kind, function):
    x = torch.randn(6, 2, dtype=torch.float64, device=device, requires_grad=True)
    weights = (torch.rand(6, 1, dtype=torch.float64, device=device) + 1).requires_grad_()
    function = partial(function, by=groups_on(device, kind))
    assert gradcheck(function, (x, weights), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, (x, weights), check_fwd_over_rev=True)


@pytest.mark.parametrize("kind", ["index", "offsets"])
def test_a_functionalized_gradient(device, kind):
    x, by = torch.ones(6, device=device), groups_on(device, kind)
    gradient = torch.func.grad(lambda x: reduce(x, by=by, transform="square").sum())
    expected = [2, 0, 2, 2, 2, 2] if kind == "index" else [0, 2, 2, 2, 2, 0]
    assert torch.func.functionalize(gradient)(x).tolist() == expected


def test_double_backward_is_our_sum(device):
    x = torch.ones(3, device=device, requires_grad=True)
    upstream = torch.ones(1, device=device, requires_grad=True)
    by = Groups.from_offsets(torch.tensor([0, 3], device=device))
    (gradient,) = torch.autograd.grad(reduce(x, by=by, precision="exact"), x, upstream, create_graph=True)
    assert torch.autograd.grad(gradient, upstream, x.new_tensor([2.0**100, 1, -(2.0**100)]))[0].item() == 1


def test_the_backward_of_a_means_tangent_is_our_sum(device):
    x = torch.arange(4.0, device=device, requires_grad=True)
    by = Groups.from_offsets(torch.tensor([0, 4], device=device))
    with forward_ad.dual_level():
        weights = forward_ad.make_dual(torch.ones_like(x), x.new_tensor([2.0**60, 1, -(2.0**60), 0]))
        tangent = forward_ad.unpack_dual(mean(x, weights=weights, by=by, precision="exact")).tangent
    assert torch.autograd.grad(tangent, x)[0][1::2].tolist() == [3 / 16, -1 / 16]


@pytest.mark.parametrize("batch", [0, 2])
def test_derivatives_of_a_batch_with_no_groups(device, batch):
    x = torch.ones(2, device=device)

    def derivatives(offsets):
        function = partial(mean, weights=x, by=Groups.from_offsets(offsets))
        return torch.func.jvp(function, (x,), (x,))[1], torch.func.grad(lambda x: function(x).sum())(x)

    tangents, gradients = torch.vmap(derivatives)(torch.zeros(batch, 1, dtype=torch.int64, device=device))
    assert (tangents.shape, gradients.tolist()) == ((batch, 0), [[0, 0]] * batch)


def test_a_gradient_keeps_the_layout_of_transposed_operands(device):
    x, weights = torch.ones(2, 3, 4, device=device).mT
    by = Groups.from_offsets(torch.tensor([0, 2, 4], device=device))
    means = mean(x, weights=weights.requires_grad_(), by=by, ignore_nan=True)
    assert torch.autograd.grad(means.sum(), weights)[0].stride() == weights.stride()


def test_backward_refuses_an_index_that_has_changed(device):
    x, index = torch.ones(6, device=device, requires_grad=True), torch.tensor(INDEX, device=device)
    total = reduce(x, by=Groups.from_index(index, 3)).sum()
    index.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("batch", [0, 4])
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
def test_vmap(device, batch, dims):
    x = small_integers(*[batch] * (dims[0] is not None), 6, 2).to(device)
    index = torch.randint(-1, 3, [batch] * (dims[1] is not None) + [6], device=device)
    result = torch.vmap(lambda x, index: reduce(x, by=Groups.from_index(index, 3)), dims)(x, index)
    assert result.shape == (batch, 3, 2)
    for found, rows, own in zip(result, x.expand(batch, 6, 2), index.expand(batch, 6), strict=True):
        assert torch.equal(found, plain(rows, own, 3))


def test_hessian(device):
    x, index = small_integers(6).to(device), torch.tensor(INDEX, device=device)
    ours = torch.func.hessian(lambda x: (reduce(x, by=Groups.from_index(index, 3)) ** 3).sum())(x)
    assert torch.equal(ours, torch.func.hessian(lambda x: (plain(x, index, 3) ** 3).sum())(x))


@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_nested_transforms_of_a_means_weights(device, outer, inner):
    x, index = small_integers(6).to(device, torch.float64), torch.tensor(INDEX, device=device)
    weights, by = torch.arange(1, 7).to(x), Groups.from_index(index, 3)
    ours = outer(inner(lambda w: mean(x, weights=w, by=by, empty=0)))(weights)
    theirs = outer(inner(lambda w: plain(x * w, index, 3) / plain(w, index, 3).clamp(min=0.5)))(weights)
    torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_size(device, backend):
    def layers(x, index, offsets, nodes):
        by = Groups.from_index(index, nodes.shape[0])
        spread = mean(x, by=by, empty=0).sum() + x
        return reduce(x * 2, by=by), reduce(spread, by=Groups.from_offsets(offsets), transform="square")

    torch.compiler.reset()
    compiled = torch.compile(layers, backend=backend, fullgraph=True, dynamic=True)
    for step, (count, size) in enumerate([(50, 7), (61, 9), (90, 100)]):
        x, index = small_integers(count, 40).to(device).requires_grad_(), torch.randint(-1, size, (count,))
        arguments = x, index.to(device), torch.arange(0, count, 4, device=device), torch.empty(size)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = compiled(*arguments)
        expected = layers(*arguments)
        assert torch.equal(found[0], plain(x * 2, arguments[1], size))
        gradients = [
            torch.autograd.grad(first.sum() + second.sum(), x) for first, second in (found, expected)
        ]
        torch.testing.assert_close(
            (found[1], gradients[0]), (expected[1], gradients[1]), rtol=1e-3, atol=1e-2
        )


def test_a_compiled_function_follows_a_kept_groups(device):
    x, index = small_integers(6, 40).to(device), torch.tensor(INDEX, device=device)
    by = Groups.from_index(index, 4)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def before_and_after(x):
        before = reduce(x, by=by)
        index.clamp_(min=0).neg_().add_(3)
        return before, reduce(x, by=by)

    for _ in range(2):
        earlier = index.clone()
        assert torch.equal(reduce(x, by=by), plain(x, earlier, 4))
        assert all(map(torch.equal, before_and_after(x), (plain(x, earlier, 4), plain(x, index, 4))))


def test_a_training_graph_sorts_once(device):
    def layers(x, index):
        by = Groups.from_index(index, 3)
        return reduce(x, by=by) + reduce(x * x, by=by)

    x, index = torch.ones(6, 64, device=device, requires_grad=True), torch.tensor(INDEX, device=device)
    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True)
    compiled(x, index)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert compiled(x, index)[:, 0].tolist() == [4, 0, 6]
    assert [event.name for event in profile.events()].count("cute_vsum::sort_index") == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    class Pool(torch.nn.Module):
        def forward(self, x, index, nodes):
            return reduce(x, by=Groups.from_index(index, nodes.shape[0]))

    rows, width, size = map(torch.export.Dim, ("rows", "width", "size"))
    example = torch.ones(6, 64, device=device), torch.tensor(INDEX, device=device), torch.empty(5)
    program = torch.export.export(
        Pool(), example, dynamic_shapes=({0: rows, 1: width}, {0: rows}, {0: size}), strict=strict
    )
    x, index = small_integers(20, 2).to(device), torch.randint(-1, 3, (20,), device=device)
    assert torch.equal(program.module()(x, index, torch.empty(3)), plain(x, index, 3))


def test_jagged_tensors(device):
    values, offsets = small_integers(7, 2, 3).to(device), torch.tensor([0, 2, 2, 7], device=device)
    nested = nested_tensor_from_jagged(values.requires_grad_(), offsets)
    expected = torch.stack([piece.sum(0) for piece in values.detach().split([2, 0, 5])])
    assert torch.equal(reduce(nested, dim=1), expected)
    assert torch.equal(reduce(nested.transpose(1, 2), dim=-2, keepdim=True), expected[:, :, None])
    assert torch.equal(reduce(nested, dim=1, weights=values.new_full((1, 1, 2, 1), 2.0)), 2 * expected)
    assert norm(nested, dim=1, ord=1)[2, 0, 0] == values[2:, 0, 0].abs().sum()
    (gradient,) = torch.autograd.grad(mean(nested, dim=1, empty=0).sum(), values)
    assert gradient[:, 0, 0].tolist() == pytest.approx([1 / 2] * 2 + [1 / 5] * 5)
    with torch.no_grad():
        out = torch.full((3, 2, 1, 3), math.nan, device=device)
        assert reduce(nested.transpose(1, 2), out, dim=2, keepdim=True) is out
        assert torch.equal(out[:, :, 0], expected)
        assert torch.equal(reduce(nested, dim=1, where=nested > 0)[0], values[:2].relu().sum(0))
        compiled = torch.compile(
            lambda nested: reduce(nested, dim=1), backend="aot_eager", fullgraph=True, dynamic=True
        )
        assert torch.equal(compiled(nested_tensor_from_jagged(values.detach(), offsets)), expected)


def test_jagged_refusals(device):
    values, offsets = torch.ones(7, 3, device=device), torch.tensor([0, 2, 7], device=device)
    nested = nested_tensor_from_jagged(values, offsets)
    with pytest.raises(TypeError, match="only along its ragged dimension, dim=1"):
        reduce(nested, dim=2)
    with pytest.raises(ValueError, match="with holes"):
        reduce(nested_tensor_from_jagged(values, offsets, offsets.new_ones(2)), dim=1)
    with pytest.raises(ValueError, match="the input's offsets tensor"):
        reduce(nested, dim=1, weights=nested_tensor_from_jagged(values, offsets.new_tensor([0, 3, 7])))
    with pytest.raises(ValueError, match="differs along the input's batch or ragged"):
        reduce(nested, dim=1, weights=values)


def test_the_operator_refuses_a_sort_of_another_kind(device):
    x, index = torch.ones(6, 64, device=device), torch.tensor(INDEX, device=device)
    order, offsets = torch.ops.cute_vsum.sort_index(index, 3)
    options = 0, torch.float32, "high", None, False, "total", None
    for given in ((order.int(), offsets), (order[:5], offsets), (order, None)):
        with pytest.raises(ValueError, match="sort_index gives"):
            torch.ops.cute_vsum.reduce_groups(x, None, None, index, 3, *given, *options)
