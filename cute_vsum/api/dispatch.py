"""Sends a call straight to the runtime, or by way of the operator if something in torch needs to see it.

Torch's dispatcher costs more than all the rest of a call.
"""

from collections.abc import Hashable
from operator import index as as_index
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from cute_vsum import distributed
from cute_vsum.api import jagged, magnitudes
from cute_vsum.api.arguments import Dims, key_of, reduction_of
from cute_vsum.api.groups import Groups, grouping_of
from cute_vsum.ir import NO_EXTRAS, Along, Extras, Grouped, Listed, Reduction
from cute_vsum.ops import autograd, operator
from cute_vsum.runtime import PreparedCall, checks, find, memory, prepare
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import is_transformed, is_watched


def run_one(
    tensor: Tensor,
    out: Tensor | None,
    dim: Dims,
    keepdim: bool,
    where: Tensor | None = None,
    weights: Tensor | None = None,
    by: Groups | None = None,
    numbers: tuple[float, ...] = (),
    key: Hashable = None,
    **options: Any,
) -> Tensor:
    """Sum one input. The options are those of `reduction_of`, and the numbers are the epilogue's."""
    tensors = [tensor] if weights is None else [tensor, weights]
    if where is not None:
        tensors.append(where)
    labels, extras = None, Extras(numbers) if numbers else NO_EXTRAS
    if by is not None:
        labels, own, extras = grouping_of(by, numbers)
        tensors.append(own)
    dims = key_of(dim, keepdim, options.get("ignore_nan", False))
    weighted, masked = weights is not None, where is not None
    if key is None:  # the arguments stand in for the reduction, which takes a third of a call to build
        key = dims, keepdim, labels, weighted, masked, *options, *options.values()
        if (call := find(key, tensors, out, extras.size)) is not None:
            return run_prepared(call, tensors, out, extras)
    dims = (as_index(dims),) if type(dims) is int else dims  # which dynamo may have made symbolic
    mapping = Along(dims, keepdim) if labels is None else Grouped((0,) if dims is None else dims, labels)
    reduction = reduction_of(mapping, weighted=weighted, masked=masked, **options)
    return _run_new(key, reduction, tensors, out, extras)


def run(reduction: Reduction, tensors: Tensors, out: Tensor | None, extras: Extras = NO_EXTRAS) -> Tensor:
    if (call := find(reduction, tensors, out, extras.size)) is not None:
        return run_prepared(call, tensors, out, extras)
    return _run_new(reduction, reduction, tensors, out, extras)


def run_prepared(call: PreparedCall, tensors: Tensors, out: Tensor | None, extras: Extras) -> Tensor:
    if not (call.requires_grad and is_grad_enabled()):
        return call.run(tensors, out, extras)[0]
    if out is not None:
        checks.check_no_derivative([*tensors, out])
    return autograd.record(call.run, call.reduction, tensors, extras)[0]


def _run_new(
    key: Hashable, reduction: Reduction, tensors: Tensors, out: Tensor | None, extras: Extras
) -> Tensor:
    if isinstance(reduction.mapping, Along) and jagged.is_jagged(tensors[0]):
        return jagged.run(run, reduction, tensors, out, extras)
    if magnitudes.are_complex(reduction, tensors):
        return magnitudes.run(run, reduction, tensors, out)
    reduction = _under_autocast(reduction, tensors, out)
    everything = tensors if out is None else (*tensors, out)
    if distributed.has_dtensor(everything):
        if isinstance(reduction.mapping, Listed):
            return distributed.run_list(reduction, tensors, out)
        return distributed.run_one(reduction, tensors, out, extras)
    if not tensors or is_watched() or not memory.are_plain(everything):
        return _through_operator(reduction, tensors, out, extras)
    return run_prepared(prepare(key, reduction, tensors, out, extras.size), tensors, out, extras)


def _under_autocast(reduction: Reduction, tensors: Tensors, out: Tensor | None) -> Reduction:
    """CUDA autocast gives torch's sums and norms, though not its means, at least a float32 result."""
    has_type = out is not None or reduction.result is not None
    if has_type or reduction.epilogue.divides or not torch.is_autocast_enabled("cuda"):
        return reduction
    if not all(isinstance(own, Tensor) and own.is_cuda and own.dtype in checks.NAMES for own in tensors):
        return reduction
    promoted = checks.promoted_type([checks.NAMES[own.dtype] for own in tensors])
    return reduction.replaced(result="float32") if promoted in (torch.float16, torch.bfloat16) else reduction


def _through_operator(reduction: Reduction, tensors: Tensors, out: Tensor | None, extras: Extras) -> Tensor:
    reduction, shape = checks.resolve(reduction, tensors, out, extras.size)
    if out is None:
        dtype = checks.result_dtype(reduction)
        return operator.call(reduction, tensors, extras)[0] if tensors else torch.zeros(shape, dtype=dtype)
    checks.check_no_derivative([*tensors, out])
    if not torch.compiler.is_compiling() and not is_transformed() and memory.are_plain([out]):
        memory.check_out(out)  # refuse what a direct call refuses, as far as the tensors are real
        for name, tensor in zip(reduction.names(len(tensors)), tensors, strict=True):
            if memory.are_plain([tensor]):
                memory.check_disjoint(tensor, out, name)
    if not tensors:
        return out.zero_()
    # A functional operator and a copy, because CUDA graphs skip operators that write their arguments.
    return out.copy_(operator.call(reduction, tensors, extras)[0].view(out.shape))
