"""Random calls with the override and without, in several threads, on streams, and cut short by exceptions."""

import contextlib
import random
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from tests import oracle

THREADS, CASES = 3, 4


def spread(index, like, dim):
    return index.view(-1, *[1] * (like.dim() - 1 - dim)).expand_as(like)


# Each takes a target, a dimension, an index and a source.
SUMS = {
    "index_add_": lambda t, d, i, s: t.index_add_(d, i, s),
    "index_add out": lambda t, d, i, s: torch.index_add(t, d, i.int(), s, out=torch.empty_like(t)),
    "scatter_add_": lambda t, d, i, s: t.scatter_add_(d, spread(i, s, d), s),
    "scatter_add of elements": lambda t, d, i, s: t.scatter_add(d, spread(i, s, d).contiguous(), s),
    "index_put_": lambda t, d, i, s: torch.ops.aten.index_put_(t, [None] * d + [i - t.shape[d]], s, True),
}
REDUCTIONS = {
    "scatter_reduce_": lambda t, d, i, s, *how, **own: t.scatter_reduce_(d, spread(i, s, d), s, *how, **own),
    "index_reduce_": lambda t, d, i, s, *how, **own: t.index_reduce_(d, i, s, *how, **own),
}


class Case(NamedTuple):
    name: str
    is_mean: bool
    includes_self: bool
    dim: int
    target: torch.Tensor  # this and the source have their rows first
    index: torch.Tensor
    source: torch.Tensor

    def run(self, device, limit=None):
        """With a `limit`, raise from the Python call of that number, and then start again."""
        target, index, source = (own.to(device, copy=True) for own in self[-3:])
        arguments = target.movedim(0, self.dim), self.dim, index, source.movedim(0, self.dim)
        try:
            with raising_after(limit):
                if self.name in SUMS:
                    result = SUMS[self.name](*arguments)
                else:
                    how = "mean" if self.is_mean else "sum"
                    result = REDUCTIONS[self.name](*arguments, how, include_self=self.includes_self)
        except Interruption:
            result = self.run(device)
            assert oracle.bits(target) in (oracle.bits(self.target), oracle.bits(result))
            return result
        return result.movedim(self.dim, 0).cpu()

    def check(self, ours, torchs, precision):
        members = defaultdict(list)
        for row, group in enumerate(self.index.tolist()):
            members[group].append(row)
        unnamed = torch.ones(len(ours), dtype=torch.bool).index_fill_(0, self.index, False)
        assert oracle.bits(ours[unnamed]) == oracle.bits(self.target[unnamed])
        for group, rows in list(members.items())[:12]:
            for column in {0, ours.shape[1] // 2, -1}:
                terms = oracle.numbers(self.source[rows, column])
                terms += [self.target[group, column].item()] * self.includes_self
                if not self.is_mean:
                    oracle.assert_sum(ours[group, column], terms, precision)
                    continue
                truth, bound = (oracle.true_sum(terms, own) / len(terms) for own in (None, "abs"))
                bound *= {"exact": 0, "high": 2.0**-46, "fast": 2.0**-17}[precision]
                assert abs(ours[group, column].item() - truth) <= bound + oracle.ulp(truth, ours.dtype)
        assert (ours.shape, ours.dtype, ours.stride()) == (torchs.shape, torchs.dtype, torchs.stride())


class Interruption(ValueError):
    pass


@contextlib.contextmanager
def raising_after(calls):
    def count(frame, event, _):
        nonlocal calls
        calls -= event == "call" and "cute_vsum" in frame.f_globals["__name__"]
        if calls < 0:
            raise Interruption

    sys.setprofile(None if calls is None else count)
    try:
        yield
    finally:
        sys.setprofile(None)


def draw(rng, dtype):
    name, width = rng.choice([*SUMS, *REDUCTIONS]), rng.choice([1, 3, 12, 128])
    rows, size = rng.choice([1, 40, 3000]), rng.choice([1, 7, 300, 13_000])
    is_mean = name == "index_reduce_" or (name in REDUCTIONS and rng.random() < 0.5)
    target, source = (oracle.random_values(count * width, dtype).view(count, width) for count in (size, rows))
    index = (size * torch.rand(rows) ** rng.choice([1, 6])).long().clamp(max=size - 1)
    if rows > 2 and rng.random() < 0.5:  # a pair that cancels, which bounds leave undecided
        index[:2], source[0] = index[2], torch.finfo(dtype).max ** 0.5
        source[1] = -source[0]
    return Case(name, is_mean, name in SUMS or rng.random() < 0.5, rng.randrange(2), target, index, source)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("precision", oracle.PRECISIONS)
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_updates_keep_the_bound_and_torchs_layout(override, device, dtype, precision):
    rng = random.Random(f"{dtype} {precision}")
    cases = [draw(rng, dtype) for _ in range(THREADS * CASES)]
    limits = [rng.choice([None, rng.randrange(60)]) for _ in cases]

    def run(case, limit):
        has_stream = device.type == "cuda" and case.dim
        with torch.cuda.stream(torch.cuda.Stream()) if has_stream else contextlib.nullcontext():
            return case.run(device, limit)

    torchs = [case.run(device) for case in cases]
    with override(precision=precision, strict=True), ThreadPoolExecutor(THREADS) as pool:
        ours = list(pool.map(run, cases, limits))
    for case, own, other in zip(cases, ours, torchs, strict=True):
        case.check(own, other, precision)
