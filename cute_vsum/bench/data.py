"""The benchmark's inputs."""

from collections.abc import Callable

import torch

TASK_SIZES = (1_638_400, 3_276_800, 6_553_600, 13_107_200, 26_214_400, 52_428_800)


def task_vector(count: int, device: torch.device) -> torch.Tensor:
    """Return vectorsum_v2's data: normal, at a random scale and offset."""
    scale, offset = torch.empty(()).uniform_(0.1, 10).item(), torch.empty(()).uniform_(-100, 100).item()
    return torch.empty(count, device=device).normal_(offset, scale)


def typical(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return zero-mean normal floats, or small integers."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(count, dtype=dtype if dtype.itemsize > 1 else None, device=device).to(dtype)
    end = 2 if dtype == torch.bool else 100
    return torch.randint(end, (count,), dtype=torch.uint8, device=device).to(dtype)


def whole_range(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return random bit patterns, but for the top exponents, where a peer's partial sums would overflow."""
    values = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)
    return values.where(values.abs() < torch.finfo(dtype).max / 2**16, 1.0)


def cancelling(
    count: int, dtype: torch.dtype, device: torch.device, length: int | None = None
) -> torch.Tensor:
    """Return rows over the whole range, whose second half is the first's negative, but for a one."""
    rows = whole_range(count, dtype, device).view(-1, length or count)
    half = rows.shape[1] // 2
    rows[:, -half:] = -rows[:, :half]
    rows[:, 0], rows[:, -half] = 1, 0
    rows[:, half:-half] = 0
    return rows.flatten()


def with_hard_rows(rows: torch.Tensor, share: float) -> torch.Tensor:
    """Return a copy in which some rows begin and end with terms of two huge sizes, which cancel."""
    hard, is_hard = rows.clone(), torch.rand(len(rows), 1, device=rows.device) < share
    hard[:, [0, 1, -2, -1]] = rows.new_tensor([2.0**100, 2.0**50, -(2.0**50), -(2.0**100)])
    return hard.where(is_hard, rows)


KINDS: dict[str, Callable[[int, torch.dtype, torch.device], torch.Tensor]] = {
    "normal": typical,
    "whole range": whole_range,
    "cancelling": cancelling,
}


def gpt2_small_sizes() -> list[int]:
    width = 768
    linears = ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width))
    block = [width] * 4 + [size for inputs, outputs in linears for size in (inputs * outputs, outputs)]
    return [50257 * width, 1024 * width, *12 * block, width, width]


def ill_conditioned(count: int, spread: int, device: torch.device) -> torch.Tensor:
    """Return float32 values: a third near one, and pairs that cancel, of sizes up to 2**spread."""
    large = torch.rand(count // 3) * 2.0 ** (torch.rand(count // 3) * spread)
    values = torch.cat([large, -large, torch.rand(count - 2 * len(large))])
    return values[torch.randperm(count)].to(device)


def even_index(count: int, size: int, device: torch.device) -> torch.Tensor:
    return torch.randint(size, (count,), device=device)


def power_law_index(count: int, size: int, device: torch.device) -> torch.Tensor:
    """Return an index whose k-th most popular group has odds in proportion to 1 / k."""
    ranks = ((size + 1) ** torch.rand(count, dtype=torch.float64, device=device)).long() - 1
    return torch.randperm(size, device=device)[ranks.clamp(max=size - 1)]


def random_offsets(count: int, size: int, device: torch.device) -> torch.Tensor:
    inner = torch.randint(count + 1, (size - 1,), device=device).sort().values
    return torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), count)])


def skewed_offsets(count: int, size: int, device: torch.device) -> torch.Tensor:
    lengths = torch.bincount(power_law_index(count, size, device), minlength=size)
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
