"""The mean."""

from math import nan
from numbers import Real

import torch
from torch import Tensor

from cute_vsum.api.arguments import Dims, operands_of
from cute_vsum.api.groups import Groups, grouping_of
from cute_vsum.ops import route
from cute_vsum.runtime.options import Precision, dims_of


def mean(
    tensor: Tensor,
    out: Tensor | None = None,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    where: Tensor | None = None,
    weights: Tensor | None = None,
    ignore_nan: bool = False,
    by: Groups | None = None,
    empty: float = nan,
) -> Tensor:
    """Divide a sum by the number of positions that count, or by their weights' sum, and only then round.

    An output whose divisor is zero gets `empty`, and a zero gradient. Integers give torch's default float
    type. The other arguments are those of `reduce`.
    """
    fill = None if empty is nan else _checked_empty(empty)
    term = None, ignore_nan, weights is not None, where is not None
    given = dims_of(dim), keepdim, dtype, precision, "auto", *term, "mean", fill, torch.get_default_dtype()
    operands = operands_of(tensor, weights, where)
    return (
        route.run(given, operands, out)
        if by is None
        else route.run_groups(given, grouping_of(by), operands, out)
    )


def _checked_empty(empty: float) -> float | None:
    if not isinstance(empty, (float, int, Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"empty must be a real number, not {type(empty).__name__}")
    return float(empty) + 0.0 if empty == empty else None  # as a key, -0.0 equals 0.0
