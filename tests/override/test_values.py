"""Every operator under the override, against exact arithmetic; and torch's rules at their edges."""

import math
import random
from fractions import Fraction

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import embedding
from torch.utils.flop_counter import FlopCounterMode

from cute_vsum.plan.groups import BAD_OFFSETS
from tests import oracle
from tests.oracle import assert_is, assert_sum, numbers, small_integers

ROWS, WIDTH, GROUPS = 60, 12, 5


def cancelling(*shape, device, dtype=torch.float32, scale=2.0**40):
    """Rows come in large pairs that cancel, among small ones that a float32 sum loses."""
    x = torch.randn(shape)
    x[0::3] *= scale
    x[1::3] = -x[0::3]
    return x.to(device, dtype)


def paired_index(device):
    return torch.randint(GROUPS - 1, (ROWS // 3,)).repeat_interleave(3).to(device)


def expanded(index, like):
    return index[:, None].expand_as(like)


def embedding_gradient(index, source):
    weight = source.new_zeros(GROUPS, WIDTH, requires_grad=True)
    return torch.autograd.grad(embedding(index, weight), weight, source)[0]


def gradient_of(pick, source):
    table = source.new_zeros(GROUPS, WIDTH, requires_grad=True)
    return torch.autograd.grad(pick(table), table, source)[0]


def by_segments(index, source, initial=None):
    lengths = torch.bincount(index, minlength=GROUPS)
    return torch.segment_reduce(source[index.argsort()], "sum", lengths=lengths, initial=initial)


UPDATES = {
    "index_add": lambda t, i, s: t.index_add(0, i, s),
    "index_add_ of columns": lambda t, i, s: t.t().index_add_(-1, i.int(), s.t()).t(),
    "scatter_add_": lambda t, i, s: t.scatter_add_(0, expanded(i, s), s),
    "scatter_add of elements": lambda t, i, s: t.scatter_add(0, expanded(i, s).contiguous(), s),
    "scatter_reduce": lambda t, i, s: t.scatter_reduce(0, expanded(i, s), s, "sum"),
    "index_put_": lambda t, i, s: t.index_put_((i - GROUPS,), s, accumulate=True),
}
NEW_SUMS = {
    "embedding": embedding_gradient,
    "index_select": lambda i, s: gradient_of(lambda table: table.index_select(0, i), s),
    "gather": lambda i, s: gradient_of(lambda table: table.gather(0, expanded(i, s)), s),
    "indexing": lambda i, s: gradient_of(lambda table: table[i], s),
    "bincount": lambda i, s: torch.stack([torch.bincount(i, column, GROUPS) for column in s.t()], 1),
    "segment_reduce": by_segments,
}


def assert_groups(result, index, source, precision, starts=None):
    assert (result.shape, result.dtype) == ((GROUPS, WIDTH), source.dtype)
    result, index, source = result.cpu(), index.cpu(), source.cpu()
    for group in range(GROUPS):
        for column in range(WIDTH):
            start = [] if starts is None else [starts[group, column].item()]
            assert_sum(result[group, column], start + numbers(source[index == group, column]), precision)


@pytest.mark.parametrize("precision", oracle.PRECISIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums(override, device, precision, dtype):
    x = cancelling(3000, device=device, dtype=dtype, scale=2.0**20)
    with_nan = torch.cat([x, x.new_tensor([math.nan])])
    with override(precision=precision, strict=True):
        totals = x.sum(), torch.sum(x, 0, out=x.new_empty(())), with_nan.nansum()
        absolute = x.norm(1)
    for total in totals:
        assert_sum(total, numbers(x), precision)
    assert_sum(absolute, numbers(x), precision, "abs")


def test_exact_means_dot_products_and_norms(override, device):
    x, y = cancelling(3000, device=device), torch.randn(1000, device=device).repeat_interleave(3)
    with override(precision="exact", strict=True):
        mean, dot, norms = x.mean(), x @ y, [x.norm(), *torch._foreach_norm([x, x.flip(0)])]
    products = (Fraction(a) * Fraction(b) for a, b in zip(numbers(x), numbers(y), strict=True))
    assert_is(dot, oracle.rounded(sum(products), x.dtype))
    root = math.sqrt(oracle.true_sum(numbers(x), "square"))
    for result, value in [(mean, oracle.true_sum(numbers(x)) / 3000), *((norm, root) for norm in norms)]:
        assert abs(result.item() - value) <= oracle.ulp(value, x.dtype)


def test_complex_dot_products_and_norms(override, device):
    x, y = (torch.view_as_complex(small_integers(50, 2)).to(device) for _ in range(2))
    with override(strict=True):
        dot, norm = x.dot(y.conj()), torch.linalg.vector_norm(x.view(5, 10), dim=0, keepdim=True)
    assert dot.item() == sum(a * b.conjugate() for a, b in zip(x.tolist(), y.tolist(), strict=True))
    squares = torch.view_as_real(x.cpu()).view(5, 10, 2).double().square().sum((0, 2))
    assert norm.tolist() == [squares.sqrt().float().tolist()]


def test_a_conjugate_keeps_its_sign_under_a_dispatch_mode(override, device):
    x, y = torch.tensor([[1 + 2j], [3 + 5j]], device=device)
    with override(strict=True), FlopCounterMode(display=False):
        dots = x.dot(y.conj()), x.conj().dot(y), x.conj().dot(y.conj())
    assert [dot.item() for dot in dots] == [13 + 1j, 13 - 1j, -7 - 11j]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_missing_tangent_adds_nothing_to_a_dot_product(override, device, dtype):
    x, ones = torch.tensor([[math.inf, 1], [1, 1]], device=device, dtype=dtype)
    with override(strict=True), forward_ad.dual_level():
        assert forward_ad.unpack_dual(forward_ad.make_dual(x, ones).dot(ones)).tangent.item() == 2


def test_dtype_converts_the_input_first(override, device):
    x = torch.tensor([0.75, 0.75, 1.5], device=device)
    with override(strict=True):
        assert x.sum(dtype=torch.int64).item() == 1
        assert torch.sum(x, 0, out=x.new_empty((), dtype=torch.int64)).item() == 1
        assert x.new_tensor([1e5, -1e5]).sum(dtype=torch.float16).isnan()
        assert x.sum(dtype=torch.bool).item() is True


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_norm_of_one_element_does_not_overflow(override, device, dtype):
    x = torch.tensor([[-1e200], [1e-200]], dtype=dtype, device=device)
    with override(strict=True):
        assert torch.linalg.vector_norm(x, dim=1).tolist() == [1e200, 1e-200]


@pytest.mark.parametrize("precision", ["high", "exact"])
@pytest.mark.parametrize("name", NEW_SUMS)
def test_sums_by_index(override, device, name, precision):
    index, source = paired_index(device), cancelling(ROWS, WIDTH, device=device)
    with override(precision=precision, strict=True):
        result = NEW_SUMS[name](index, source)
    assert_groups(result, index, source, precision)


@pytest.mark.parametrize("precision", oracle.PRECISIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", UPDATES)
def test_the_target_is_one_of_the_terms(override, device, name, dtype, precision):
    index, source = paired_index(device), cancelling(ROWS, WIDTH, device=device, dtype=dtype)
    starts = torch.randn(GROUPS, WIDTH).to(dtype)
    with override(precision=precision, strict=True):
        result = UPDATES[name](starts.to(device, copy=True), index, source)
    assert_groups(result, index, source, precision, starts)


@pytest.mark.parametrize("precision", ["high", "exact"])
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_keeps_complex_parts_apart(override, device, name, precision):
    parts = torch.tensor([[math.inf, 1], [2, math.nan], [3e38, 1], [3e38, 1]], device=device)
    source, index = torch.view_as_complex(parts)[:, None], torch.tensor([0, 1, 2, 2], device=device)
    with override(precision=precision, strict=True):
        result = UPDATES[name](source.new_zeros(GROUPS, 1), index, source)
    expected = parts.new_tensor([[math.inf, 1], [2, math.nan], [math.inf, 2], [0, 0], [0, 0]])
    torch.testing.assert_close(torch.view_as_real(result)[:, 0], expected, rtol=0, atol=0, equal_nan=True)


def test_negative_padding_is_skipped(override, device):
    gradient, tokens = torch.ones(3, 2, device=device), torch.tensor([0, -1, 0], device=device)
    with override(strict=True):
        result = torch.ops.aten.embedding_dense_backward(gradient, tokens, 2, -1, False)
    assert result.tolist() == [[2, 2], [0, 0]]


@pytest.mark.parametrize("padding", [2**32, 2**32 + 1, -(2**32)])
def test_padding_beyond_the_tokens_type_skips_nothing(override, device, padding):
    gradient, tokens = torch.ones(2, 1, device=device), torch.tensor([0, 1], dtype=torch.int32, device=device)
    with override(strict=True):
        result = torch.ops.aten.embedding_dense_backward(gradient, tokens, 2, padding, False)
    assert result.tolist() == [[1], [1]]


def test_an_initial_value_is_one_of_the_terms(override, device):
    index, source = paired_index(device), cancelling(ROWS, WIDTH, device=device)
    with override(precision="exact", strict=True):
        result = by_segments(index, source, initial=0.375)
    assert_groups(result, index, source, "exact", torch.full((GROUPS, WIDTH), 0.375))


def put(indices, values_shape):
    def run(x):
        given = [None if index is None else torch.tensor(index, device=x.device) for index in indices]
        return torch.ops.aten.index_put_(x, given, small_integers(*values_shape, 1)[..., 0].to(x), True)

    return run


def scatter(dim, index_shape, expansion, reduce="sum", include_self=True):
    def run(x):
        index = torch.randint(x.shape[dim] - 1, index_shape).to(x.device).expand(expansion)
        source = small_integers(7, 7, 7).to(x) * 840  # so that a mean of up to 8 is an integer
        return (x * 840).scatter_reduce_(dim, index, source, reduce, include_self=include_self)

    return run


def index_mean(include_self):
    def run(x):
        index, source = torch.tensor([3, 0, 3, 3]).to(x.device), small_integers(3, 4, 5).to(x)
        return (x * 12).index_reduce_(1, index, source * 12, "mean", include_self=include_self)

    return run


def segments(axis, reduce="sum", initial=None, **labels):
    def run(x):
        given = {name: torch.tensor(values, device=x.device) for name, values in labels.items()}
        return torch.segment_reduce(x * 6, reduce, axis=axis, initial=initial, **given)

    return run


LAYOUTS = {
    "put apart": put([[0, 2, 0], None, [-1, 1, 4]], (3, 4)),
    "put between": put([None, [[1], [1]], [0, 0, -5]], (3, 2, 3)),
    "put broadcast": put([None, [3, 3, 0]], (5,)),
    "put rows": put([[2, -3, 0, -1]], (4, 4, 5)),
    "put along the last": put([None, None, [-5, 4, -1]], (4, 1)),
    "put scalar": put([1, [2, 2]], ()),
    "put mask": put([None, [[True, False, True, False, False]] * 4], (3, 8)),
    "put from the CPU": lambda x: x.index_put_((torch.tensor([1, 1]),), torch.tensor(2.0), accumulate=True),
    "scatter corner": scatter(1, (2, 6, 3), (2, 6, 3)),
    "scatter batched rows": scatter(1, (3, 6, 1), (3, 6, 5)),
    "scatter one place": scatter(2, (1, 1, 1), (3, 4, 6)),
    "scatter replacing": scatter(-2, (1, 6, 1), (2, 6, 5), include_self=False),
    "scatter mean": scatter(0, (6, 1, 1), (6, 4, 5), "mean"),
    "scatter mean replacing": scatter(0, (6, 4, 5), (6, 4, 5), "mean", include_self=False),
    "index mean": index_mean(True),
    "index mean replacing": index_mean(False),
    "segments with gaps": segments(1, offsets=[[1, 2, 3], [0, 0, 4], [2, 2, 2]]),
    "segments with gaps and a start": segments(1, initial=3, offsets=[[1, 2, 3], [0, 0, 4], [2, 2, 2]]),
    "segment means": segments(0, "mean", lengths=[2, 0, 1]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_of_indices(override, device, name):
    def run():
        torch.manual_seed(0)
        return LAYOUTS[name](small_integers(5, 3, 4).to(device).permute(1, 2, 0))

    expected = run()
    with override(strict=True) as counts:
        actual = run()
    assert counts.taken.total() == 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


BAD_CALLS = {
    "sum of a bad dim": lambda x, i: x.sum(2),
    "sum of a dim twice": lambda x, i: x.sum((0, -2)),
    "sum into another type": lambda x, i: torch.sum(x, 0, dtype=torch.float64, out=x.new_empty(3)),
    "mean of integers": lambda x, i: i.mean(),
    "mean of integers into floats": lambda x, i: torch.mean(i, 0, out=x.new_empty(())),
    "norm of integers": lambda x, i: torch.linalg.vector_norm(i),
    "norm that narrows": lambda x, i: torch.linalg.vector_norm(x, dtype=torch.float16),
    "norms that narrow": lambda x, i: torch._foreach_norm([x], 2, torch.float16),
    "dot of matrices": lambda x, i: x.dot(x),
    "index_add of another shape": lambda x, i: x.index_add_(0, i, x.new_ones(3, 1)),
    "index_add of another type": lambda x, i: x.index_add_(0, i, x.double()),
    "index_add of itself": lambda x, i: x.index_add_(0, i, x),
    "index_add into an expansion": lambda x, i: x[:1].expand(3, 3).index_add_(0, i, x.clone()),
    "index_add by floats": lambda x, i: x.index_add(0, i.float(), x),
    "index_add with a complex alpha": lambda x, i: x.index_add(0, i, x, alpha=1j),
    "scatter_add of too little": lambda x, i: x.scatter_add(0, expanded(i, x), x[:2]),
    "scatter_add into too little": lambda x, i: x[:, :2].scatter_add(0, expanded(i, x), x),
    "scatter_reduce by a bad name": lambda x, i: x.scatter_reduce(0, expanded(i, x), x, "total"),
    "index_put of another shape": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
    "index_put with too many": lambda x, i: x.index_put((i, i, i), x[0], accumulate=True),
    "bincount of negatives": lambda x, i: torch.bincount(i - 1, x[0]),
    "bincount of too few": lambda x, i: torch.bincount(i, x[0, :2]),
    "index_reduce of too little": lambda x, i: x.index_reduce(0, i, x[:2], "mean"),
    "segments too long": lambda x, i: torch.segment_reduce(x, "sum", lengths=i + 1),
    "segments along a bad axis": lambda x, i: torch.segment_reduce(x, "sum", lengths=i, axis=1),
}


@pytest.mark.parametrize("strict", [False, True])
def test_errors_are_torchs(override, device, strict):
    def error_of(call):
        with pytest.raises((RuntimeError, IndexError)) as caught:
            call(torch.ones(3, 3, device=device), torch.arange(3, device=device))
        return caught.type, str(caught.value).partition("\n")[0]

    for name, call in BAD_CALLS.items():
        expected = error_of(call)
        with override(strict=strict):
            assert error_of(call) == expected, name


@pytest.mark.parametrize("device", [torch.device("cpu")])  # on a GPU these end the process
@pytest.mark.parametrize("bad", [-6, 5, -(2**63), 2**62])
def test_an_index_out_of_range_fails(override, bad):
    x, index, zeros = torch.ones(5, 4), torch.tensor([0, bad]), torch.zeros(2, dtype=torch.int64)
    for call in (
        lambda: x.index_add_(0, index, torch.ones(2, 4)),
        lambda: x.scatter_add_(0, index[:, None].repeat(1, 4), torch.ones(2, 4)),
        lambda: x.index_put_((index,), torch.ones(2, 4), accumulate=True),
        lambda: x.index_put_((index, zeros), torch.ones(2), accumulate=True),
        lambda: x.t().index_put_((zeros + 1, index), torch.ones(2), accumulate=True),
    ):
        with override(), pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            call()


@pytest.mark.parametrize("device", [torch.device("cpu")])  # as above
@pytest.mark.parametrize("initial", [None, 1.0])
def test_offsets_that_fall_fail(override, initial):
    offsets = torch.tensor([3, 1, 4])
    with override(), pytest.raises(ValueError, match=BAD_OFFSETS):
        torch.segment_reduce(torch.ones(5), "sum", offsets=offsets, initial=initial)


@pytest.mark.parametrize("seed", range(24))
def test_random_puts_count_negative_indices_from_the_end(override, device, seed):
    """The sizes lead to the table, and to a sort with either form of offsets."""
    rng = random.Random(seed)
    count, size = rng.choice([1, 70, 5000, 2**17 + 1]), rng.choice([1, 9, 127, 700, 70_000])
    width, dtype = rng.choice([1, 3, 12]), rng.choice([torch.int32, torch.int64])
    index, source = torch.randint(-size, size, (count,), dtype=dtype), small_integers(count, width)
    x = small_integers(size, width)
    expected, x = x.index_add(0, index % size, source), x.to(device)
    with override(precision=rng.choice(["high", "exact"]), strict=True):
        x.index_put_((index.to(device),), source.to(device), accumulate=True)
    assert torch.equal(x.cpu(), expected)
