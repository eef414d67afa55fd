"""Combines rows into a tensor by index, in place. Rows that no index names are not written."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd, nan
from typing import NamedTuple

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import MEAN, ROUND, Extras, Grouped, Reduction, describe
from cute_vsum.overriding.rules import Attempt
from cute_vsum.runtime.kept_sorts import sorts_of


class Update(NamedTuple):
    is_mean: bool = False
    includes_self: bool = True  # or else a row that is named is replaced
    negatives: str = "refused"  # as in `Grouped`


ADD = Update()


def update_rows(
    attempt: Attempt, target: Tensor, dim: int, index: Tensor, source: Tensor, how: Update = ADD
) -> None:
    """Combine `source`'s row i along `dim` into `target`'s row `index[i]`."""
    extras = Extras((nan,) * how.is_mean, target.shape[dim], sorts_of(index), attempt.commit)
    runtime.run(_reduction_of(how, dim, attempt.precision), (source, index), target, extras)


def update_at(
    attempt: Attempt,
    target: Tensor,
    positions: dict[int, Tensor | None],
    source: Tensor,
    how: Update = ADD,
) -> None:
    """As `update_rows`, with positions along several dimensions. They broadcast to `source`'s first ones.

    None stands for each position in turn along that dimension, where there is one of these for each.
    """
    # The rows are those of a view that reaches every named one, whatever the strides.
    dims, strides = list(positions), target.stride()
    others = [dim for dim in range(target.dim()) if dim not in positions]
    step = gcd(*(strides[dim] for dim in dims if target.shape[dim] > 1)) or 1
    size = 1 + sum((target.shape[dim] - 1) * strides[dim] for dim in dims) // step
    rows = target.as_strided(
        [size, *(target.shape[dim] for dim in others)], [step, *(strides[dim] for dim in others)]
    )

    shape = source.shape[: source.dim() - len(others)]
    scales = [strides[dim] // step for dim in dims]
    index = _joined(
        list(positions.values()), [target.shape[dim] for dim in dims], scales, shape, target.device
    )
    extras = Extras((nan,) * how.is_mean, size, None, attempt.commit)  # this index will not come again
    tensors = source.reshape(len(index), *rows.shape[1:]), index
    runtime.run(_reduction_of(how, 0, attempt.precision), tensors, rows, extras)


def _joined(
    positions: Sequence[Tensor | None],
    extents: list[int],
    scales: list[int],
    shape: torch.Size,
    device: torch.device,
) -> Tensor:
    """Return the scaled sum of the positions as a vector, or -1 where one of them is out of range."""
    joined, outside = torch.zeros((), dtype=torch.int64, device=device), []
    for place, (position, scale) in enumerate(zip(positions, scales, strict=True)):
        if position is None:
            steps = torch.arange(shape[place], device=device).view(-1, *[1] * (len(shape) - place - 1))
            joined = joined.add(steps, alpha=scale)
    for position, extent, scale in zip(positions, extents, scales, strict=True):
        if position is not None:
            inside = position.long().clamp(0, extent - 1)
            outside.append(inside != position)
            joined = joined.add(inside, alpha=scale)
    for is_outside in outside:
        joined.masked_fill_(is_outside, -1)
    return joined.expand(shape).reshape(-1)


@lru_cache(256)
def _reduction_of(how: Update, dim: int, precision: str) -> Reduction:
    mapping = Grouped((dim,), negatives=how.negatives, skips_empty=True)
    return describe(
        mapping, initial=how.includes_self, epilogue=MEAN if how.is_mean else ROUND, precision=precision
    )
