"""`sum`, `mean`, `nansum` and `dot`."""

from math import nan
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import MEAN, Along, Extras
from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import FLOATS, INEXACT, INTEGERS, described, require, require_type
from cute_vsum.runtime.checks import NAMES
from cute_vsum.support.torch_private import is_zero_tensor

_RESULTS: Final = INEXACT | INTEGERS
_INPUTS: Final = _RESULTS | {torch.bool}
# Torch converts the input to the result's type first. For these pairs that changes no value.
_LOSSLESS: Final = frozenset(
    (given, result)
    for given in _INPUTS
    for result in _RESULTS
    if torch.promote_types(given, result) == result and (given in INEXACT) == (result in INEXACT)
)

Dims: TypeAlias = list[int] | None
Dtype: TypeAlias = torch.dtype | None


def total(
    precision: str, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor | None:
    if dtype == torch.bool:
        return None
    dtype = dtype or (tensor.dtype if rules.is_inexact(tensor) else torch.int64)
    return _reduce(tensor, dim, keepdim, dtype, precision=precision)


def mean(
    precision: str, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor | None:
    dtype = dtype or tensor.dtype
    require_type(dtype, INEXACT)
    return _reduce(tensor, dim, keepdim, dtype, precision=precision, epilogue=MEAN)


def nansum(
    precision: str, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor | None:
    dtype = dtype or tensor.dtype
    if not rules.is_inexact(tensor) or dtype in INTEGERS or dtype == torch.bool:
        return None  # torch calls `sum` for integer input
    require_type(dtype, INEXACT if tensor.is_cuda else FLOATS)
    return _reduce(tensor, dim, keepdim, dtype, precision=precision, ignore_nan=True)


def dot(precision: str, tensor: Tensor, other: Tensor) -> Tensor | None:
    if not (rules.is_inexact(tensor) and tensor.numel()):
        return None
    if is_zero_tensor(tensor) or is_zero_tensor(other):
        return None  # forward mode's missing tangent, whose product even with an infinity is zero
    require_type(tensor.dtype, INEXACT)
    rules.require_alike(tensor, other)
    require(tensor.dim() == 1 and tensor.shape == other.shape, "these are not two vectors of one length")
    if not tensor.is_complex():
        reduction = described(weighted=True, precision=precision, result=NAMES[tensor.dtype])
        return runtime.run(reduction, (tensor, other))[0]
    other = other.resolve_conj()  # under a dispatch mode, torch would ignore the negative bit of its `imag`
    # Weights are real, so each part of the result is a real dot product of twice the length.
    factors = torch.stack([other.real, -other.imag, other.imag, other.real], 1).view(-1, 2, 2)
    parts = torch.view_as_real(tensor.resolve_conj())[:, None].expand_as(factors)
    reduction = described(Along((0, 2)), weighted=True, precision=precision, result=NAMES[parts.dtype])
    return torch.view_as_complex(runtime.run(reduction, (parts, factors))[0])


def _reduce(tensor: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype, **options: Any) -> Tensor | None:
    mapping = Along(rules.dims_of(tensor, dim), keepdim)
    if not tensor.numel():
        return None
    if (tensor.dtype, dtype) not in _LOSSLESS:
        require_type(tensor.dtype, _INPUTS)
        require_type(dtype, _RESULTS)
        tensor = tensor.to(dtype)
    reduction = described(mapping, result=NAMES[dtype], **options)
    return runtime.run(reduction, (tensor,), None, Extras((nan,) * reduction.epilogue.numbers))[0]
