"""The front door."""

import torch
from torch import Tensor

from cute_vsum.api.arguments import Dims, operands_of
from cute_vsum.api.groups import Groups, grouping_of
from cute_vsum.ops import route
from cute_vsum.runtime.options import Precision, Strategy, Transform, dims_of


def reduce(
    tensor: Tensor,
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
) -> Tensor:
    """Sum `tensor`, on its device and the current stream, without waiting for the GPU.

    Args:
        tensor: A CUDA or CPU tensor of any strides.
        out: Where to write the result, which is then returned. One element for a total.
        dim: The dimension or dimensions to sum, as in `torch.sum`. All of them by default.
        keepdim: Keep the summed dimensions, with extent 1.
        dtype: The result type. By default that of `out`, or else the one `torch.sum` gives for the
            promoted type of the tensor and any weights.
        precision: "high" accumulates in float64 and rounds once. "fast" accumulates in float32.
            "exact" gives the correctly rounded real-number sum, the same on every device.
        strategy: How a total's thread blocks combine their sums. All but "atomic" are repeatable.
        transform: Sum absolute values or squares, taken after widening.
        where: A bool tensor that broadcasts to the input. A position where it is False adds nothing and
            gets a zero gradient, whatever it holds.
        weights: A real tensor that broadcasts to the input. It multiplies the transformed values, after
            widening.
        ignore_nan: Leave out the positions whose term is NaN, as `torch.nansum` does.
        by: Sum each group of rows along `dim`, which is 0 by default. That dimension stays, with the
            number of groups as its extent.
    """
    given = dims_of(dim), keepdim, dtype, precision, strategy, transform, ignore_nan
    if weights is None and where is None and by is None:
        return route.run(given, (tensor,), out)
    operands, with_operands = (
        operands_of(tensor, weights, where),
        (*given, weights is not None, where is not None),
    )
    if by is not None:
        return route.run_groups(with_operands, grouping_of(by), operands, out)
    return route.run(with_operands, operands, out)
