"""The 1- and 2-norms, of one tensor and of each in a list."""

from math import inf
from operator import attrgetter

import torch
from torch import Tensor

from cute_vsum.ir.terms import NORMS
from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import INEXACT, require, require_type
from cute_vsum.runtime import call, checks, lists
from cute_vsum.runtime.options import Options, term_of_norm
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
    options = _options(precision, tensor, 2 if order is None else order, dtype, dims, keepdim)
    if tensor.dtype in (torch.float64, torch.complex128) and _has_single_terms(tensor, dims):
        return None  # torch takes their magnitudes, where our squares could overflow
    if not tensor.is_complex():
        return call.run(options, (tensor,))[0]
    if options.sink != "root":
        return call.run(options, (tensor.to(dtype or tensor.dtype).abs(),))[0]
    options = options._replace(dim=checks.with_parts(dims, tensor.dim()))
    result, _ = call.run(options, (torch.view_as_real(tensor),))
    return result.squeeze(-1) if keepdim else result


def foreach_norm(
    precision: str, tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor] | None:
    is_uniform = len(set(map(attrgetter("dtype", "device"), tensors))) == 1
    if order not in NORMS or not is_uniform or tensors[0].is_complex():
        return None  # unless the order rounds no sum, torch then calls `norm` on each tensor
    norms, _ = lists.run(_options(precision, tensors[0], order, dtype)._replace(form="each"), tensors)
    return list(foreach_abs(norms.unbind()))  # copies them together, each to a storage of its own


def _has_single_terms(tensor: Tensor, dims: tuple[int, ...] | None) -> bool:
    summed = checks.resolve_dims(dims, tensor.dim()) or range(tensor.dim())
    return all(tensor.shape[dim] == 1 for dim in summed)


def _options(
    precision: str,
    tensor: Tensor,
    order: float,
    dtype: torch.dtype | None,
    dims: tuple[int, ...] | None = None,
    keepdim: bool = False,
) -> Options:
    require(type(order) in (int, float) and order in NORMS, "the order is neither 1 nor 2")
    require_type(tensor.dtype, INEXACT)
    if dtype is not None:
        is_wider = torch.promote_types(tensor.dtype, dtype) == dtype
        require(is_wider and dtype.is_complex == tensor.is_complex(), "dtype is no wider form of the input's")
    transform, sink, precision = term_of_norm(order, precision)
    return Options(dims, keepdim, (dtype or tensor.dtype).to_real(), precision, "auto", transform, sink=sink)
