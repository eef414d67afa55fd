"""A user's function as the term of a sum."""

import math
import operator
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cute_vsum import ExactSum, Groups, mean, reduce, reduce_all
from cute_vsum.ir.functions import FUNCTIONS
from cute_vsum.ir.tracing import ALIASES, COMPOSITES
from cute_vsum.ops import slabs
from cute_vsum.runtime import typed
from tests import oracle
from tests.caches import forget, warm
from tests.processes import run_python

precisions = pytest.mark.parametrize("precision", ["high", "fast", "exact"])
assert_close = partial(torch.testing.assert_close, equal_nan=True)

UNARY = "positive neg abs sign square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10"
UNARY += " log1p sin cos tanh erf sigmoid"
BINARY = "add sub mul div floor_divide remainder pow maximum minimum clamp_min clamp_max"
TESTS = "lt le gt ge eq ne logical_and logical_or logical_xor"
TERMS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in (BINARY + " " + TESTS).split()},
    "logical_not": lambda a, b: a.logical_not(),
    "where": lambda a, b: torch.where((a > b) & ~(a > 3) | (b == 0), a, b.where(b < 1, 0.5)),
    "clamp": lambda a, b: a.clamp(-1, 2) + torch.clamp(b, max=0.5),
    "powers": lambda a, b: a**2 + a.pow(3) + torch.pow(b, 0.5) + 2**a,
}
# Where these round, they round once.
EXACT_TERMS = {
    *[
        "positive",
        "neg",
        "abs",
        "sign",
        "square",
        "reciprocal",
        "sqrt",
        "add",
        "sub",
        "mul",
        "div",
        "floor_divide",
        "remainder",
    ]
}
EXACT_TERMS |= {
    *["maximum", "minimum", "clamp_min", "clamp_max", "logical_not", "where", "clamp"],
    *TESTS.split(),
}
# On a CPU, torch's root is not correctly rounded and its remainder overflows. Its power of 0.5 varies.
BY_NUMPY = {
    "sqrt": lambda a, b: np.sqrt(a),
    "remainder": np.remainder,
    "floor_divide": np.floor_divide,
    "pow": lambda a, b: np.where(b == 0.5, np.sqrt(a), np.float_power(a, b)),
}
SPECIAL = [0.0, 1, -1, 2, 0.5, -2.5, 3, 1e-40, 30, math.inf, -math.inf, math.nan]


def terms_of(function, *inputs, **options):
    return reduce(tuple(own[None] for own in inputs), dim=0, transform=function, **options)


def huber(a, b):
    distance = (a - b).abs()
    return torch.where(distance < 0.5, 0.5 * distance**2, 0.5 * (distance - 0.25))


def leaves(device, *shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]


@pytest.fixture
def kernels(monkeypatch):
    """Give the problems that have been met. Each would be compiled once."""
    found, launcher = set(), typed.shared_launcher
    forget()
    monkeypatch.setattr(typed, "shared_launcher", lambda own, *rest: found.add(own) or launcher(own, *rest))
    return found


def test_every_function_is_tested():
    assert {*TERMS} - {"powers"} == {*FUNCTIONS, *COMPOSITES}
    assert all(hasattr(torch, name) or hasattr(torch.special, name) for name in ALIASES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", TERMS)
def test_values_and_gradients_are_torchs(device, name, dtype):
    special = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2).T
    usual = 3 * torch.randn(2, 1000, dtype=dtype, generator=torch.Generator().manual_seed(0))
    pair = torch.cat([special, usual], 1)
    own = [row.to(device).requires_grad_() for row in pair.clone()]
    found, is_exact = terms_of(TERMS[name], *own), name in EXACT_TERMS
    wide = [row.requires_grad_() for row in (pair.clone() if is_exact else pair.double())]
    expected, eps = TERMS[name](*wide), torch.finfo(dtype).eps
    with np.errstate(all="ignore"):
        truth = torch.from_numpy(BY_NUMPY[name](*pair.numpy())) if name in BY_NUMPY else expected.detach()
    atol = 100 * eps if name == "powers" else torch.finfo(dtype).tiny
    assert_close(found.cpu(), truth.to(dtype), rtol=4 * eps * (not is_exact), atol=atol * (not is_exact))

    gradients = torch.autograd.grad(found, own, torch.ones_like(found))
    if not expected.requires_grad or name == "floor_divide":
        assert not any(gradient.any() for gradient in gradients)
        return
    ordinary = (pair.abs() <= 10).all(0) & ((pair == 0) | (pair.abs() > 1e-30)).all(0)
    if name.startswith("clamp"):  # releases of torch differ at a bound
        ordinary[: special.shape[1]] = False
    for gradient, wanted in zip(
        gradients, torch.autograd.grad(expected.sum(), wide, materialize_grads=True), strict=True
    ):
        assert_close(gradient.cpu()[ordinary], wanted.to(dtype)[ordinary], rtol=32 * eps, atol=8 * eps)


def test_a_bound_of_clamp_passes_the_gradient_on(device):
    x = torch.tensor([0.0, 1, 2, 3], device=device, requires_grad=True)
    assert torch.autograd.grad(reduce(x, transform=lambda a: a.clamp(1, 2)), x)[0].tolist() == [0, 1, 1, 0]


def test_python_operators_and_numbers(device):
    a, b = torch.tensor([[-7.5, 2, 3], [2, -4, 3]], device=device)

    def function(a, b):
        numbers = np.float32(2) * a + 0.5 - np.int64(1) / b + True
        return numbers + (9 // a) * (9 % b) + (a > 1) * +a - abs(-b) + ((a == b) ^ (a <= 2))

    assert terms_of(function, a, b).tolist() == function(a, b).tolist()
    assert terms_of(operator.mod, a, b).tolist() == [0.5, -2, 0]
    assert reduce(a, transform=lambda a: 2).item() == 6
    assert reduce((a, b), transform=lambda a, b: b).item() == 1
    assert reduce(a, transform=torch.special.expit).item() == reduce(a, transform=torch.sigmoid).item()


@precisions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_padding_adds_nothing_to_a_term_that_is_not_zero_at_zero(device, precision, dtype):
    def count(x, **options):
        return reduce(
            x, transform=lambda a: a + 1, precision=precision, dtype=torch.float32, **options
        ).tolist()

    zeros = torch.zeros(300_003, dtype=dtype, device=device)
    assert [count(zeros[1 : 1 + length]) for length in (0, 1001, 300_001)] == [0, 1001, 300_001]
    matrix = zeros[: 1001 * 77].view(1001, 77)
    assert (count(matrix, dim=0), count(matrix, dim=1)) == ([1001] * 77, [77] * 1001)
    by = Groups.from_offsets(torch.tensor([1, 1, 4, 1000], device=device))
    assert count(matrix, by=by) == [[0] * 77, [3] * 77, [996] * 77]
    by = Groups.from_index(torch.arange(1001, device=device) % 3 - 1, 3)
    assert count(matrix[:, 0], by=by) == [334, 333, 0]
    assert count(matrix, by=by) == [[334] * 77, [333] * 77, [0] * 77]


@precisions
def test_lists_and_states_take_a_function(device, precision):
    tensors = [torch.zeros(length, device=device) for length in (5, 0, 1001)]
    tensors += [torch.zeros(8, dtype=torch.int16, device=device)[::2]]
    for step in (1, 2):
        options = {"transform": lambda a, step=step: a + step, "precision": precision}
        assert reduce_all(tensors, each=True, **options).tolist() == [5 * step, 0, 1001 * step, 4 * step]
        assert reduce_all(tensors, **options).item() == 1010 * step
        total = ExactSum(device).add(*tensors, transform=options["transform"])
        total.add(tensors[0], weights=tensors[0] + 3, transform=options["transform"])
        assert total.result().item() == 1025 * step


def test_no_product_is_fused_with_a_sum(device):
    a, b = torch.randn(2, 70_001, generator=torch.Generator().manual_seed(0))
    c = a * b
    inputs = tuple(own.to(device) for own in (a, b, c))
    for precision in ("high", "fast", "exact"):
        assert reduce(inputs, transform=lambda a, b, c: a * b - c, precision=precision).item() == 0
    found = reduce(inputs, transform=lambda a, b, c: a / b - c * c, precision="exact", dtype=torch.float64)
    assert found.item() == math.fsum((a / b - c * c).tolist())


def test_a_term_is_float32_unless_an_input_is_float64(device):
    one, small = torch.ones(1, device=device), torch.full((), 2.0**-30, device=device)
    for first, second, term, result in (
        (torch.bfloat16, torch.bfloat16, 0, torch.bfloat16),
        (torch.int64, torch.float32, 0, torch.float32),
        (torch.float16, torch.float64, 2.0**-30, torch.float64),
    ):
        found = reduce((one.to(first), small.to(second)), transform=lambda a, b: a + b - a)
        assert (found.item(), found.dtype) == (term, result)
    oracle.assert_is(
        reduce((one.int(), one.bool()), transform=lambda a, flag: torch.where(~flag, 0, a / 2)), 0.5
    )


def test_numbers_from_outside_are_seen_anew_and_compile_nothing(device, kernels):
    x, settings = torch.tensor([1.0, 4], device=device), SimpleNamespace()

    def function(a):
        return a**settings.power * step * 2 / 2

    for step, settings.power in ((1, 2), (0.5, 3), (-0.0, 1), (3, 0.5), (True, 0), (2, -1)):
        assert warm(reduce, x, transform=function).item() == pytest.approx(
            (1 + 4**settings.power) * step, 1e-6
        )
    assert len(kernels) == 1


def test_an_exponent_gives_the_same_bits_as_a_literal_and_from_outside(device):
    x = torch.rand(1000, device=device)
    for power, literal in ((2, lambda a: a**2), (3, lambda a: a**3), (0.5, lambda a: a**0.5)):
        assert torch.equal(terms_of(literal, x), terms_of(lambda a, power=power: a**power, x))


def test_functions_with_one_expression_share_a_kernel(device, kernels):
    def with_an_unused_step(a, b):
        a.exp()
        return (a - b) * (a - b)

    pair = torch.ones(3, device=device), torch.zeros(3, device=device)
    for function in (lambda a, b: (a - b) ** 2, lambda x, y: torch.square(x.sub(y)), with_an_unused_step):
        assert reduce(pair, transform=function).item() == 3
    assert len(kernels) == 1


def test_a_long_chain_takes_no_exponential_time():
    def root(a):
        guess = a
        for _ in range(40):
            guess = (guess + a / guess) / 2
        return guess

    x = torch.tensor([4.0], requires_grad=True)
    total = reduce(x, transform=root)
    assert (total.item(), torch.autograd.grad(total, x)[0].item()) == (2, 0.25)


def test_a_mask_hides_what_the_function_makes_of_a_position(device):
    x = torch.tensor([2.0, 0], device=device, requires_grad=True)
    total = reduce(x, transform=lambda a: 1 / a, where=torch.tensor([True, False], device=device))
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    (second,) = torch.autograd.grad(gradient.sum(), x)
    assert (total.item(), gradient.tolist(), second.tolist()) == (0.5, [-0.25, 0], [0.25, 0])
    total = mean(x - 1, transform=torch.sqrt, ignore_nan=True)
    assert (total.item(), torch.autograd.grad(total, x)[0].tolist()) == (1, [0.5, 0])


def test_each_input_has_its_own_negative_bit(device):
    x = torch.tensor([3j, 4j], device=device).conj().imag
    for pair, total in (((x, -x), -21), ((-x, x), 21), ((x, x), 7)):
        assert reduce(pair, transform=lambda a, b: a - 2 * b).item() == total


@pytest.mark.parametrize(
    "shapes", [[(3, 4)] * 2, [(4,), (3, 4)], [(3, 1), (1, 4)], [(3, 4), ()], [(), ()]], ids=str
)
@pytest.mark.parametrize("function", [reduce, mean])
def test_derivatives_of_inputs_that_broadcast(device, function, shapes):
    shape = torch.broadcast_shapes(*shapes)
    *pair, weights = leaves(device, *shapes, shape[-1:])
    mask = torch.arange(shape.numel(), device=device).view(shape) % 5 != 1

    def term(a, b):
        return torch.tanh(a * 0.7) * b.exp()

    def call(a, b, weights, **options):
        options |= {"empty": 0} if function is mean else {}
        return function((a, b), transform=term, weights=weights.exp(), where=mask, **options)

    expected = (term(*pair) * weights.exp() * mask).sum()
    assert_close(call(*pair, weights), expected / ((weights.exp() * mask).sum() if function is mean else 1))
    by = Groups.from_index(torch.tensor([2, -1, 2], device=device), 3)
    for options in ({}, {"dim": -1}, {"by": by})[: 3 if shape else 1]:
        own = partial(call, **options), (*pair, weights)
        assert torch.autograd.gradcheck(*own, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(*own, check_fwd_over_rev=True, fast_mode=True)


def test_eight_inputs_of_any_types_and_strides(device):
    types = [
        torch.float32,
        torch.bfloat16,
        torch.int8,
        torch.bool,
        torch.float8_e5m2,
        torch.int64,
        torch.float16,
    ]
    values = torch.randint(4, (8, 64, 40), device=device)
    inputs = [own.to(dtype) for own, dtype in zip(values, types, strict=False)]
    inputs += [values[7].T.contiguous().T.float().requires_grad_()]
    total = reduce(tuple(inputs), transform=lambda *all: sum(all[:-1]) * all[-1], dim=1)
    others = sum(own.float() for own in inputs[:-1])
    assert torch.equal(total, (others * inputs[-1]).sum(1))
    assert torch.equal(torch.autograd.grad(total.sum(), inputs[-1])[0], others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [5, 2**19, 2**19 + 1])
def test_gradients_that_share_a_pass_are_those_that_do_not(device, dtype, count):
    inputs = leaves(device, count, (), count, count, dtype=dtype)
    mask = torch.rand(count, device=device) < 0.7
    loss = mean(tuple(inputs), transform=lambda a, s, b, _: huber(a * s, b), where=mask)
    apart = [torch.autograd.grad(loss * 3, own, retain_graph=True)[0] for own in inputs[::2]]
    together = torch.autograd.grad(loss * 3, inputs)
    assert all(map(torch.equal, together[::2], apart))
    assert apart[1].any()
    assert not together[3].any()


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float64, 1e50), (torch.float64, 1e-50), (torch.float32, 1e-36)]
)
def test_the_size_of_a_means_weights_does_not_reach_the_gradient(device, dtype, scale):
    x = torch.tensor([1e3, 2e3, 3e3], device=device, requires_grad=True)
    weights = torch.tensor([1, 2, 1], dtype=dtype, device=device) * scale
    (gradient,) = torch.autograd.grad(mean(x, transform=lambda a: a * a, weights=weights), x)
    assert gradient.tolist() == pytest.approx([500, 2000, 1500], 1e-6)


def test_an_update_in_place_is_seen_under_every_name(device):
    def function(a):
        other = own = torch.clamp(input=a, min=0)
        own += 1
        return other

    assert reduce(torch.ones(3, device=device), transform=function).item() == 6


def test_an_outer_product_compiles_for_any_size(device):
    def total(a, b):
        return reduce((a[:, None], b), transform=lambda p, q: p * q / math.sqrt(4))

    torch.compiler.reset()
    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(torch.ones(3, device=device), torch.ones(4, device=device)).item() == 6


def test_a_gradient_is_laid_out_like_its_input(device):
    x = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last).requires_grad_()
    assert torch.autograd.grad(reduce(x, transform=torch.sin), x)[0].stride() == x.stride()


@pytest.mark.parametrize("options", ["by", "ignore_nan", "weights"])
def test_gradients_by_slabs_are_the_same(device, monkeypatch, options):
    inputs = leaves(device, (30, 7), (7,), (30, 1))
    index = torch.arange(30, device=device) % 4 - 1
    given = {"by": Groups.from_index(index, 3), "ignore_nan": True, "weights": inputs[2]}[options]
    total = mean(tuple(inputs[:2]), transform=huber, **{options: given}).square().sum()
    whole = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 20)
    assert_close(torch.autograd.grad(total, inputs, materialize_grads=True), whole, rtol=1e-13, atol=1e-15)


def test_derivatives_of_a_list(device):
    def total(*tensors):
        return reduce_all(tensors, transform=lambda a: (2 * a).sin(), each=True)

    assert torch.autograd.gradcheck(total, leaves(device, 3, (2, 2)), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(total, leaves(device, 3, (2, 2)))


def test_torch_func(device):
    x, y = (own.detach() for own in leaves(device, (5, 3), (3,)))

    def own(a, b):
        return mean((a, b), transform=huber)

    def plain(a, b):
        return huber(a, b).mean()

    for transform in (
        partial(torch.vmap, in_dims=(0, None)),
        lambda f: lambda a, b: torch.vmap(f, (None, 0))(b, a),
        lambda f: torch.vmap(torch.func.grad(f, (0, 1)), (0, None)),
        partial(torch.func.hessian, argnums=1),
    ):
        assert_close(transform(own)(x, y), transform(plain)(x, y))


def test_jagged_tensors(device):
    offsets = torch.tensor([0, 1, 3], device=device)
    x = torch.nested.nested_tensor_from_jagged(torch.arange(6.0, device=device).view(3, 2), offsets)
    scale = torch.tensor([1.0, 10], device=device)
    assert reduce((scale, x, x), dim=1, transform=lambda s, a, b: s * a + b).tolist() == [[0, 11], [12, 88]]
    thin = torch.nested.nested_tensor_from_jagged(x.values()[:, 1:], offsets)
    assert reduce((thin, scale), dim=1, transform=operator.mul).tolist() == [[1, 10], [8, 80]]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_number(device, backend):
    def term(a, b):
        mixed = torch.where(a > 1, a.neg(), abs(b)) + 2 / torch.exp(b)
        mixed += torch.clamp(a, min=0).pow(1.5) * (a != b) + a % 2 - 3**b
        mixed -= -a * (operator.lt(1, a) & ~(b > 1) | (a == b))
        return huber(a, b) * settings.scale + mixed

    def loss(a, b):
        return mean((a, b), transform=term, where=b > -1) + reduce_all([a, b], transform=torch.tanh)

    torch.compiler.reset()
    settings, pair = SimpleNamespace(), leaves(device, (5, 7), (7,), dtype=torch.float32)
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for step in range(12):  # more than torch would compile for
        settings.scale = 0.3 + step
        found, expected = compiled(*pair), loss(*pair)
        assert torch.equal(found, expected)
        assert_close(torch.autograd.grad(found, pair), torch.autograd.grad(expected, pair))


@pytest.mark.parametrize("numbers", [(0.5, 1.0, 2.0), (4, 2, 3)], ids=["floats", "integers"])
@pytest.mark.parametrize(
    "symbols", ["+ - * / // % **", "< <= > >= == !=", "& | ^"], ids=["arithmetic", "comparisons", "logic"]
)
def test_compiled_operators_take_a_changing_number_on_either_side(device, symbols, numbers):
    pairs = [("a", "k"), ("k", "a"), ("a", "2"), ("2", "a"), ("a", "(-a + 4)")]
    if "&" in symbols:
        pairs = [("(a > k)", "True"), ("True", "(k > a)"), ("~(a == k)", "(a < 3)")]
    sources = [f"{left} {symbol} {right}" for symbol in symbols.split() for left, right in pairs]
    functions = [eval(f"lambda a, k: {source}") for source in sources]

    def totals(x, k):
        return [reduce(x, transform=lambda a, own=own: own(a, k)) for own in functions]

    torch.compiler.reset()
    x = torch.tensor([0.5, 1, 2, 2, 3, 3, 3], device=device)
    compiled = torch.compile(totals, fullgraph=True, backend="aot_eager")
    for k in numbers:  # it is a constant in the first graph, and symbolic in the second
        expected = [own(x, k).float().sum() for own in functions]
        assert_close(*(dict(zip(sources, own, strict=True)) for own in (compiled(x, k), expected)))


CHANGING = {
    "a truth": lambda a, k: a * (k > 2) + ((a > 1) & (k > 3)),
    "a long integer": lambda a, k: a * (2**40 + int(k)) - 0.1,
    "a remainder": lambda a, k: a.clamp(min=k % 2) + k * (int(k) % 3),
    "a constant elsewhere": lambda a, k: a.clamp(min=int(k), max=k + 2),
}


@pytest.mark.parametrize("name", CHANGING)
def test_inductor_keeps_no_old_number(device, name):
    def total(x, k):
        return reduce(x, transform=lambda a: CHANGING[name](a, k)) + x.clamp(min=k).sum()

    torch.compiler.reset()
    x, compiled = torch.arange(9, dtype=torch.float64, device=device), torch.compile(total, fullgraph=True)
    for k in (1.5, 2.5, 3.5, 4.5):
        assert_close(compiled(x, k), CHANGING[name](x, k).sum() + x.clamp(min=k).sum(), rtol=1e-15, atol=0)


def test_compiled_membership_asks_a_changing_number(device):
    compiled = torch.compile(lambda x, k: reduce(x, transform=lambda a: a in (k, 9)), backend="aot_eager")
    x = torch.tensor([1.0, 2, 2, 3, 3, 3], device=device)
    assert [compiled(x, k).item() for k in (1, 2, 3)] == [1, 2, 3]


def test_a_transform_may_call_compiled_code():
    """In a process where torch.compile has never traced a call of ours."""
    script = """
import torch, cute_vsum
equals = torch.compile(lambda a, k: a == k, fullgraph=True, backend="eager")
x = torch.tensor([1.0, 2, 2, 3, 3, 3])
print([cute_vsum.reduce(x, transform=lambda a: equals(a, k)).item() for k in (1, 2, 3)])
"""
    assert run_python("-c", script).strip() == "[1.0, 2.0, 3.0]"


def test_compiled_logic_in_place(device):
    def inside(a):
        kept, dropped, odd = True, False, True
        for bound in (1, 2):
            kept &= a > bound
            dropped |= a > 5 + bound
            odd ^= a == 2 + bound
        return kept + 10 * dropped + 100 * odd

    x = torch.arange(9.0, device=device)
    compiled = torch.compile(lambda: reduce(x, transform=inside), fullgraph=True, backend="aot_eager")
    assert compiled().item() == 6 + 10 * 2 + 100 * 7


def test_other_objects_keep_their_compiled_operators(device):
    class Level:
        def __eq__(self, other):
            return other is not None

    def step(x):
        return reduce(x, transform=lambda a: a == 1) + (Level() == 3) + 10 * (object() == 3)

    assert torch.compile(step, backend="aot_eager")(torch.ones(4, device=device)).item() == 5


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, tmp_path, strict):
    class Loss(torch.nn.Module):
        def forward(self, a, b):
            return mean((a, b), transform=lambda x, y: huber(x, y) / a.shape[0], dim=1)

    example, other = (tuple(torch.randn(2, rows, 4, device=device).unbind()) for rows in (3, 9))
    shapes = [{0: torch.export.Dim("rows")}] * 2
    program = torch.export.export(
        Loss(), tuple(map(torch.clone, example)), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, tmp_path / "loss.pt2")
    assert torch.equal(torch.export.load(tmp_path / "loss.pt2").module()(*other), Loss()(*other))


@pytest.mark.gpu
def test_a_cuda_graph_replays_forward_and_backward():
    x, y = leaves("cuda", 70_001, 70_001, dtype=torch.float32)

    def step():
        return (loss := mean((x, y), transform=huber)).detach(), torch.autograd.grad(loss, x)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    y.detach().add_(1)
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [[(2**13, 2**12)] * 2, [(2**13, 1), (2**12,)]], ids=str)
def test_backward_writes_only_the_gradients(shapes):
    pair, mask = leaves("cuda", *shapes, dtype=torch.bfloat16), torch.rand(2**12, device="cuda") < 0.5
    loss = mean(tuple(pair), transform=huber, where=mask)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(loss, pair)
    assert torch.cuda.max_memory_allocated() - before < sum(own.nbytes for own in pair) + 2**21


def keeps_a_value(a, kept=[]):  # noqa: B006
    kept.append(a)
    return a + kept[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.relu, "cannot use relu; it may use .* erf, exp"),
        (lambda a: a.float(), "cannot use float;"),
        (lambda a: a.add_(1), "cannot use add_;"),
        (lambda a: a[0], "cannot use indexing"),
        (lambda a: math.exp(a), "the math module"),
        (lambda a: a if a > 0 else 0, "use torch.where"),
        (lambda a: max(a, 0), "torch.maximum"),
        (lambda a: a * torch.ones(()), "pass it in the tuple"),
        (lambda a: torch.ones(()) * a, "pass it in the tuple"),
        (lambda a: torch.maximum(torch.ones(()), a), "pass it in the tuple"),
        (lambda a: torch.add(a, a, alpha=2), "cannot give add the argument alpha="),
        (lambda a: a.clamp_min(max=2), "cannot give clamp_min the argument max="),
        (lambda a: a.exp(1), "exp takes 1"),
        (lambda a: a & a, "& takes comparisons"),
        (lambda a: a * 1j, "met complex"),
        (lambda a: (a, a), "met tuple"),
        (lambda a: None, "met NoneType"),
    ],
)
def test_what_a_function_may_not_do(function, message):
    with pytest.raises(TypeError, match=message):
        reduce(torch.ones(3), transform=function)


def test_bad_inputs():
    x, first = torch.ones(3), lambda *all: all[0]
    reduce(x, transform=keeps_a_value)
    for error, message, given, options in (
        (TypeError, "a value of another call", x, {"transform": keeps_a_value}),
        (ValueError, "1 to 8 tensors, not 9", (x,) * 9, {}),
        (ValueError, "1 to 8 tensors, not 0", (), {}),
        (TypeError, r"tensor\[1\] must be a torch.Tensor", (x, 2.0), {}),
        (ValueError, "do not broadcast", (x, x[:2]), {}),
        (ValueError, r"tensor\[0\] is complex64", (x[:1].cfloat(), x), {}),
        (TypeError, "would truncate it", x.int(), {"dtype": torch.int64}),
        (
            ValueError,
            "the term is float64 and weights",
            (x, x.double()),
            {"weights": x, "precision": "exact"},
        ),
        (TypeError, "a function as transform", (x, x), {"transform": "square"}),
        (ValueError, "or a function", x, {"transform": "exp"}),
    ):
        with pytest.raises(error, match=message):
            reduce(given, **{"transform": first} | options)
