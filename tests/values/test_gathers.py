"""Sums by groups whose rows are read through an index."""

import copy
import math
import pickle
from functools import partial
from itertools import product

import pytest
import torch

from cute_vsum import Groups, logsumexp, mean, norm, reduce, std
from tests import oracle
from tests.caches import new_sorts, warm
from tests.oracle import small_integers

assert_close = partial(torch.testing.assert_close, equal_nan=True)
kinds = pytest.mark.parametrize("kind", ["index", "offsets"])


def graph(kind, device, nodes=5, edges=12, size=4, dtype=torch.int64):
    """Return a `Groups` with rows, the same without, and the rows. Some positions have no group."""
    torch.manual_seed(0)
    rows = torch.randint(-nodes, nodes, (edges,), dtype=dtype).to(device)
    if kind == "index":
        make = partial(Groups.from_index, (torch.arange(edges) * 7 % (size + 1) - 1).to(device), size)
    else:
        make = partial(Groups.from_offsets, torch.linspace(1, edges - 1, size + 1).long().to(device))
    return make(rows=rows), make(), rows


def test_an_example(device):
    x = torch.tensor([[1.0, 10], [2, 20], [4, 40]], device=device, requires_grad=True)
    sources, weights = (
        torch.tensor([2, 0, -1, 1], device=device),
        torch.tensor([[1.0], [2], [3], [4]], device=device),
    )
    by = Groups.from_index(torch.tensor([1, 1, 0, -1], device=device), 3, rows=sources)
    found = reduce(x, by=by, weights=weights.requires_grad_())
    assert found.tolist() == [[12, 120], [6, 60], [0, 0]]
    of_x, of_weights = torch.autograd.grad(found.sum(), (x, weights))
    assert (of_x.tolist(), of_weights.tolist()) == ([[2, 2], [0, 0], [4, 4]], [[44], [11], [44], [0]])
    assert reduce(x, by=Groups.from_offsets(sources.new_tensor([0, 1, 4]), rows=sources)).tolist() == [
        [4, 40],
        [7, 70],
    ]


@kinds
@pytest.mark.parametrize("precision", ["high", "fast", "exact"])
@pytest.mark.parametrize("columns", [(), (3,), (4, 32), (33,)], ids=str)
def test_it_is_the_sum_of_the_gathered_rows(device, kind, precision, columns):
    by, plain, rows = graph(kind, device, 300, 9000, 7, torch.int32)
    x, shape = small_integers(300, *columns).float().to(device), (9000, *columns)
    weights, mask = (
        small_integers(*shape[:2], *[1] * len(shape[2:])).float().to(device),
        torch.rand(shape) < 0.8,
    )
    for options in ({}, {"weights": weights, "where": mask.to(device)}):
        found = warm(reduce, x, by=by, precision=precision, **options)
        assert torch.equal(found, reduce(x[rows], by=plain, precision="exact", **options))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool], ids=str
)
def test_types_strides_and_dims(device, dtype):
    by, plain, rows = graph("index", device, 18, 500, 9)
    storage = torch.randint(3, (2, 18, 34), device=device).to(dtype)
    for x, dim in (
        (storage[..., :32], 1),
        (storage[0, :, 1:33], 0),
        (storage[0].T, -1),
        (storage[0, :1].expand(18, 34), 0),
    ):
        gathered = x.double().index_select(dim, rows % 18)
        assert torch.equal(mean(x, dim=dim, by=by, dtype=torch.float64), mean(gathered, dim=dim, by=plain))


def test_every_input_of_a_function_is_gathered_unless_it_is_broadcast(device):
    by, plain, rows = graph("index", device)
    x, y, bias = (small_integers(*shape).float().to(device) for shape in ((5, 3), (5, 1), (3,)))
    options = {"transform": lambda a, b, c: a * b + c}
    assert torch.equal(
        reduce((bias, x, y), by=by, **options), reduce((bias, x[rows], y[rows]), by=plain, **options)
    )
    assert torch.equal(
        reduce((bias, y, y), by=by, **options), reduce((bias, y[rows], y[rows]), by=plain, **options)
    )


def test_one_term_of_a_negated_index(device):
    x, weights = torch.tensor([1.0, 2, 4], device=device), torch.ones(1, device=device, requires_grad=True)
    index, rows = torch._neg_view(torch.tensor([-1], device=device)), torch.tensor([2], device=device)
    found = reduce(x, weights=weights, by=Groups.from_index(index, 2, rows=rows), precision="exact")
    assert torch.autograd.grad(found, weights, x[:2] * 50)[0].item() == 400
    with pytest.raises(ValueError, match="negative bit set"):
        reduce(x, by=Groups.from_index(index, 2, rows=index))


def test_a_complex_result_has_a_gradient(device):
    x, index = torch.ones(2, device=device, requires_grad=True), torch.tensor([1, 1], device=device)
    found = reduce(x, by=Groups.from_index(index, 2, rows=index), dtype=torch.complex64)
    assert torch.autograd.grad(found, x, torch.full_like(found, 3 + 4j))[0].tolist() == [0, 6]


def test_nothing_to_gather(device):
    nothing = torch.zeros(0, dtype=torch.int64, device=device)
    for nodes in (0, 3):
        x = torch.ones(nodes, 2, device=device, requires_grad=True)
        found = reduce(x, by=Groups.from_index(nothing, 2, rows=nothing))
        assert (found.tolist(), torch.autograd.grad(found.sum(), x)[0].tolist()) == (
            [[0, 0]] * 2,
            [[0, 0]] * nodes,
        )


CALLS = {
    "plain": lambda x, w, **own: reduce(x, **own),
    "weighted": lambda x, w, **own: reduce(x, weights=w, **own),
    "squares": lambda x, w, **own: reduce(x, weights=w, transform="square", ignore_nan=True, **own),
    "mean": lambda x, w, **own: mean(x, empty=0, **own),
    "weighted mean": lambda x, w, **own: mean(x, weights=w.exp(), empty=0, **own),
    "function": lambda x, w, **own: mean(
        (x, x[..., :1]), transform=lambda a, b: (a * 3).sin() * b, weights=w.exp(), empty=0, **own
    ),
    "norm": lambda x, w, **own: norm(x, **own),
    "std": lambda x, w, **own: std(x, correction=0, **own).nan_to_num(),
    "logsumexp": lambda x, w, **own: logsumexp(x, **own).clamp(min=-99),
}


@kinds
@pytest.mark.parametrize("name", CALLS)
def test_derivatives_are_those_of_the_gathered_rows(device, kind, name):
    by, plain, rows = graph(kind, device, edges=24)
    mask = torch.arange(48, device=device).view(24, 2, 1) % 7 > 0
    shapes = [(24, 1, 1), (24, 2, 1), (24, 2, 3), (3,)] if name == "weighted" else [(24, 2, 1)]
    for shape, where in product(shapes, (None, mask)[name != "weighted" :]):
        x, w, dx, dw = (
            torch.randn(own, dtype=torch.float64, device=device) for own in ((5, 2, 3), shape) * 2
        )
        found = []
        for call in (
            partial(CALLS[name], by=by, where=where),
            lambda x, w, where=where: CALLS[name](x[rows], w, by=plain, where=where),
        ):
            leaves = x.clone().requires_grad_(), w.clone().requires_grad_()
            grad = partial(torch.autograd.grad, inputs=leaves, materialize_grads=True)
            first, final = grad(call(*leaves).sin().sum(), create_graph=True), grad(call(*leaves).sin().sum())
            second = grad(sum(own.square().sum() for own in first))
            found.append([first, final, second, torch.func.jvp(call, (x, w), (dx, dw))])
        assert_close(*found, rtol=1e-9, atol=1e-11)


def test_what_does_not_count_gets_no_gradient_whatever_it_holds(device):
    x = torch.tensor([2.0, math.nan, math.inf], device=device, requires_grad=True)
    weights = torch.tensor([3.0, 1, math.nan, 5], device=device, requires_grad=True)
    by = Groups.from_index(
        torch.tensor([0, 0, -1, 0], device=device), 1, rows=torch.tensor([0, 1, 2, 0], device=device)
    )
    for options in ({"ignore_nan": True}, {"where": torch.tensor([True, False, True, True], device=device)}):
        of_x, of_weights = torch.autograd.grad(reduce(x, by=by, weights=weights, **options), (x, weights))
        oracle.assert_is(of_x, [8, 0, 0])
        oracle.assert_is(of_weights, [2, 0, 0, 2])


def test_both_directions_keep_their_sorts_and_see_any_change(device, monkeypatch):
    sorts, (by, plain, rows) = new_sorts(monkeypatch), graph("index", device, 50, 400, 9)
    x = small_integers(50, 32).float().to(device).requires_grad_()

    def step(call):
        return (found := call()).detach(), torch.autograd.grad(found.square().sum(), x)[0]

    warm(step, partial(reduce, x, by=by))
    assert len(sorts) == 2
    rows.data[::3] = 7
    assert all(map(torch.equal, step(partial(reduce, x, by=by)), step(lambda: reduce(x[rows], by=plain))))


def test_a_copy_keeps_the_rows(device):
    x = small_integers(5, 3).to(device)
    for kind in ("index", "offsets"):
        by = graph(kind, device)[0]
        for other in (pickle.loads(pickle.dumps(by)), copy.deepcopy(by)):
            assert torch.equal(reduce(x, by=other), reduce(x, by=by))


def test_vmap(device):
    x, weights = torch.randn(3, 5, 2, device=device), torch.randn(3, 12, 1, device=device)
    rows, index = torch.randint(5, (2, 3, 12), device=device)

    def own(x, weights, rows):
        return reduce(x, weights=weights, by=Groups.from_index(index[0], 5, rows=rows)).square().sum()

    def plain(x, weights, rows):
        return x.new_zeros(5, 2).index_add(0, index[0], x[rows] * weights).square().sum()

    for dims, given in (((0, 0, None), (x, weights, rows[0])), ((None, 0, 0), (x[0], weights, rows))):
        assert_close(*(torch.vmap(torch.func.grad_and_value(f, (0, 1)), dims)(*given) for f in (own, plain)))
    assert torch.vmap(own)(x[:0], weights[:0], rows[:0]).shape == (0,)


@kinds
def test_in_a_compiled_graph(device, kind):
    def layer(x, weights, labels, rows):
        make = partial(Groups.from_index, size=x.shape[0]) if kind == "index" else Groups.from_offsets
        return mean(x, weights=weights, by=make(labels, rows=rows), empty=0)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for nodes, edges in ((5, 12), (9, 30)):
        leaves = [torch.rand(shape, device=device, requires_grad=True) for shape in ((nodes, 40), (edges, 1))]
        labels, rows = torch.randint(nodes, (2, edges), device=device)
        results = [call(*leaves, labels.sort().values, rows) for call in (compiled, layer)]
        assert torch.equal(*results)
        assert_close(*(torch.autograd.grad(result.sum(), leaves) for result in results))


def test_refusals():
    x, index, out = torch.ones(3, 2), torch.tensor([0, 1]), torch.full((2, 2), 7.0)
    for rows in ([0, 3], [-4, 0]):
        with pytest.raises(IndexError, match="an entry of rows is out of range"):
            reduce(x, out, by=Groups.from_index(index, 2, rows=torch.tensor(rows)))
    assert (out == 7).all()
    with pytest.raises(TypeError, match="rows must be int32 or int64"):
        Groups.from_index(index, 2, rows=index.float())
    with pytest.raises(ValueError, match="index has 2 elements, and rows 1"):
        reduce(x, by=Groups.from_index(index, 2, rows=index[:1]))
    with pytest.raises(ValueError, match=r"does not broadcast to the input's \(2, 2\)"):
        reduce(x, weights=x, by=Groups.from_index(index, 2, rows=index))
    with pytest.raises(TypeError, match="rows takes real types only"):
        reduce(x.cfloat(), by=Groups.from_index(index, 2, rows=index))


@pytest.mark.gpu
@kinds
def test_the_gathered_rows_are_never_written(kind):
    by, _, _ = graph(kind, "cuda", 2**10, 2**18, 2**10)
    leaves = [
        torch.randn(shape, device="cuda", requires_grad=True) for shape in ((2**10, 4, 64), (2**18, 4, 1))
    ]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(reduce(leaves[0], weights=leaves[1], by=by).sum(), leaves)
    assert torch.cuda.max_memory_allocated() - before < 2**28 / 8
