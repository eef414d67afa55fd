"""A new function in a term, or a new epilogue, is one table entry. These are made for the tests."""

import math

import pytest
import torch

from cute_vsum import ExactSum, Groups, reduce, reduce_all
from cute_vsum.api.dispatch import run_one
from tests.extensions import LOG, extended

pytestmark = pytest.mark.usefixtures("tables")
precisions = pytest.mark.parametrize("precision", ["high", "fast", "exact"])


@pytest.fixture
def tables():
    with extended():
        yield


def log_of_sum(x, dim=None, by=None, **options):
    return run_one(x, None, dim, False, by=by, epilogue=LOG, default_float=torch.float32, **options)


@precisions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_padding_adds_nothing_to_a_term_that_is_not_zero_at_zero(device, precision, dtype):
    def count(x, **options):
        return reduce(x, transform="successor", precision=precision, dtype=torch.float32, **options).tolist()

    zeros = torch.zeros(300_003, dtype=dtype, device=device)
    assert [count(zeros[1 : 1 + length]) for length in (0, 1001, 300_001)] == [0, 1001, 300_001]
    matrix = zeros[: 1001 * 77].view(1001, 77)
    assert (count(matrix, dim=0), count(matrix, dim=1)) == ([1001] * 77, [77] * 1001)
    by = Groups.from_offsets(torch.tensor([1, 1, 4, 1000], device=device))
    assert count(matrix, by=by) == [[0] * 77, [3] * 77, [996] * 77]
    by = Groups.from_index(torch.arange(1001, device=device) % 3 - 1, 3)
    assert count(matrix[:, 0], by=by) == [334, 333, 0]
    assert count(matrix, by=by) == [[334] * 77, [333] * 77, [0] * 77]


def test_lists_and_states_take_the_term(device):
    tensors = [torch.zeros(length, device=device) for length in (5, 0, 1001)]
    assert reduce_all(tensors, transform="successor", each=True).tolist() == [5, 0, 1001]
    assert ExactSum(device).add(*tensors, transform="successor").result().item() == 1006


def test_a_mask_hides_what_the_term_makes_of_a_position(device):
    x = torch.tensor([2.0, 0], device=device, requires_grad=True)
    total = reduce(x, transform="reciprocal", where=torch.tensor([True, False], device=device))
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    (second,) = torch.autograd.grad(gradient.sum(), x)
    assert (total.item(), gradient.tolist(), second.tolist()) == (0.5, [-0.25, 0], [0.25, 0])


def test_the_term_sees_the_negative_bit(device):
    x = torch.tensor([3j, 4j], device=device).conj().imag
    assert reduce(x, transform="successor").item() == -5


@precisions
def test_an_epilogue_is_applied_before_the_one_rounding(device, precision):
    x = torch.full((40, 300), 60000.0, dtype=torch.float16, device=device)
    by = Groups.from_offsets(torch.tensor([0, 40], device=device))
    for options, terms in (({}, 12000), ({"dim": 1}, 300), ({"dim": 0}, 40), ({"by": by}, 40)):
        expected = torch.tensor(math.log(60000 * terms), dtype=torch.float64).half()
        assert log_of_sum(x, precision=precision, **options).unique().tolist() == [expected.item()]


def test_derivatives_follow_from_the_entries(device):
    x, weights = (torch.rand(3, 4, dtype=torch.float64, device=device).add(1).requires_grad_() for _ in "xw")

    def function(x, weights):
        return log_of_sum(x, 1, transform="reciprocal", weights=weights)

    torch.testing.assert_close(function(x, weights), (weights / x).sum(1).log(), rtol=1e-14, atol=0)
    assert torch.autograd.gradcheck(function, (x, weights), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, weights))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, weights), function(x, weights))
