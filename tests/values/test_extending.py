"""A new function in a term, or a new epilogue, is one table entry. These are made for the tests."""

import math

import pytest
import torch

from cute_vsum import Groups, reduce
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


def test_a_function_is_a_method_of_traced_values(device):
    assert reduce(torch.zeros(1001, device=device), transform=lambda a: a.successor()).item() == 1001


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
        return log_of_sum(x, 1, transform=lambda a: 1 / a.successor(), weights=weights)

    torch.testing.assert_close(function(x, weights), (weights / (x + 1)).sum(1).log(), rtol=1e-14, atol=0)
    assert torch.autograd.gradcheck(function, (x, weights), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, weights))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, weights), function(x, weights))
