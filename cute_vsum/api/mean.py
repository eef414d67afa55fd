"""The mean."""

from math import nan
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.api.arguments import Dims
from cute_vsum.api.dispatch import run_one
from cute_vsum.api.groups import Groups
from cute_vsum.api.inputs import Inputs
from cute_vsum.ir import MEAN, Extras, Precision, Transform
from cute_vsum.support.torch_private import as_float

NAN_IF_EMPTY = Extras((nan,))


def mean(
    tensor: Inputs,
    out: Tensor | None = None,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    transform: Transform | None = None,
    where: Tensor | None = None,
    weights: Tensor | None = None,
    ignore_nan: bool = False,
    by: Groups | None = None,
    empty: float = nan,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Divide a sum by the number of positions that count, or by their weights' sum, and only then round.

    An output whose divisor is zero gets `empty`, and a zero gradient. Integers give torch's default float
    type, and an integer `dtype` is refused. The other arguments are those of `reduce`.
    """
    if not isinstance(empty, (float, int, Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"empty must be a real number, not {type(empty).__name__}")
    extras = NAN_IF_EMPTY if empty is nan else Extras((as_float(empty),))
    return run_one(
        tensor, out, dim, keepdim, where=where, weights=weights, by=by, epilogue=MEAN, extras=extras,
        dtype=dtype, precision=precision, transform=transform, ignore_nan=ignore_nan,
        default_float=torch.get_default_dtype(), group=group,
    )  # fmt: skip
