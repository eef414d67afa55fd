"""The variance and the standard deviation."""

from numbers import Real

import torch
from torch import Tensor

from cute_vsum.api.arguments import Dims
from cute_vsum.api.dispatch import run_one
from cute_vsum.api.groups import Groups
from cute_vsum.ir import DEVIATION, VARIANCE, Extras, Precision
from cute_vsum.support.torch_private import as_float


def var(
    tensor: Tensor,
    out: Tensor | None = None,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    correction: float = 1,
    where: Tensor | None = None,
    by: Groups | None = None,
) -> Tensor:
    """Return the variance of real values, from one reading of them. A large mean costs no accuracy.

    As in `torch.var`, the divisor is the number of positions that count, less `correction`, or else zero.
    "fast" is taken as "high", and "exact" is refused. The other arguments are those of `mean`.
    """
    return run_one(
        tensor, out, dim, keepdim, where=where, by=by, epilogue=VARIANCE, extras=_extras(correction),
        dtype=dtype, precision=precision, default_float=torch.get_default_dtype(),
    )  # fmt: skip


def std(
    tensor: Tensor,
    out: Tensor | None = None,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    correction: float = 1,
    where: Tensor | None = None,
    by: Groups | None = None,
) -> Tensor:
    """Return the root of `var`, taken before the rounding. The gradient at zero is zero."""
    return run_one(
        tensor, out, dim, keepdim, where=where, by=by, epilogue=DEVIATION, extras=_extras(correction),
        dtype=dtype, precision=precision, default_float=torch.get_default_dtype(),
    )  # fmt: skip


def _extras(correction: float) -> Extras:
    if not isinstance(correction, (int, float, Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"correction must be a real number, not {type(correction).__name__}")
    return Extras((as_float(correction),))
