"""The sum, mean or norm of one DTensor."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Extras, Grouped, Reduction, factored, resolved
from cute_vsum.ops import operator
from cute_vsum.runtime import checks
from cute_vsum.runtime.torch_types import result_dtype
from cute_vsum.sharding import ranks, shards
from cute_vsum.sharding.across import SumAcross
from cute_vsum.sharding.shards import DTensor, Mesh, Placement
from cute_vsum.support import Tensors


@ranks.between_graphs
def run_one(reduction: Reduction, tensors: Tensors, out: Tensor | None, extras: Extras) -> Tensor:
    """Sum tensors of which the plain ones count as replicated. The checks read only what ranks agree on."""
    reduction, shape = checks.resolve(reduction, tensors, out, extras.size)
    if out is not None:
        checks.check_no_derivative([*tensors, out])
        if shards.is_ambiguous(out):
            return out.copy_(run_one(reduction, tensors, None, extras))
    if prod(shape) > 1 or len(tensors) > 1 or checks.needs_derivative(tensors):  # or no order matters
        tensors = list(map(shards.unambiguous, tensors))
    tensor, ndim, operands = tensors[0], tensors[0].dim(), len(reduction.operands)
    mesh, placements = _layout_of(reduction, tensors, out)
    term = factored(reduction.term)
    read = torch.Size(checks.shapes_as_read(term, [own.shape for own in tensors[:operands]])[0])
    summed = resolved(reduction.mapping.dims, ndim) or range(ndim)
    kept = [dim for dim in range(ndim) if dim not in summed]
    new_dims = {dim: dim if len(shape) == ndim else place for place, dim in enumerate(kept)}
    result_placements = shards.renumbered(placements, ndim, new_dims)
    count = prod(tensor.shape[dim] for dim in summed)
    split = [shards.sharded_dim(own, ndim) for axis, own in enumerate(placements) if mesh.size(axis) > 1]
    _check_can_meet(reduction, tensor.shape, summed, count, split)
    if out is not None:
        target = shards.target_of(out, mesh, result_placements)

    own = [
        shards.beside(operand, mesh, placements, read) for operand in tensors[: operands - len(term.gathers)]
    ]
    if not shards.is_member(mesh):  # such a rank holds an empty tensor of every DTensor
        result = own[0].to(result_dtype(reduction))
    elif groups := shards.groups_along(mesh, placements, ndim, summed):
        result = SumAcross(reduction, own, extras.numbers, groups, count).result()
    else:
        result = operator.call(reduction, [*own, *map(shards.local_of, tensors[len(own) :])], extras)[0]

    if out is None:
        whole: Tensor = shards.from_local(result, mesh, result_placements, shape)
        return whole
    if shards.is_member(mesh):
        target.copy_(result.view(target.shape))
    return out


def _layout_of(
    reduction: Reduction, tensors: Tensors, out: Tensor | None
) -> tuple[Mesh, Sequence[Placement]]:
    """Return the mesh, and the placements to follow: the first DTensor's, unless that is broadcast."""
    named = zip([*reduction.names(len(tensors)), "out"], [*tensors, out], strict=True)
    spread: dict[str, DTensor] = {name: given for name, given in named if shards.is_dtensor(given)}
    (first_name, first), *others = spread.items()
    for name, other in others:
        if other.device_mesh != first.device_mesh:
            raise ValueError(f"{name} and {first_name} are on different meshes; put them on the same one")
    for name in ("rows", *reduction.mapping.tensors):
        if name in spread and not shards.is_whole(spread[name]):
            raise ValueError(f"by takes a plain or replicated {name}; pass its .full_tensor()")
    if first is not out and first.shape == tensors[0].shape:
        return first.device_mesh, first.placements
    return first.device_mesh, shards.replicated(first.device_mesh)


def _check_can_meet(
    reduction: Reduction, shape: torch.Size, summed: Any, count: int, split: list[Any]
) -> None:
    checks.check_count("the input", count, reduction.precision == "exact")
    checks.check_count("the input", prod(shape), is_exact=False)
    crossed = [dim for dim in summed if dim in split]
    if crossed and isinstance(reduction.mapping, Grouped):
        raise ValueError(
            f"dim {crossed[0]} is sharded, and by cannot group rows across ranks; "
            "redistribute the tensor so that this dim is whole"
        )
    if crossed and reduction.epilogue.summary is not None:
        raise ValueError(
            f"dim {crossed[0]} is sharded, and var, std and logsumexp do not reach across ranks; "
            "redistribute the tensor so that this dim is whole"
        )
