"""What the suites share: where they run, and how a plain sum is entered in a race."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cute_vsum.api import reduce
from cute_vsum.bench import data
from cute_vsum.bench.peers import TORCH, Call, Dims, Peer, torch_sum
from cute_vsum.bench.race import OURS, Calls, Race, expect


@dataclass
class Setting:
    device: torch.device
    peers: dict[str, Peer]
    sizes: list[int] | None  # replaces the sizes of the float32 suites
    seed: int = 0  # of the random shapes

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


def sum_race(
    tensor: torch.Tensor, protocols: tuple[str, ...], calls: Calls, name: str = "", dim: Dims = None
) -> Race:
    return Race(name or f"{tensor.numel():,}", [tensor], protocols).enter(calls, expect(tensor, dim))


def against_torch(tensor: torch.Tensor, protocol: str, name: str) -> Race:
    return sum_race(tensor, (protocol,), {OURS: ours(tensor), TORCH: torch_sum(tensor)}, name)


def with_exact(tensor: torch.Tensor, protocol: str, name: str, dim: Dims) -> Race:
    own, exact = ours(tensor, dim=dim), ours(tensor, dim=dim, precision="exact")
    calls: Calls = {OURS: own, TORCH: torch_sum(tensor, dim), "exact": exact}
    return sum_race(tensor, (protocol,), calls, name, dim)
