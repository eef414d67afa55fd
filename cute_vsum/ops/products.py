"""The products that gradients are made of: wide, lean, and zero where a position does not count."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from cute_vsum.ir import Along, describe
from cute_vsum.ops import operator
from cute_vsum.runtime.memory import has_storage
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.support import Tensors, torch_private

Mask = Tensor | None  # the positions that count; None leaves all

# Torch promotes none of these with a float.
UNPROMOTED = frozenset((torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64))
# A float32 cannot hold these.
TOO_WIDE = frozenset((torch.float64, torch.complex128, torch.int32, torch.int64, torch.uint32, torch.uint64))
# On a GPU. Earlier releases scale one operand first.
ADDCMUL_SCALES_LAST = torch.__version__ >= "2.11"  # it compares as a version


def is_final(tensor: Tensor) -> bool:
    """Tell whether nothing will differentiate, batch or trace what is computed from this tensor."""
    return (
        not torch.is_grad_enabled()
        and type(tensor) in torch_private.PLAIN_TYPES
        and not torch_private.is_watched()
        and has_storage(tensor)
    )


def result_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which to sum a gradient that is then converted to this one."""
    return torch.float32 if dtype in UNPROMOTED else dtype


def widened(tensor: Tensor, other: torch.dtype) -> Tensor:
    """Convert to float32 or complex64, or to 64-bit parts if the tensor or `other` needs them."""
    if tensor.dtype in TOO_WIDE or other in TOO_WIDE:
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return tensor if tensor.is_complex() else tensor.float()


def widest(tensor: Tensor) -> Tensor:
    return widened(tensor, torch.float64)


def computable(tensor: Tensor) -> Tensor:
    if tensor.dtype not in UNPROMOTED:
        return tensor
    return tensor.to(torch.float32 if tensor.is_floating_point() else torch.float64)


def safe(tensor: Tensor, counted: Mask) -> Tensor:
    """Zero what does not count, because a NaN there would reach a higher derivative even through `where`."""
    tensor = computable(tensor)
    return tensor if counted is None else torch.where(counted, tensor, 0)


def masked_product(
    factor: Tensor, others: Tensors, counted: Mask, shape: torch.Size, dtype: torch.dtype, scale: int = 1
) -> Tensor:
    """Multiply a small `factor` by tensors that may have the input's size, and round to `dtype`.

    Any `scale` goes with those tensors. It comes last, so that it overflows only if the product does.
    """
    if not others and counted is None:
        return _as(factor, dtype).expand(shape)
    # Dynamo in torch 2.8 cannot trace the rest of this line.
    is_lean = not torch.compiler.is_dynamo_compiling() and all(map(is_final, (factor, *others)))
    if others:  # torch would narrow a 0-d factor
        factor = widened(factor if factor.dim() else factor.view((1,) * len(shape)), dtype)
    is_lean = is_lean and (scale == 1 or (factor.is_cuda and ADDCMUL_SCALES_LAST))
    if not (is_lean and dtype.is_floating_point and dtype not in UNPROMOTED):
        for other in others:
            factor = factor * safe(other, counted)
        return safe(factor if scale == 1 else factor * scale, counted).to(dtype).expand(shape)

    if others:
        *firsts, last = (computable(other) for other in others)
        for other in firsts:
            factor = factor * other
        last = last.expand(shape)
        product = torch.empty_like(last, dtype=dtype)
        # On a GPU either widens, multiplies and rounds in one pass.
        if scale == 1:
            torch.mul(last, factor, out=product)
        else:
            torch.addcmul(factor.new_zeros(()), last, factor, value=scale, out=product)
        if counted is not None:
            torch.where(counted, product, product.new_zeros(()), out=product)
        return product
    # ReLU's backward is `where(counted, factor, 0)`, without the launch that makes the zero.
    gradient: Tensor = torch.ops.aten.threshold_backward.default(_as(factor, dtype), counted, 0)
    return gradient if gradient.shape == shape else gradient.expand(shape)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # sooner than `to` finds nothing to do


def summed_product(
    values: Tensor, factor: Tensor | None, counted: Mask, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    """Return `values * factor`, summed over the dimensions along which `shape` was broadcast."""
    if not (dims := broadcast_dims(shape, values.shape)):
        first, *others = [values] if factor is None else [factor, values]
        return masked_product(first, others, counted, shape, dtype)
    result = NAMES[result_type(dtype)]
    reduction = describe(Along(dims), weighted=factor is not None, masked=counted is not None, result=result)
    operands = [operand for operand in (values, factor, counted) if operand is not None]
    return operator.call(reduction, operands)[0].view(shape).to(dtype)


def broadcast_dims(shape: Sequence[int], whole: Sequence[int]) -> tuple[int, ...]:
    added = len(whole) - len(shape)
    return tuple(dim for dim in range(len(whole)) if dim < added or shape[dim - added] != whole[dim])


def both(mask: Mask, other: Tensor) -> Tensor:
    """Return the positions that two masks leave, laid out like the first."""
    return other if mask is None else mask & other


def all_of(masks: Tensors) -> Mask:
    return reduce(both, masks) if masks else None


def not_nan(values: Tensor, weights: Tensor | None) -> list[Tensor]:
    """Return where each part of the weighted values is a number."""
    parts = [values.imag, values.real] if values.is_complex() else [values]
    if weights is not None:
        parts = [widened(part, weights.dtype) * widened(weights, part.dtype) for part in parts]
    return [part == part for part in parts]
