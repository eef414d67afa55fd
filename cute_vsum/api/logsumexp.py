"""The logarithm of a sum of exponentials."""

import torch
from torch import Tensor

from cute_vsum.api.arguments import Dims
from cute_vsum.api.dispatch import run_one
from cute_vsum.api.groups import Groups
from cute_vsum.ir import LOGSUMEXP, Precision


def logsumexp(
    tensor: Tensor,
    out: Tensor | None = None,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    where: Tensor | None = None,
    by: Groups | None = None,
) -> Tensor:
    """Return `log(sum(exp(tensor)))` of real values, from one reading of them and with no overflow.

    No terms give -inf. "fast" is taken as "high", and "exact" is refused. The other arguments are those of
    `mean`.
    """
    return run_one(
        tensor, out, dim, keepdim, where=where, by=by, epilogue=LOGSUMEXP,
        dtype=dtype, precision=precision, default_float=torch.get_default_dtype(),
    )  # fmt: skip
