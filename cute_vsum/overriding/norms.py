"""The 1- and 2-norms, of one tensor and of each in a list."""

from math import inf
from operator import attrgetter

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.api import magnitudes
from cute_vsum.ir import Along, Listed, Mapping, Reduction, norm_of_order, resolved
from cute_vsum.ir.reduction import described
from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import INEXACT, NO_SUM, Attempt, Reason
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.support.torch_private import foreach_abs

_UNROUNDED_ORDERS = (0, inf, -inf)  # a count, a maximum and a minimum


def why_not_norm(
    precision: str,
    tensor: Tensor,
    order: float | None = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Reason:
    if order in _UNROUNDED_ORDERS or not tensor.numel():
        return NO_SUM
    order = 2 if order is None else order
    if reason := rules.why_not_dims(tensor, dim) or _why_not_order(tensor, order, dtype):
        return reason
    if tensor.dtype in (torch.float64, torch.complex128) and _has_single_terms(tensor, dim):
        return NO_SUM  # torch takes their magnitudes, where our squares could overflow
    return rules.why_not_products(precision, tensor) if order == 2 else None


def norm(
    attempt: Attempt,
    tensor: Tensor,
    order: float | None = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    reduction = _norm_of(attempt, tensor, order or 2, dtype, Along(tuple(dim) if dim else None, keepdim))
    if magnitudes.are_complex(reduction, [tensor]):
        return magnitudes.run(lambda *call: runtime.run(*call)[0], reduction, [tensor], None)
    terms = tensor.to(dtype or tensor.dtype).abs() if tensor.is_complex() else tensor
    return runtime.run(reduction, (terms,))[0]


def why_not_foreach_norm(
    precision: str, tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> Reason:
    is_uniform = len(set(map(attrgetter("dtype", "device"), tensors))) == 1
    if order not in (1, 2) or not is_uniform or tensors[0].is_complex():
        return NO_SUM  # unless the order rounds none, torch then calls `norm` on each tensor
    if sum(map(Tensor.numel, tensors)) > rules.MOST_TERMS:
        return "there are too many elements"
    reason = _why_not_order(tensors[0], order, dtype)
    return reason or (rules.why_not_products(precision, tensors[0]) if order == 2 else None)


def foreach_norm(
    attempt: Attempt, tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    (norms,) = runtime.run(_norm_of(attempt, tensors[0], order, dtype, Listed(each=True)), tensors)
    return list(foreach_abs(norms.unbind()))  # copies them together, each to a storage of its own


def result_type(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    return (dtype or tensor.dtype).to_real()


def _has_single_terms(tensor: Tensor, dim: list[int] | None) -> bool:
    summed = resolved(tuple(dim or ()), tensor.dim()) or range(tensor.dim())
    return all(tensor.shape[own] == 1 for own in summed)


def _why_not_order(tensor: Tensor, order: float, dtype: torch.dtype | None) -> Reason:
    if type(order) not in (int, float) or order not in (1, 2):
        return "the order is neither 1 nor 2"
    if (reason := rules.why_not_terms(tensor, INEXACT)) or dtype is None:
        return reason
    is_wider = dtype in INEXACT and torch.promote_types(tensor.dtype, dtype) == dtype
    is_alike = dtype.is_complex == tensor.is_complex()
    return None if is_wider and is_alike else "dtype is no wider form of the input's"


def _norm_of(
    attempt: Attempt, tensor: Tensor, order: float, dtype: torch.dtype | None, mapping: Mapping
) -> Reduction:
    value, epilogue, precision = norm_of_order(order, attempt.precision)
    return described(
        mapping, value=value, epilogue=epilogue, precision=precision, result=NAMES[result_type(tensor, dtype)]
    )
