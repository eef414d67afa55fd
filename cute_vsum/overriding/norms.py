"""The 1- and 2-norms, of one tensor and of each in a list."""

from math import inf
from operator import attrgetter

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.api import magnitudes
from cute_vsum.ir import Along, Listed, Mapping, Reduction, norm_of_order, resolved
from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import INEXACT, described, require, require_type
from cute_vsum.runtime.checks import NAMES
from cute_vsum.support.torch_private import foreach_abs

_UNROUNDED_ORDERS = (0, inf, -inf)  # a count, a maximum and a minimum


def norm(
    precision: str,
    tensor: Tensor,
    order: float | None = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    if order in _UNROUNDED_ORDERS or not tensor.numel():
        return None
    dims = rules.dims_of(tensor, dim)
    reduction = _norm_of(precision, tensor, 2 if order is None else order, dtype, Along(dims, keepdim))
    if tensor.dtype in (torch.float64, torch.complex128) and _has_single_terms(tensor, dims):
        return None  # torch takes their magnitudes, where our squares could overflow
    if magnitudes.are_complex(reduction, [tensor]):
        return magnitudes.run(lambda *call: runtime.run(*call)[0], reduction, [tensor], None)
    return runtime.run(
        reduction, (tensor.to(dtype or tensor.dtype).abs() if tensor.is_complex() else tensor,)
    )[0]


def foreach_norm(
    precision: str, tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor] | None:
    is_uniform = len(set(map(attrgetter("dtype", "device"), tensors))) == 1
    if order not in (1, 2) or not is_uniform or tensors[0].is_complex():
        return None  # unless the order rounds no sum, torch then calls `norm` on each tensor
    (norms,) = runtime.run(_norm_of(precision, tensors[0], order, dtype, Listed(each=True)), tensors)
    return list(foreach_abs(norms.unbind()))  # copies them together, each to a storage of its own


def _has_single_terms(tensor: Tensor, dims: tuple[int, ...] | None) -> bool:
    summed = resolved(dims, tensor.dim()) or range(tensor.dim())
    return all(tensor.shape[dim] == 1 for dim in summed)


def _norm_of(
    precision: str, tensor: Tensor, order: float, dtype: torch.dtype | None, mapping: Mapping
) -> Reduction:
    require(type(order) in (int, float) and order in (1, 2), "the order is neither 1 nor 2")
    require_type(tensor.dtype, INEXACT)
    if dtype is not None:
        is_wider = torch.promote_types(tensor.dtype, dtype) == dtype
        require(is_wider and dtype.is_complex == tensor.is_complex(), "dtype is no wider form of the input's")
    result = NAMES[(dtype or tensor.dtype).to_real()]
    value, epilogue, precision = norm_of_order(order, precision)
    return described(mapping, value=value, epilogue=epilogue, precision=precision, result=result)
