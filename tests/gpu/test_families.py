"""Small runs of every kernel family. `make sanitize` runs this file under compute-sanitizer."""

import pytest
import torch

from cute_vsum import ExactSum, reduce, reduce_all
from tests.families import FAMILIES
from tests.oracle import small_integers

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    shape, dtype, options, view = FAMILIES[name]
    values = small_integers(*shape)
    expected = values[view].long().pow(2 if "transform" in options else 1).sum(options.get("dim"))
    x = values.to(dtype).cuda()[view]
    for _ in range(2):  # the second call needs the scratch that the first left
        assert reduce(x, **options).tolist() == expected.tolist()


def test_relayed_partials():
    assert reduce(torch.ones(2**25 + 2**13, dtype=torch.int32, device="cuda")).item() == 2**25 + 2**13


@pytest.mark.parametrize("precision", ["high", "exact"])
def test_table(precision):
    values = [small_integers(size) for size in (1, 33, 9001, 4096, 70_001)]
    assert (
        reduce_all([x.cuda() for x in values], precision=precision).item() == torch.cat(values).sum().item()
    )


def test_state():
    values = small_integers(70_001)
    x = values.cuda()
    assert ExactSum("cuda").add(x, x.double()[:9:2]).result().item() == values.sum() + values[:9:2].sum()
