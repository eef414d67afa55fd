"""`all_reduce` and `reduce_scatter` that send the tensors' own values, and round their sum once."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum import sharding
from cute_vsum.api.reduce import reduce
from cute_vsum.distributed import exchange
from cute_vsum.ir import Precision, describe, dtypes
from cute_vsum.runtime import checks, memory
from cute_vsum.runtime.torch_types import NAMES, result_name
from cute_vsum.sharding.ranks import between_graphs

SLABS = 64  # of a sum that goes through float64, whose temporaries then stay smaller than its input


@between_graphs
def all_reduce(
    tensor: Tensor, group: "dist.ProcessGroup | None" = None, precision: Precision = "high"
) -> Tensor:
    """Replace each rank's tensor with the sum of all of them, rounded once, and return it.

    It runs on the current stream, without waiting for the GPU. Every rank gets the same bits. Under
    `precision="exact"` they do not depend on which rank held what. No gradient flows through it.
    """
    group = sharding.checked_group(group)
    _check(tensor, tensor, "tensor", precision)
    if tensor.numel():
        exchange.all_reduce(tensor, group, partial(_add, precision))
        torch.autograd.graph.increment_version(tensor)
    return tensor


@between_graphs
def reduce_scatter(
    output: Tensor, tensor: Tensor, group: "dist.ProcessGroup | None" = None, precision: Precision = "high"
) -> Tensor:
    """Write this rank's chunk of the sum of all ranks' tensors, rounded once, and return `output`.

    `tensor` is the chunks in the order of the ranks, each with as many elements as `output`. That may be of
    a wider type, and may be a part of `tensor`. All else is as in `all_reduce`.
    """
    group = sharding.checked_group(group)
    _check(tensor, output, "output", precision)
    if tensor.numel() != group.size() * output.numel():
        raise ValueError(
            f"tensor has {tensor.numel()} elements, and must have output's {output.numel()} for each of the "
            f"{group.size()} ranks; pad it, or use all_reduce"
        )
    if tensor.numel():
        _add(precision, exchange.rows_of(tensor, group).view(group.size(), *output.shape), output)
    return output


def _check(tensor: Tensor, output: Tensor, name: str, precision: str) -> None:
    for given, own in (("tensor", tensor), (name, output)):
        checks.check_tensor(own, given, has_dim=False)
        if not memory.are_plain([own]):
            kind = "on the meta device" if own.is_meta else f"a {type(own).__name__}"
            raise TypeError(f"{given} must be a plain tensor, not {kind}; of a DTensor, pass .to_local()")
        memory.check_storage(own, given)
    if checks.needs_derivative([tensor, output]):
        raise RuntimeError(
            "no gradient flows through a collective, and a tensor requires grad; pass its .detach(), "
            "or use reduce or mean with group"
        )
    if output.device != tensor.device:
        raise ValueError(f"output is on {output.device} and tensor on {tensor.device}; create output there")
    is_odd = NAMES[output.dtype] not in dtypes.RESULT_TYPES and output.dtype == tensor.dtype
    result = "float64" if is_odd else result_name(output.dtype)
    checks.check_types(describe(precision=precision, result=result), [tensor], None)
    memory.check_distinct_elements(output, name)
    memory.check_writable(output, name)


def _add(precision: Precision, rows: Tensor, out: Tensor) -> None:
    if NAMES[out.dtype] in dtypes.RESULT_TYPES:
        reduce(rows, out, dim=0, precision=precision)
        return
    # No kernel rounds to bool or an 8-bit float, and a float64 holds their sums whole.
    flat = out.contiguous().view(-1)
    for part, target in zip(rows.view(len(rows), len(flat)).chunk(SLABS, 1), flat.chunk(SLABS), strict=True):
        target.copy_(_odd_float32(reduce(part, dim=0, dtype=torch.float64)))
    if not out.is_contiguous():
        out.copy_(flat.view(out.shape))


def _odd_float32(values: Tensor) -> Tensor:
    """Torch narrows by way of float32. If that step rounds to odd, the two steps round as one would."""
    bits, lost = values.view(torch.int64), 2**29 - 1
    return (bits | ((bits & lost) + lost)).bitwise_and_(~lost).view(torch.float64).float()
