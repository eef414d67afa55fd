"""Sums of weighted rows. A resampling reads a few *taps* for each output; its gradient gives them back."""

from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import INPUT, Along, Extras, Grouped, Mapping, Reduction
from cute_vsum.ir.formulas import formula_of
from cute_vsum.ir.reduction import assembled
from cute_vsum.overriding.rules import Attempt, why_not_products
from cute_vsum.runtime.torch_types import NAMES


class Taps(NamedTuple):
    """Output i sums over k `weights[i, k]` times the input's row `rows[i, k]`, unless that is -1."""

    rows: Tensor
    weights: Tensor

    def outputs(self) -> Tensor:
        """Return the output of each tap."""
        count, width = self.rows.shape
        return torch.arange(count, device=self.rows.device).repeat_interleave(width)


def spread(attempt: Attempt, gradient: Tensor, dim: int, taps: Taps, out: Tensor) -> Tensor:
    """Write the input's gradient. `dim` counts from the end."""
    weights = taps.weights.reshape(taps.rows.numel(), *[1] * (-1 - dim))
    reduction = products(attempt, weights, Grouped((dim,)), out.dtype, (0, None), dim)
    tensors = gradient, weights, taps.outputs(), taps.rows.flatten()
    return runtime.run(reduction, tensors, out, Extras(size=out.shape[dim]))[0]


def gradient_of_weights(attempt: Attempt, gradient: Tensor, rows: Tensor, taps: Taps) -> Tensor:
    """Take matrices: the outputs' gradient and the input."""
    reduction = products(attempt, gradient, Along((1,)), taps.weights.dtype, (0, 1), -2)
    tensors = rows, gradient, taps.rows.flatten(), taps.outputs()
    return runtime.run(reduction, tensors, None, Extras())[0].view_as(taps.weights)


def products(
    attempt: Attempt,
    weights: Tensor,
    mapping: Mapping,
    result: torch.dtype,
    through: tuple[int | None, ...],
    dim: int = 0,
) -> Reduction:
    """Describe a sum of values times weights, and then any mask. `through` is as in `assembled`."""
    is_rounded = why_not_products(attempt.precision, weights) is not None
    return _products(mapping, is_rounded, dim, through, attempt.precision, NAMES[result])


@lru_cache(256)
def _products(
    mapping: Mapping, is_rounded: bool, dim: int, through: tuple[Any, ...], *options: str
) -> Reduction:
    value = formula_of(mul, 2, 0) if is_rounded else INPUT
    return assembled(
        mapping, value, not is_rounded, dim, through, ("skipped",) * len({*through} - {None}), *options
    )


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
