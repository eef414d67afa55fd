"""`sum`, `mean`, `nansum` and `dot`."""

from typing import Final

import torch
from torch import Tensor

from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import FLOATS, INEXACT, INTEGERS, require, require_type
from cute_vsum.runtime import call
from cute_vsum.runtime.options import Options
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


def total(
    precision: str,
    tensor: Tensor,
    dim: list[int] | None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    if dtype == torch.bool:
        return None
    dtype = dtype or (tensor.dtype if rules.is_inexact(tensor) else torch.int64)
    return _reduce(tensor, Options(rules.dims_of(tensor, dim), keepdim, dtype, precision))


def mean(
    precision: str,
    tensor: Tensor,
    dim: list[int] | None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    dtype = dtype or tensor.dtype
    require_type(dtype, INEXACT)
    return _reduce(tensor, Options(rules.dims_of(tensor, dim), keepdim, dtype, precision, sink="mean"))


def nansum(
    precision: str,
    tensor: Tensor,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    dtype = dtype or tensor.dtype
    if not rules.is_inexact(tensor) or dtype in INTEGERS or dtype == torch.bool:
        return None  # torch calls `sum` for integer input
    require_type(dtype, INEXACT if tensor.is_cuda else FLOATS)
    return _reduce(tensor, Options(rules.dims_of(tensor, dim), keepdim, dtype, precision, ignore_nan=True))


def dot(precision: str, tensor: Tensor, other: Tensor) -> Tensor | None:
    if not (rules.is_inexact(tensor) and tensor.numel()):
        return None
    if is_zero_tensor(tensor) or is_zero_tensor(other):
        return None  # forward mode's missing tangent, whose product even with an infinity is zero
    require_type(tensor.dtype, INEXACT)
    rules.require_alike(tensor, other)
    require(tensor.dim() == 1 and tensor.shape == other.shape, "these are not two vectors of one length")
    if not tensor.is_complex():
        return call.run(Options(None, False, tensor.dtype, precision, weighted=True), (tensor, other))[0]
    other = other.resolve_conj()  # under a dispatch mode, torch would ignore the lazy sign of its `imag`
    # Weights are real, so each part of the result is a real dot product of twice the length.
    factors = torch.stack([other.real, -other.imag, other.imag, other.real], 1).view(-1, 2, 2)
    parts = torch.view_as_real(tensor.resolve_conj())[:, None].expand_as(factors)
    options = Options((0, 2), False, parts.dtype, precision, weighted=True)
    return torch.view_as_complex(call.run(options, (parts, factors))[0])


def _reduce(tensor: Tensor, options: Options) -> Tensor | None:
    if not tensor.numel():
        return None
    if (tensor.dtype, options.dtype) not in _LOSSLESS:
        assert options.dtype is not None
        require_type(tensor.dtype, _INPUTS)
        require_type(options.dtype, _RESULTS)
        tensor = tensor.to(options.dtype)
    return call.run(options, (tensor,))[0]
