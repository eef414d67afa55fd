"""The front door."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.api.arguments import Dims, key_of
from cute_vsum.api.dispatch import run_one, run_prepared
from cute_vsum.api.groups import Groups
from cute_vsum.api.inputs import Inputs
from cute_vsum.ir import NO_EXTRAS, Precision, Strategy, Transform
from cute_vsum.runtime import find


def reduce(
    tensor: Inputs,
    out: Tensor | None = None,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    strategy: Strategy = "auto",
    transform: Transform | None = None,
    where: Tensor | None = None,
    weights: Tensor | None = None,
    ignore_nan: bool = False,
    by: Groups | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Sum `tensor`, on its device and the current stream, without waiting for the GPU.

    Args:
        tensor: A CUDA or CPU tensor of any strides. With a function as `transform`, it may be a tuple of up
            to eight, which broadcast.
        out: Where to write the result, which is then returned. One element for a total.
        dim: The dimension or dimensions to sum, as in `torch.sum`. All of them by default.
        keepdim: Keep the summed dimensions, with extent 1.
        dtype: The result type. By default that of `out`, or else the one `torch.sum` gives for the
            promoted type of the tensor and any weights.
        precision: "high" accumulates in float64 and rounds once. "fast" accumulates in float32.
            "exact" gives the correctly rounded real-number sum, the same on every device.
        strategy: How a total's thread blocks combine their sums. All but "atomic" are repeatable.
        transform: "abs" or "square", taken after widening; or a function of one element of each input, in
            torch's pointwise operations. That runs inside the sum, in float32 unless an input is float64.
        where: A bool tensor that broadcasts to the input. A position where it is False adds nothing and
            gets a zero gradient, whatever it holds.
        weights: A real tensor that broadcasts to the input. It multiplies the transformed values, after
            widening.
        ignore_nan: Leave out the positions whose term is NaN, as `torch.nansum` does.
        by: Sum each group of rows along `dim`, which is 0 by default. That dimension stays, with the
            number of groups as its extent.
        group: Also take in the tensors of this process group's other ranks, which may differ in the extents
            that are summed, and be empty. Every rank gets the result. Backward gives a rank's own tensors
            their derivative times that rank's gradient of the result, and exchanges nothing.
    """
    key = None
    # The commonest call looks itself up, to save time.
    is_plain = weights is None and where is None and by is None and group is None
    if is_plain and (transform is None or not callable(transform)):
        if (dim is not None and type(dim) is not int) or keepdim is not False or ignore_nan is not False:
            dim = key_of(dim, keepdim, ignore_nan)
        key = dim, keepdim, dtype, precision, strategy, transform, ignore_nan
        own: Any = (tensor,)
        if call := find(key, own, out, None):
            return run_prepared(call, own, out, NO_EXTRAS) if call.requires_grad else call.run(own, out)[0]
    return run_one(
        tensor, out, dim, keepdim, where=where, weights=weights, by=by, group=group, key=key,
        dtype=dtype, precision=precision, strategy=strategy, transform=transform, ignore_nan=ignore_nan,
    )  # fmt: skip
