"""`sum`, `mean`, `nansum` and `dot`."""

from functools import lru_cache
from math import nan
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import MEAN, ROUND, Along, Epilogue, Extras, Reduction, describe
from cute_vsum.ir.reduction import described
from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import INEXACT, INTEGERS, NO_SUM, Attempt, Reason
from cute_vsum.runtime.torch_types import FLOATS, NAMES
from cute_vsum.support.torch_private import is_zero_tensor

_RESULTS: Final = INEXACT | INTEGERS
_INPUTS: Final = _RESULTS | {torch.bool}
# Torch converts the input to the result's type first. For these pairs that changes no value.
# A type that `promote_types` refuses must stay out.
_LOSSLESS: Final = frozenset(
    (given, result)
    for given in _INPUTS
    for result in _RESULTS
    if torch.promote_types(given, result) == result and (given in INEXACT) == (result in INEXACT)
)

Dims: TypeAlias = list[int] | None
Dtype: TypeAlias = torch.dtype | None


def why_not_sum(
    precision: str, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Reason:
    return NO_SUM if dtype is torch.bool else _why_not_reduce(tensor, dim, dtype or torch.int64, _RESULTS)


def total(
    attempt: Attempt, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor:
    return _reduce(
        attempt, tensor, dim, keepdim, dtype or (tensor.dtype if tensor.dtype in INEXACT else torch.int64)
    )


def why_not_mean(
    precision: str, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Reason:
    return _why_not_reduce(tensor, dim, dtype or tensor.dtype, INEXACT)


def mean(
    attempt: Attempt, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor:
    return _reduce(attempt, tensor, dim, keepdim, dtype or tensor.dtype, MEAN)


def why_not_nansum(
    precision: str, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Reason:
    if not rules.is_inexact(tensor) or dtype in INTEGERS or dtype is torch.bool:
        return NO_SUM  # torch calls `sum` for integer input
    return _why_not_reduce(tensor, dim, dtype or tensor.dtype, INEXACT if tensor.is_cuda else FLOATS)


def nansum(
    attempt: Attempt, tensor: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor:
    return _reduce(attempt, tensor, dim, keepdim, dtype or tensor.dtype, ignore_nan=True)


def why_not_dot(precision: str, tensor: Tensor, other: Tensor) -> Reason:
    if not (rules.is_inexact(tensor) and tensor.numel()):
        return NO_SUM
    if is_zero_tensor(tensor) or is_zero_tensor(other):
        return NO_SUM  # forward mode's missing tangent, whose product even with an infinity is zero
    if tensor.dim() != 1 or tensor.shape != other.shape:
        return "these are not two vectors of one length"
    reason = rules.why_not_terms(tensor, INEXACT) or rules.why_not_alike(tensor, other)
    return reason or rules.why_not_products(precision, tensor)


def dot(attempt: Attempt, tensor: Tensor, other: Tensor) -> Tensor:
    if not tensor.is_complex():
        return runtime.run(described(weighted=True, precision=attempt.precision), (tensor, other))[0]
    other = other.resolve_conj()  # under a dispatch mode, torch would ignore the negative bit of its `imag`
    # Weights are real, so each part of the result is a real dot product of twice the length.
    factors = torch.stack([other.real, -other.imag, other.imag, other.real], 1).view(-1, 2, 2)
    parts = torch.view_as_real(tensor.resolve_conj())[:, None].expand_as(factors)
    reduction = described(Along((0, 2)), weighted=True, precision=attempt.precision)
    return torch.view_as_complex(runtime.run(reduction, (parts, factors))[0])


def _why_not_reduce(tensor: Tensor, dim: Dims, dtype: torch.dtype, results: frozenset[torch.dtype]) -> Reason:
    if not tensor.numel():
        return NO_SUM
    if dtype not in results:
        return f"the type is {dtype}"
    return rules.why_not_terms(tensor, _INPUTS) or rules.why_not_dims(tensor, dim)


def _reduce(
    attempt: Attempt,
    tensor: Tensor,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype,
    epilogue: Epilogue = ROUND,
    ignore_nan: bool = False,
) -> Tensor:
    if (tensor.dtype, dtype) not in _LOSSLESS:
        tensor = tensor.to(dtype)
    reduction, extras = _call_of(
        tuple(dim) if dim else None, keepdim, dtype, epilogue, ignore_nan, attempt.precision
    )
    return runtime.run(reduction, (tensor,), None, extras)[0]


@lru_cache(1024)
def _call_of(
    dims: Any, keepdim: bool, dtype: torch.dtype, epilogue: Epilogue, ignore_nan: bool, precision: str
) -> tuple[Reduction, Extras]:
    mapping, result = Along(dims, keepdim), NAMES[dtype]
    reduction = describe(
        mapping, ignore_nan=ignore_nan, epilogue=epilogue, precision=precision, result=result
    )
    return reduction, Extras((nan,) * epilogue.numbers)
