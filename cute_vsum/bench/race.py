"""One input and its contenders: checked first, then timed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch

from cute_vsum.bench import floor, timing

OURS = "cute_vsum"

Calls = dict[str, Callable[[], Any]]


class Expected(NamedTuple):
    total: torch.Tensor
    slack: torch.Tensor | float


@dataclass
class Race:
    name: str
    inputs: Sequence[torch.Tensor]  # the fresh protocol rewrites the first
    protocols: tuple[str, ...]
    calls: Calls = field(default_factory=dict)
    weighs_memory: bool = False
    may_wait: bool = False  # a contender uses up the host's head start, as by waiting for the GPU

    def enter(self, calls: Mapping[str, Callable[[], Any]], expected: Expected) -> Self:
        """Admit contenders whose results are right."""
        for name, call in calls.items():
            result = call()
            result = (result if isinstance(result, torch.Tensor) else torch.stack(result)).detach()
            error = (result.to(expected.total.dtype).reshape(expected.total.shape) - expected.total).abs()
            # Loose enough for a peer that adds in float32 and rounds to its own type.
            ulp = torch.finfo(result.dtype).eps if result.is_floating_point() or result.is_complex() else 0
            if not (error <= ulp * expected.total.abs() + expected.slack).all():
                raise SystemExit(f"{name} is wrong on {self.name}: off by up to {error.max().item():.3g}")
            self.calls[name] = call
        return self

    def run(self, repeats: int) -> Iterator[dict[str, Any]]:
        size = sum(tensor.numel() * tensor.element_size() for tensor in self.inputs)
        for protocol in self.protocols:
            row = {"case": self.name, "bytes": size, "protocol": protocol}
            times = floor.keep_fastest(self.measure(protocol, repeats))
            weighed = [name for name in self.calls if self.weighs_memory and name in times]
            peaks = {name: self.weigh(name) for name in weighed}
            yield row | {"microseconds": times} | ({"peak_bytes": peaks} if peaks else {})

    def weigh(self, name: str) -> int:
        return timing.peak_bytes(self.calls[name])

    def measure(self, protocol: str, repeats: int) -> dict[str, float]:
        return timing.measure(self.calls, protocol, self.inputs[0], repeats, self.may_wait)


def expect(tensor: torch.Tensor, dim: int | tuple[int, ...] | None = None, square: bool = False) -> Expected:
    """Sum with torch in a wide type. A total goes by chunks, to spare memory."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return Expected(tensor.sum(dim), 0)
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    totals, magnitudes = [], []
    for chunk in tensor.split(2**27) if dim is None else [tensor]:
        values = chunk.to(wide) ** 2 if square else chunk.to(wide)
        totals.append(values.sum(dim))
        magnitudes.append(values.abs().sum(dim))
    return Expected(torch.stack(totals).sum(0), 1e-5 * torch.stack(magnitudes).sum(0))
