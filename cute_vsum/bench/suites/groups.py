"""Sums by index and by offsets, each into a new tensor."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from cute_vsum.api import Groups, reduce
from cute_vsum.bench import data, peers
from cute_vsum.bench.floor import floor_candidates
from cute_vsum.bench.race import OURS, Calls, Expected, Race
from cute_vsum.bench.setting import Setting
from cute_vsum.ir import Precision

# Rows, width, groups, whether some groups are hubs, and the type.
INDEXED = {
    "edges": (2**21, 128, 2**17, False, torch.float32),
    "edges with hubs": (2**21, 128, 2**17, True, torch.float32),
    "experts": (2**16, 2048, 2**13, False, torch.float32),
    "experts, bfloat16": (2**16, 2048, 2**13, False, torch.bfloat16),
    "embedding, bfloat16": (2**15, 4096, 50257, True, torch.bfloat16),
    "small graph": (2**16, 64, 2**12, False, torch.float32),
    "forces": (2**23, 3, 2**17, False, torch.float32),
    "grid": (2**24, 1, 2**20, False, torch.float32),
    "grid with hubs": (2**24, 1, 2**20, True, torch.float32),
    "histogram": (2**24, 1, 256, False, torch.float32),
}
SWEPT_WIDTHS = 1, 3, 8, 16, 32, 128
SWEPT_COUNTS = 2**16, 2**20, 7_000_000, 10**8  # of rows, and of groups
MOST_SWEPT_ELEMENTS = 2**30
# The width, groups and skew of 2**26 float32 elements.
SEGMENTED = {
    "mean length 8": (1, 2**23, False),
    "mean length 128": (1, 2**19, False),
    "mean length 4096": (1, 2**14, False),
    "16 in all": (1, 16, False),
    "65,536, skewed": (1, 2**16, True),
    "rows of 128, 16 to a segment": (128, 2**15, False),
    "rows of 128, skewed": (128, 2**15, True),
    "rows of 1024, 64 segments": (1024, 64, False),
}


def index(setting: Setting) -> Iterator[Race]:
    """`cute_vsum` and `exact` make a new `Groups` in each call."""
    for name, (rows, width, size, has_hubs, dtype) in INDEXED.items():
        rows, size = setting.scaled(rows), setting.scaled(size)
        x = data.typical(rows * width, dtype, setting.device).view(rows, width).squeeze(1)
        labels = (data.power_law_index if has_hubs else data.even_index)(rows, size, setting.device)
        kept = Groups.from_index(labels, size)
        calls: Calls = {
            OURS: partial(_with_new_groups, x, labels, size),
            "exact": partial(_with_new_groups, x, labels, size, precision="exact"),
            "reused": partial(reduce, x, by=kept),
            "exact, reused": partial(reduce, x, by=kept, precision="exact"),
        }
        yield _race(name, x, labels, size, 0, calls, _torch_routes(x, labels, size))


def sizes(setting: Setting) -> Iterator[Race]:
    """A random index, with a new `Groups` in each call. Small integers make every contender exact."""
    for width, rows, size in product(SWEPT_WIDTHS, SWEPT_COUNTS, SWEPT_COUNTS):
        if max(rows, size) * width > MOST_SWEPT_ELEMENTS:
            continue
        name, rows, size = f"{rows:,} x {width} into {size:,}", setting.scaled(rows), setting.scaled(size)
        x = torch.empty(rows, width, device=setting.device).random_(4).squeeze(1)
        labels = data.even_index(rows, size, setting.device)
        calls: Calls = {OURS: partial(_with_new_groups, x, labels, size), **_atomic_routes(x, labels, size)}
        yield Race(name, [x], ("clean",)).enter(calls, Expected(_index_add(x, labels, size), 0))


def changes(setting: Setting) -> Iterator[Race]:
    """A kept sort whose index is written unseen before each call; and the backward of a weighted sum."""
    for rows, width, size in ((2**21, 128, 2**17), (2**25, 16, 2**24)):
        name, rows, size = f"{rows:,} x {width} into {size:,}", setting.scaled(rows), setting.scaled(size)
        x = torch.empty(rows, width, device=setting.device).random_(4)
        labels = data.even_index(rows, size, setting.device)
        yield _rewritten(f"{name}, rewritten", x, labels, size)
        yield _weighted_backward(f"{name}, weighted, backward", x, labels, size)


def offsets(setting: Setting) -> Iterator[Race]:
    """Segments with random ends."""
    flat = data.typical(setting.scaled(2**26), torch.float32, setting.device)
    cub = peers.cub_segments() if flat.is_cuda else None
    for name, (width, size, is_skewed) in SEGMENTED.items():
        x, size = flat.view(-1, width).squeeze(1), setting.scaled(size)
        ends = (data.skewed_offsets if is_skewed else data.random_offsets)(len(x), size, setting.device)
        by = Groups.from_offsets(ends)
        calls: Calls = {
            OURS: partial(reduce, x, by=by),
            "exact": partial(reduce, x, by=by, precision="exact"),
        }
        others: Calls = {"segment_reduce": partial(torch.segment_reduce, x, "sum", offsets=ends, unsafe=True)}
        if cub is not None and width == 1:
            others["CUB"] = partial(cub, x, ends)
        yield _race(name, x, torch.repeat_interleave(ends.diff()), size, ends.nbytes, calls, others)


def _with_new_groups(x: Tensor, labels: Tensor, size: int, precision: Precision = "high") -> Tensor:
    return reduce(x, by=Groups.from_index(labels, size), precision=precision)


def _index_add(x: Tensor, labels: Tensor, size: int) -> Tensor:
    return x.new_zeros(size, *x.shape[1:]).index_add_(0, labels, x)


def _rewritten(name: str, x: Tensor, labels: Tensor, size: int) -> Race:
    """The first row has zeros, so the result does not depend on its group."""
    x[0], kept = 0, Groups.from_index(labels, size)

    def after_a_write(is_kept: bool) -> Tensor:
        labels.data[0].add_(1).remainder_(size)
        return reduce(x, by=kept) if is_kept else _with_new_groups(x, labels, size)

    calls: Calls = {OURS: partial(after_a_write, True), "new sort": partial(after_a_write, False)}
    return Race(name, [x], ("clean",)).enter(calls, Expected(_index_add(x, labels, size), 0))


def _weighted_backward(name: str, x: Tensor, labels: Tensor, size: int) -> Race:
    leaves = x.detach().requires_grad_(), x[:, :1].clone().requires_grad_()
    own = reduce(leaves[0], weights=leaves[1], by=Groups.from_index(labels, size))
    other, upstream = _index_add(leaves[0] * leaves[1], labels, size), torch.empty_like(own).random_(4)

    def gradient(result: Tensor) -> Tensor:
        return torch.autograd.grad(result, leaves, upstream, retain_graph=True)[1]

    calls: Calls = {OURS: partial(gradient, own), "index_add_": partial(gradient, other)}
    return Race(name, [x], ("clean",)).enter(calls, Expected(gradient(other), 0))


def _atomic_routes(x: Tensor, labels: Tensor, size: int) -> Calls:
    expanded = labels.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
    return {
        "index_add_": partial(_index_add, x, labels, size),
        "scatter_add_": lambda: x.new_zeros(size, *x.shape[1:]).scatter_add_(0, expanded, x),
    }


def _torch_routes(x: Tensor, labels: Tensor, size: int) -> Calls:
    routes = _atomic_routes(x, labels, size)
    routes["deterministic"] = peers.deterministic()(routes["index_add_"])
    if x.dim() == 1:
        routes["bincount"] = partial(torch.bincount, labels, x, size)
    else:
        backward = torch.ops.aten.embedding_dense_backward
        routes["embedding backward"] = partial(backward, x, labels, size, -1, False)
    if x.is_cuda:
        torch.compiler.reset()
        routes["compiled"] = partial(torch.compile(_index_add, dynamic=False), x, labels, size)
    return routes


def _race(name: str, x: Tensor, labels: Tensor, size: int, extra: int, own: Calls, others: Calls) -> Race:
    """The floor reads as many bytes as the input, the output and any offsets have, which are `extra`."""
    totals, magnitudes = (_index_add(values, labels, size) for values in (x.double(), x.double().abs()))
    race = Race(name, [x], ("clean",), weighs_memory=True, may_wait=True)
    race.enter(own, Expected(totals, 1e-12 * magnitudes))
    race.enter(others, Expected(totals, 16 * torch.finfo(x.dtype).eps * magnitudes))  # they add in x's type
    floor_bytes = x.nbytes + extra + totals.numel() * x.element_size()
    race.calls |= floor_candidates(torch.zeros(floor_bytes // 4, device=x.device))
    return race
