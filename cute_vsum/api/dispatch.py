"""Sends a call straight to the runtime, or by way of the operator if something in torch needs to see it.

Torch's dispatcher costs more than all the rest of a call.
"""

from collections.abc import Hashable
from operator import index as as_index
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from cute_vsum import sharding
from cute_vsum.api import inputs, jagged, magnitudes
from cute_vsum.api.arguments import Dims, key_of, reduction_of
from cute_vsum.api.groups import Groups, grouping_of
from cute_vsum.ir import (
    INPUT,
    NO_EXTRAS,
    ROUND,
    Along,
    Epilogue,
    Expression,
    Extras,
    Grouped,
    Listed,
    Reduction,
    row_dim,
)
from cute_vsum.ops import autograd, operator
from cute_vsum.runtime import PreparedCall, checks, find, memory, prepare
from cute_vsum.runtime.torch_types import NAMES, promoted_type, result_dtype
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import is_transformed, is_watched


def run_one(
    tensor: Any,
    out: Tensor | None,
    dim: Dims,
    keepdim: bool,
    *,
    where: Tensor | None = None,
    weights: Tensor | None = None,
    by: Groups | None = None,
    value: Expression = INPUT,
    transform: Any = None,
    ignore_nan: bool = False,
    epilogue: Epilogue = ROUND,
    precision: str = "high",
    strategy: str = "auto",
    dtype: torch.dtype | None = None,
    default_float: torch.dtype | None = None,
    extras: Extras = NO_EXTRAS,
    group: Any = None,
    key: Hashable = None,
) -> Tensor:
    """Sum any but a list. The options of `describe` are spelled out, because `**` costs a microsecond."""
    tensors, labels, rows, names = [tensor], None, None, inputs.LONE
    if transform is not None and callable(transform):
        tensors, names, value, numbers = inputs.traced(transform, tensor)
        transform, extras = None, Extras(numbers + extras.numbers) if numbers else extras
    if weights is not None:
        tensors.append(weights)
    if where is not None:
        tensors.append(where)
    if by is not None:
        labels, rows, own, extras = grouping_of(by, extras.numbers)
        tensors += (own,) if rows is None else (rows, own)
    dims, weighted, masked = key_of(dim, keepdim, ignore_nan), weights is not None, where is not None
    if key is None and group is None:  # the arguments stand in for the reduction, which is slow to build
        key = (
            dims, keepdim, labels, rows is None, weighted, masked, names, value, transform, ignore_nan,
            epilogue, precision, strategy, dtype, default_float,
        )  # fmt: skip
        if call := find(key, tensors, out, extras.size):
            return run_prepared(call, tensors, out, extras)
    dims = (as_index(dims),) if type(dims) is int else dims  # which dynamo may have made symbolic
    mapping = Along(dims, keepdim) if labels is None else Grouped((0,) if dims is None else dims, labels)
    reduction = reduction_of(
        mapping, dtype, default_float, inputs=names, value=value, transform=transform, weighted=weighted,
        masked=masked, ignore_nan=ignore_nan, epilogue=epilogue, precision=precision, strategy=strategy,
    )  # fmt: skip
    if group is not None:
        return sharding.run_in_group(group, _under_autocast(reduction, tensors, out), tensors, out, extras)
    if rows is not None:
        checks.check_tensor(tensors[0], names[0])
        ndim = tensors[0].dim()
        reduction = reduction.gathered(row_dim(mapping.dims, ndim) - ndim, tuple(range(len(names))))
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
    if sharding.has_dtensor(everything):
        if isinstance(reduction.mapping, Listed):
            return sharding.run_list(reduction, tensors, out, extras=extras)
        return sharding.run_one(reduction, tensors, out, extras)
    if not tensors or is_watched() or not memory.are_plain(everything):
        return _through_operator(reduction, tensors, out, extras)
    return run_prepared(prepare(key, reduction, tensors, out, extras.size), tensors, out, extras)


def _under_autocast(reduction: Reduction, tensors: Tensors, out: Tensor | None) -> Reduction:
    """CUDA autocast gives torch's sums and norms, though not its means, at least a float32 result."""
    has_type = out is not None or reduction.result is not None
    if has_type or reduction.epilogue.divides or not torch.is_autocast_enabled("cuda"):
        return reduction
    if not all(isinstance(own, Tensor) and own.is_cuda and own.dtype in NAMES for own in tensors):
        return reduction
    promoted = promoted_type([NAMES[own.dtype] for own in tensors])
    return reduction.replaced(result="float32") if promoted in (torch.float16, torch.bfloat16) else reduction


def _through_operator(reduction: Reduction, tensors: Tensors, out: Tensor | None, extras: Extras) -> Tensor:
    reduction, shape = checks.resolve(reduction, tensors, out, extras.size)
    if out is None:
        dtype = result_dtype(reduction)
        return operator.call(reduction, tensors, extras)[0] if tensors else torch.zeros(shape, dtype=dtype)
    checks.check_no_derivative([*tensors, out])
    if not torch.compiler.is_compiling() and not is_transformed() and memory.are_plain([out]):
        memory.check_out(out)  # refuse what a direct call refuses, as far as the tensors are real
        for name, tensor in zip(reduction.names(len(tensors)), tensors, strict=True):
            if memory.are_plain([tensor]):
                memory.check_disjoint(tensor, out, name)
    elif type(out) is Tensor and out.is_meta and not torch.compiler.is_compiling():
        memory.check_distinct_elements(out)
    if not tensors:
        return out.zero_()
    # A functional operator and a copy, because CUDA graphs skip operators that write their arguments.
    return out.copy_(operator.call(reduction, tensors, extras)[0].view(out.shape))
