"""The sum of many tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cute_vsum.api.arguments import as_list, listed, reduction_of
from cute_vsum.api.dispatch import run
from cute_vsum.ir import Precision, Transform
from cute_vsum.ops import tracing


def reduce_all(
    tensors: Iterable[Tensor],
    out: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    transform: Transform | None = None,
    each: bool = False,
) -> Tensor:
    """Sum every element of many tensors on one device to one total, rounded once.

    The tensors may differ in shape, strides and type; the default result type is their promoted one.
    No tensors give zero. With `each`, the result is a vector of each tensor's total. The other arguments
    are those of `reduce`. DTensors may be among them, from any meshes; the result is a plain tensor.
    """
    tensors = as_list(tensors)
    value, named, extras = tracing.of_each(transform, tensors)
    reduction = reduction_of(listed(each), dtype, precision=precision, value=value, transform=named)
    return run(reduction, tensors, out, extras)
