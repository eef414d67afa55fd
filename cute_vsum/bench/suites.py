"""What is raced. Each suite yields its races one at a time, so that only one input is in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch

from cute_vsum.api import reduce, reduce_all
from cute_vsum.bench import data
from cute_vsum.bench.floor import floor_candidates
from cute_vsum.bench.peers import TORCH, Call, Peer, torch_sum
from cute_vsum.bench.race import OURS, Expected, Race, expect
from cute_vsum.bench.timing import DEVICE_PROTOCOLS
from cute_vsum.checks import DTYPES

LARGE_BYTES = 200 * 2**20


@dataclass
class Setting:
    device: torch.device
    peers: dict[str, Peer]
    sizes: list[int] | None  # replaces the sizes of the float32 suites

    def scaled(self, count: int) -> int:
        """Without a GPU the results are only checked, and small inputs do for that."""
        return count if self.device.type == "cuda" else max(count >> 10, 1)

    def vectors(self, sizes: tuple[int, ...]) -> Iterator[torch.Tensor]:
        for count in self.sizes or dict.fromkeys(map(self.scaled, sizes)):
            # The vector, and the float64 chunks of its reference.
            if self.device.type == "cuda" and 4 * count + 2**32 > torch.cuda.mem_get_info()[1]:
                print(f"skipped {count:,} elements: the card has too little memory")
            else:
                yield data.task_vector(count, self.device)


def ours(tensor: torch.Tensor, **options: Any) -> Call:
    return partial(reduce, tensor, reduce(tensor, **options), **options)


def _race(
    tensor: torch.Tensor,
    protocols: tuple[str, ...],
    calls: dict[str, Call],
    name: str = "",
    dim: int | None = None,
) -> Race:
    race = Race(name or f"{tensor.numel():,}", tensor, tensor.numel() * tensor.element_size(), protocols)
    expected = expect(tensor, dim)
    for contender, call in calls.items():
        race.enter(contender, call, expected)
    return race


def _against_torch(tensor: torch.Tensor, protocol: str, name: str, **options: Any) -> Race:
    return _race(tensor, (protocol,), {OURS: ours(tensor, **options), TORCH: torch_sum(tensor)}, name)


def main(setting: Setting) -> Iterator[Race]:
    """The default call on float32 vectors, against every peer and the floor."""
    for x in setting.vectors((*data.TASK_SIZES, 2**30)):
        race = _race(
            x, DEVICE_PROTOCOLS, {OURS: ours(x)} | {name: peer(x) for name, peer in setting.peers.items()}
        )
        race.enter("misaligned", ours(x[1:]), expect(x[1:]))
        race.calls |= floor_candidates(x)
        yield race


def host(setting: Setting) -> Iterator[Race]:
    """The host's time for one small call."""
    x = data.task_vector(4096, setting.device)
    yield _against_torch(x, "host", "with out")
    yield _race(x, ("host",), {OURS: lambda: reduce(x), TORCH: lambda: x.sum()}, "without out")


def strategies(setting: Setting) -> Iterator[Race]:
    """Each way to finish, and float32 accumulation."""
    for x in setting.vectors(data.TASK_SIZES):
        calls = {name: ours(x, strategy=name) for name in ("two_pass", "atomic")}
        yield _race(
            x, ("dirty",), {OURS: ours(x), **calls, "fast": ours(x, precision="fast"), TORCH: torch_sum(x)}
        )


def dtypes(setting: Setting) -> Iterator[Race]:
    """200 MiB of each type."""
    for name, dtype in DTYPES.items():
        x = data.typical(setting.scaled(LARGE_BYTES) // dtype.itemsize, dtype, setting.device)
        # torch sums float8 only by way of a wider type.
        peer = partial(x.sum, dtype=torch.float32) if name.startswith("float8") else torch_sum(x)
        yield _race(x, ("clean",), {OURS: ours(x), TORCH: peer}, name)


def views(setting: Setting) -> Iterator[Race]:
    """Views of 200 MiB of float32, and transforms."""
    x = data.task_vector(setting.scaled(LARGE_BYTES) // 4, setting.device)
    matrix = x.view(-1, 5120)
    race = _against_torch(matrix, "clean", "contiguous")
    race.enter("transposed", ours(matrix.t()), expect(x))
    race.enter("square", ours(x, transform="square"), expect(x, square=True))
    yield race
    yield _against_torch(x[::2], "clean", "x[::2]")
    yield _against_torch(matrix[:, :-1], "clean", "x[:, :-1]")


def exact(setting: Setting) -> Iterator[Race]:
    """precision="exact" on easy and hard data."""
    for x in setting.vectors(data.TASK_SIZES):
        yield _against_torch(x, "dirty", f"float32 {len(x):,}", precision="exact")
    for name, make in (
        ("float32", data.typical), ("bfloat16", data.typical), ("float32", data.whole_range),
        ("float64", data.typical), ("float64", data.whole_range),
    ):  # fmt: skip
        x = make(
            setting.scaled(data.TASK_SIZES[-2 if name == "float64" else -1]), DTYPES[name], setting.device
        )
        kind = "normal" if make is data.typical else "whole range"
        yield _against_torch(x, "dirty", f"{name} {len(x):,} {kind}", precision="exact")


def dims(setting: Setting) -> Iterator[Race]:
    """Sums along one dimension of 2**26 elements."""
    count = setting.scaled(2**26)
    cases: list[tuple[tuple[int, ...], int]] = [
        ((count // columns, columns), dim)
        for columns in (4, 32, 1024, 32768, 2**22)
        if columns < count
        for dim in (0, 1)
    ]
    for name in ("float32", "bfloat16"):
        flat = data.typical(count, DTYPES[name], setting.device)
        for shape, dim in [*cases, ((64, count >> 16, 1024), 1)]:
            x = flat.view(shape)
            calls = {
                OURS: ours(x, dim=dim),
                TORCH: torch_sum(x, dim),
                "exact": ours(x, dim=dim, precision="exact"),
            }
            yield _race(x, ("clean",), calls, f"{name} {shape} dim={dim}", dim)


def norms(setting: Setting) -> Iterator[Race]:
    """The global gradient norm, in wall time."""
    for name, sizes in (
        ("GPT-2 small", [setting.scaled(prod(shape)) for shape in data.gpt2_small_shapes()]),
        ("2500 small tensors", torch.randint(16, 4096, (2500,)).tolist()),
    ):
        gradients = [torch.randn(size, device=setting.device) for size in sizes]
        norm = expect(torch.cat(gradients), square=True).total.sqrt()
        race = Race(name, gradients[0], 4 * sum(sizes), ("wall",))
        race.enter(OURS, partial(_norm, gradients), Expected(norm, 1e-9 * norm))
        race.enter(
            "get_total_norm", partial(torch.nn.utils.get_total_norm, gradients), Expected(norm, 1e-4 * norm)
        )
        yield race


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    return reduce_all(gradients, transform="square", dtype=torch.float64).sqrt()


def sweep(setting: Setting) -> Iterator[Race]:
    """Powers of two from 1 to 2**32, and an odd size between each two. All peers run from 2**20 to 2**30."""
    sizes = {size for power in range(33) for size in (2**power, 3 * 2**power // 2 | 1) if size <= 2**32}
    for x in setting.vectors(tuple(sorted(sizes))):
        peers = setting.peers if 2**20 <= len(x) <= 2**30 else {TORCH: torch_sum}
        yield _race(x, DEVICE_PROTOCOLS, {OURS: ours(x)} | {name: peer(x) for name, peer in peers.items()})


SUITES: dict[str, Callable[[Setting], Iterator[Race]]] = {
    suite.__name__: suite for suite in (main, host, strategies, dtypes, views, exact, dims, norms, sweep)
}
