"""The derivatives of a sum of transformed elements, in differentiable torch operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_vsum.checks import Options


def remember(ctx: Any, tensors: Sequence[Tensor], options: Options) -> None:
    ctx.options = options
    ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in tensors]
    if options.transform is not None:
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)


def input_gradient(ctx: Any, position: int, saved: Sequence[Tensor], gradient: Tensor) -> Tensor:
    shape, dtype = ctx.inputs[position]
    if ctx.options.dim and shape and not ctx.options.keepdim:
        for dim in sorted(dim % len(shape) for dim in ctx.options.dim):
            gradient = gradient.unsqueeze(dim)
    if not dtype.is_complex:
        gradient = gradient.real
    if ctx.options.transform is None:
        return gradient.to(dtype).expand(shape)
    return _times_slope(gradient, saved[position], ctx.options.transform, gradient.dtype).to(dtype)


def tangent_term(ctx: Any, position: int, saved: Sequence[Tensor], tangent: Tensor) -> Tensor:
    """Return the tensor whose plain sum is one input's part of the result's tangent."""
    if ctx.options.transform is None:
        return tangent
    return _times_slope(tangent, saved[position], ctx.options.transform, ctx.options.dtype.to_real())


def _times_slope(factor: Tensor, tensor: Tensor, transform: str, result: torch.dtype) -> Tensor:
    # Widened like the sum itself, so that a product in range is not lost to a factor that is not.
    wide = torch.float64 if torch.float64 in (tensor.dtype, result) else torch.float32
    values = tensor.to(wide)
    return factor.to(wide) * values.sgn() if transform == "abs" else factor.to(wide) * values * 2
