"""The kernels' own walk over dense memory, run on Python's integers."""

import runpy
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cute_vsum.plan.arguments import Arguments, Data, SpanSizes
from tests.plans import meta, plan_of


@pytest.fixture(scope="module")
def dense():
    """Return a copy of `kernels.load.dense` whose DSL is plain Python and whose loads give addresses."""
    from cute_vsum.kernels.load import dense

    def read(spec, addresses, sizes, present, streaming):
        assert addresses[0] % (spec.items * sizes[0]) == 0, "a vector is not aligned"
        return [addresses[0] + item * sizes[0] for item in range(spec.items) if present]

    plain = dict.fromkeys(["Int32", "Int64", "Uint32"], int) | {"min": min, "max": max}
    plain |= {"Boolean": bool, "const_expr": bool}
    cutlass = SimpleNamespace(**plain, cute=SimpleNamespace(jit=lambda function: function, Pointer=None))
    with mock.patch.dict(sys.modules, cutlass=cutlass):
        names = runpy.run_path(dense.__file__)["peel"].__globals__
    names["vectors"] = SimpleNamespace(read=read, add_batch=lambda _, add, state, batch: sum(batch, state))
    names["where"] = lambda condition, chosen, other: chosen if condition else other
    return SimpleNamespace(**names)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.complex128], ids=str)
@pytest.mark.parametrize("workers", [1, 3, 100])
@pytest.mark.parametrize("offset", [0, 1, 7])
@pytest.mark.parametrize("length", [0, 1, 31, 129, 2048, 8191, 8193, 40_001])
def test_every_element_is_read_once(dense, dtype, workers, offset, length):
    ((spec, tile, _),) = plan_of(meta(length, dtype)).steps
    start = 4096 + offset * dtype.itemsize
    given = Arguments(
        tile._replace(most_workers=workers),
        0,
        0,
        Data((start,), 0, (), (), (), ()),
        (),
        SpanSizes(length),
        (),
    )
    grid, span, _ = dense.describe_span(spec, given)
    seen = Counter()
    for block in range(grid.splits):
        with mock.patch("cutlass.cute.arch.thread_idx", return_value=(0,)):
            place, share = dense.locate_in_span(spec, span, block)
        for thread in range(grid.threads):
            own = place._replace(thread=thread, member=thread)
            seen.update(
                dense.add_share(spec, lambda _, state, vectors: sum(vectors, state), [], share, own, 0)
            )
    assert seen == Counter(range(start, start + length * dtype.itemsize, dtype.itemsize))
