"""Totals of one tensor, in device time."""

from collections.abc import Iterator
from functools import partial

import torch

from cute_vsum.bench import data
from cute_vsum.bench.floor import floor_candidates
from cute_vsum.bench.peers import TORCH, Peer, torch_sum
from cute_vsum.bench.race import OURS, Race, expect
from cute_vsum.bench.setting import Setting, against_torch, ours, sum_race, with_exact
from cute_vsum.bench.timing import DEVICE_PROTOCOLS
from cute_vsum.runtime.torch_types import DTYPES

LARGE_BYTES = 200 * 2**20


def main(setting: Setting) -> Iterator[Race]:
    """The default call on float32 vectors, against every peer and the floor."""
    for x in setting.vectors((*data.TASK_SIZES, 2**30)):
        race = _with_peers(x, setting.peers).enter({"misaligned": ours(x[1:])}, expect(x[1:]))
        race.calls |= floor_candidates(x)
        yield race


def strategies(setting: Setting) -> Iterator[Race]:
    """Each way to finish, and float32 accumulation."""
    for x in setting.vectors(data.TASK_SIZES):
        calls = {OURS: ours(x)} | {name: ours(x, strategy=name) for name in ("two_pass", "atomic")}
        yield sum_race(x, ("dirty",), calls | {"fast": ours(x, precision="fast"), TORCH: torch_sum(x)})


def dtypes(setting: Setting) -> Iterator[Race]:
    """200 MiB of each type."""
    for name, dtype in DTYPES.items():
        x = data.typical(setting.scaled(LARGE_BYTES) // dtype.itemsize, dtype, setting.device)
        # torch sums float8 only by way of a wider type.
        peer = partial(x.sum, dtype=torch.float32) if name.startswith("float8") else torch_sum(x)
        yield sum_race(x, ("clean",), {OURS: ours(x), TORCH: peer}, name)


def views(setting: Setting) -> Iterator[Race]:
    """Views of 200 MiB of float32, and transforms."""
    x = data.task_vector(setting.scaled(LARGE_BYTES) // 4, setting.device)
    matrix = x.view(-1, 5120)
    race = against_torch(matrix, "clean", "contiguous").enter({"transposed": ours(matrix.t())}, expect(x))
    yield race.enter({"square": ours(x, transform="square")}, expect(x, square=True))
    yield against_torch(x[::2], "clean", "x[::2]")
    yield against_torch(matrix[:, :-1], "clean", "x[:, :-1]")


def exact(setting: Setting) -> Iterator[Race]:
    """Exact totals of ordinary and hostile data."""
    for x in setting.vectors(data.TASK_SIZES):
        yield with_exact(x, "dirty", f"float32 {len(x):,}", None)
    small, half, large = (setting.scaled(data.TASK_SIZES[place]) for place in (0, -2, -1))
    cases = [("float32", count) for count in (setting.scaled(2**17), small, large)]
    for name, count in (*cases, ("bfloat16", large), ("float64", half)):
        for kind, make in data.KINDS.items():
            x = make(count, DTYPES[name], setting.device)
            yield with_exact(x, "dirty", f"{name} {count:,} {kind}", None)


def sweep(setting: Setting) -> Iterator[Race]:
    """Powers of two from 1 to 2**32, and an odd size between each two. All peers run from 2**20 to 2**30."""
    sizes = {size for power in range(33) for size in (2**power, 3 * 2**power // 2 | 1) if size <= 2**32}
    for x in setting.vectors(tuple(sorted(sizes))):
        yield _with_peers(x, setting.peers if 2**20 <= len(x) <= 2**30 else {TORCH: torch_sum})


def _with_peers(x: torch.Tensor, peers: dict[str, Peer]) -> Race:
    return sum_race(x, DEVICE_PROTOCOLS, {OURS: ours(x)} | {name: peer(x) for name, peer in peers.items()})
