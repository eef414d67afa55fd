"""Gradient clipping by the global norm."""

import warnings
from collections.abc import Iterable
from functools import partial
from itertools import compress, repeat
from math import inf
from operator import is_
from types import GeneratorType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum import runtime, sharding
from cute_vsum.api import dispatch, magnitudes
from cute_vsum.api.arguments import as_list
from cute_vsum.api.groups import Groups
from cute_vsum.api.reduce import reduce
from cute_vsum.ir import Listed, Precision, Reduction, describe, norm_of_order
from cute_vsum.runtime.torch_types import COMPLEX, NAMES
from cute_vsum.support import Tensors, torch_private

EPSILON = 1e-6  # torch's
SCALABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex128, torch.complex64)
REAL_TYPES = {dtype: dtype.to_real() for dtype in SCALABLE}
LEAST_HALF = torch.finfo(torch.float16).tiny  # below it, float16 has fewer bits

Batches = list[Tensors]  # this rank's elements, in dense tensors of one type and device each


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    precision: Precision = "high",
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Scale gradients in place by `min(max_norm / (norm + 1e-6), 1)`, and return their norm from before.

    A drop-in for `torch.nn.utils.clip_grad_norm_`. The gradients may differ in type, device and mesh, and be
    sparse. The norm is the global one, as a plain tensor on every rank.

    Args:
        norm_type: 1, 2 or infinity.
        error_if_nonfinite: Raise, and scale nothing, if the norm is NaN or infinite. This waits for the GPU.
        foreach: False scales each gradient by a launch of its own.
        precision, group: As in `norm`.
    """
    max_norm, order = float(max_norm), float(norm_type)
    if order not in (1, 2, inf):
        raise ValueError(f"norm_type must be 1, 2 or inf, not {norm_type!r}; torch's own has the others")
    value, epilogue, own_precision = norm_of_order(1 if order == inf else order, precision)
    reduction = describe(Listed(), value=value, epilogue=epilogue, precision=own_precision, result="float64")
    if group is not None:
        is_exact = precision == "exact" and order != inf
        gradients = sharding.listed_for(group, is_exact, partial(_gradients_of, parameters, is_stage=True))
    elif not (gradients := _gradients_of(parameters, is_stage=False)):
        return torch.zeros(())

    with torch.no_grad():
        norm, batches = _norm(reduction, gradients, order, group)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"the total norm of order {order} of the gradients is non-finite, so it cannot be clipped; "
                "set error_if_nonfinite=False to scale them by it anyway"
            )
        dtype = torch.float32 if group is not None else REAL_TYPES[batches[0][0].dtype]
        for batch in batches:
            dtype = torch.promote_types(dtype, REAL_TYPES[batch[0].dtype])
        if precision == "exact" and order == 1:  # rounding its float64 again could be wrong
            result = _norm(reduction.replaced(result=NAMES[dtype]), gradients, order, group)[0]
        else:  # torch would round twice on the way to 16 bits
            result = norm.to(dtype) if dtype.itemsize > 2 else reduce(norm, dtype=dtype)
        _scale(batches, torch.div(max_norm, norm + EPSILON).clamp_(max=1), foreach is None or foreach)
        return result


def _gradients_of(parameters: Tensor | Iterable[Tensor], is_stage: bool) -> list[Tensor]:
    listed = as_list(parameters, "parameters")
    if not (listed or is_stage) and isinstance(parameters, GeneratorType):
        warnings.warn(
            "parameters is an empty generator, so nothing is clipped; was it used up?", stacklevel=3
        )
    try:
        gradients = [parameter.grad for parameter in listed]
    except AttributeError as error:
        raise TypeError(f"parameters must be tensors, as from module.parameters(): {error}") from None
    found = [gradient for gradient in gradients if gradient is not None]
    if is_stage and not found:  # a frozen stage, whose device still picks the group's backend
        devices = [parameter.device for parameter in listed if not parameter.is_meta]
        return [torch.empty(0, dtype=torch.float32, device=device) for device in devices[:1]]
    return found


def _norm(reduction: Reduction, gradients: list[Tensor], order: float, group: Any) -> tuple[Tensor, Batches]:
    dense = partial(_dense, order)
    if order == inf:
        return sharding.largest(group, gradients, dense), _batches_of(gradients)
    if group is not None:
        return sharding.run_across(group, reduction, gradients, None, dense), _batches_of(gradients)
    call = runtime.find(reduction, gradients, None, None)
    if call is not None and set(types := [gradient.dtype for gradient in gradients]).issubset(SCALABLE):
        by_type = (compress(gradients, map(is_, types, repeat(dtype))) for dtype in dict.fromkeys(types))
        return call.run(gradients)[0], list(map(list, by_type))
    kinds = sharding.kinds_of(gradients)
    firsts = [kind.local[0] for kind in kinds]
    is_ready = all(own.layout == torch.strided and REAL_TYPES.get(own.dtype) == own.dtype for own in firsts)
    summed = gradients if is_ready else dense(gradients)
    if all(kind.mesh is None and kind.local[0].device == firsts[0].device for kind in kinds):
        total = dispatch.run(reduction, summed, None)
    else:
        total = sharding.run_list(reduction, summed, None, kinds if is_ready else ())
    return total, list(map(_elements_of, kinds))


def _dense(order: float, gradients: Tensors) -> Tensors:
    """Return dense real tensors with the gradients' norm."""
    for dtype in {gradient.dtype for gradient in gradients}:
        if dtype not in SCALABLE:
            raise TypeError(f"a gradient is {dtype}, which torch cannot scale; keep it in 16 bits or more")
    dense = [own if own.layout == torch.strided else _distinct_values(own) for own in gradients]
    if order == 2:
        return magnitudes.as_real(dense)
    return [gradient.abs() if gradient.dtype in COMPLEX else gradient for gradient in dense]


def _distinct_values(gradient: Tensor) -> Tensor:
    """An embedding's gradient lists a row once for each use, and the norm is that of their sums."""
    if not gradient.is_sparse or gradient.is_coalesced():
        return gradient.values()
    # Not by `coalesce`, which waits for the GPU to learn how many rows differ.
    values, indices = torch_private.sparse_values(gradient), torch_private.sparse_indices(gradient)
    places = indices.new_zeros(len(values))
    for extent, index in zip(gradient.shape, indices, strict=False):
        places = places * extent + index
    firsts = torch.searchsorted(places.sort().values, places)
    return reduce(values, by=Groups.from_index(firsts, len(values)))


def _batches_of(gradients: Tensors) -> Batches:
    return list(map(_elements_of, sharding.kinds_of(gradients)))


def _elements_of(kind: sharding.Kind) -> Tensors:
    if kind.local[0].layout == torch.strided:
        return kind.local
    if not kind.local[0].is_sparse:
        return list(map(Tensor.values, kind.local))
    # Embeddings whose outputs are added get one buffer of values between them. A copy gives each its own.
    return [torch_private.sparse_values(gradient.copy_(gradient.detach())) for gradient in kind.local]


def _scale(batches: Batches, factor: Tensor, together: bool) -> None:
    factors: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensors in batches:
        key = tensors[0].device, tensors[0].dtype
        if key not in factors:  # with a factor of another type, torch would launch once for each tensor
            factors[key] = [step.to(*key) for step in _steps_of(factor, key[1])]
        for own in factors[key]:
            if together:
                torch_private.foreach_mul_(tensors, own)
            else:
                for tensor in tensors:
                    tensor.mul_(own)


def _steps_of(factor: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Return factors with this product that the type can hold. Of two, the first is usually 1."""
    if dtype != torch.float16:
        return [factor]
    normal = factor.clamp(min=LEAST_HALF)
    return [factor / normal, normal]
