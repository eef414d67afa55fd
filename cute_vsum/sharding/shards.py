"""What a rank holds of DTensors, and which ranks hold the rest."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from cute_vsum.plan.layout import contiguous_strides
from cute_vsum.runtime import memory
from cute_vsum.sharding.ranks import RankGrid
from cute_vsum.support.torch_private import PLAIN_TYPES, has_strides_from_a_view

# Their classes cannot be imported up here.
DTensor = Any
Mesh = Any
Placement = Any

_USUAL_CLASSES = PLAIN_TYPES | {type(None)}
MISPLACES_STRIDED_SHARDS = torch.__version__ < "2.13"  # 2.8 does, and those between are unchecked


def is_dtensor(value: object) -> bool:
    return is_dtensor_class(type(value))


def has_dtensor(values: Sequence[object]) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return any([is_dtensor(value) for value in values])  # noqa: C419
    return any(map(is_dtensor_class, set(map(type, values)) - _USUAL_CLASSES))


def is_dtensor_class(kind: type) -> bool:
    return kind is not Tensor and issubclass(kind, Tensor) and hasattr(kind, "device_mesh")


def local_of(tensor: DTensor) -> Tensor:
    local: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return local


def is_whole(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def is_member(mesh: Mesh) -> bool:
    return mesh.get_coordinate() is not None


def sharded_dim(placement: Placement, ndim: int) -> int | None:
    """Strided shards have a `dim` too, though some releases do not count them as shards."""
    return None if placement.is_replicate() or placement.is_partial() else placement.dim % ndim


def groups_along(mesh: Mesh, placements: Sequence[Placement], ndim: int, dims: Collection[int]) -> RankGrid:
    """Return the groups whose ranks hold different parts of these dimensions."""
    return [
        mesh.get_group(axis)
        for axis, placement in enumerate(placements)
        if sharded_dim(placement, ndim) in dims and mesh.size(axis) > 1
    ]


def replicated(mesh: Mesh) -> list[Placement]:
    from torch.distributed.tensor import Replicate

    return [Replicate()] * int(mesh.ndim)


def renumbered(placements: Sequence[Placement], ndim: int, new_dims: dict[int, int]) -> list[Placement]:
    """Return the placements of a related tensor. It is replicated except along the keys of `new_dims`."""
    from torch.distributed.tensor import Replicate

    def moved(placement: Placement) -> Placement:
        dim = sharded_dim(placement, ndim)
        if dim not in new_dims:
            return Replicate()
        strides = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
        return type(placement)(new_dims[dim], **strides)

    return list(map(moved, placements))


def from_local(local: Tensor, mesh: Mesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=contiguous_strides(shape)
    )


def is_ambiguous(tensor: DTensor) -> bool:
    """Tell whether `from_local` and the backward of `to_local` would misread a tensor's placements.

    They take strided shards for an order among the mesh's axes, as FSDP means them, and a view does not.
    """
    if not (is_dtensor(tensor) and has_strides_from_a_view(tensor)):
        return False
    dims = [sharded_dim(placement, tensor.dim()) for placement in tensor.placements]
    return any(dims.count(own.dim) > 1 for own in tensor.placements if hasattr(own, "split_factor"))


def unambiguous(tensor: DTensor) -> DTensor:
    from torch.distributed.tensor import Shard

    if not is_ambiguous(tensor):
        return tensor
    plain = [Shard(own.dim) if hasattr(own, "split_factor") else own for own in tensor.placements]
    if tensor.requires_grad and torch.is_grad_enabled():
        # Its gradient would come back with strided shards that the view's backward refuses.
        tensor, whole = tensor.view_as(tensor), replicated(tensor.device_mesh)
        tensor.register_hook(lambda gradient: gradient.redistribute(placements=whole))
    return tensor.redistribute(placements=plain)


def expanded(tensor: DTensor, shape: Sequence[int]) -> Tensor:
    """`expand`, which torch refuses along a sharded dimension."""
    if is_dtensor(tensor):
        kept = {dim: dim for dim in range(tensor.dim()) if tensor.shape[dim] != 1}
        tensor = tensor.redistribute(placements=renumbered(tensor.placements, tensor.dim(), kept))
    whole: Tensor = tensor.expand(shape)
    return whole


def view_as_real(tensor: DTensor) -> Tensor:
    """For a norm, so any conjugate bit is dropped. Torch's own view would gather uneven shards."""
    tensor = unambiguous(tensor)
    mesh, placements, shape = tensor.device_mesh, tensor.placements, (*tensor.shape, 2)
    settled = [replicated(mesh)[0] if own.is_partial() else own for own in placements]
    local = tensor.to_local(grad_placements=settled)
    parts = torch.view_as_real(local.conj() if local.is_conj() else local)
    whole: Tensor = from_local(parts, mesh, placements, shape)
    return whole


def beside(operand: Tensor, mesh: Mesh, placements: Sequence[Placement], shape: torch.Size) -> Tensor:
    """Return the part of an operand that goes with this rank's shard of an input, with nothing pending."""
    from torch.distributed.tensor import Partial

    ndim, added = len(shape), len(shape) - operand.dim()
    own_dims = {dim: dim - added for dim in range(added, ndim) if operand.shape[dim - added] == shape[dim]}
    wanted = renumbered(placements, ndim, own_dims)
    whole: DTensor = operand
    if not is_dtensor(operand):
        whole = from_local(operand, mesh, replicated(mesh), operand.shape)
    if list(whole.placements) != wanted:
        _check_can_redistribute(mesh, wanted, operand.shape)
        was_partial = any(placement.is_partial() for placement in whole.placements)
        if any(hasattr(placement, "split_factor") for placement in (*whole.placements, *wanted)):
            whole = whole.redistribute(mesh, replicated(mesh))  # torch can go astray on the direct way
        whole = whole.redistribute(mesh, wanted)
        if was_partial:  # backward adds the gradient up here, as torch cannot turn one Partial into another
            whole = whole.redistribute(mesh, wanted)
    # Where it is broadcast along a sharded dimension, each rank gets only a part of its gradient.
    gradient_placements = [
        own if sharded_dim(placement, ndim) in (None, *own_dims) else Partial()
        for placement, own in zip(placements, wanted, strict=True)
    ]
    local: Tensor = whole.to_local(grad_placements=gradient_placements)
    return local


def _check_can_redistribute(mesh: Mesh, placements: Sequence[Placement], shape: torch.Size) -> None:
    dims = [sharded_dim(placement, len(shape)) for placement in placements]
    for placement, dim in zip(placements, dims, strict=True):
        if not (MISPLACES_STRIDED_SHARDS and hasattr(placement, "split_factor")) or dim is None:
            continue
        if shape[dim] % prod(mesh.size(axis) for axis, own in enumerate(dims) if own == dim):
            raise ValueError(
                f"dim {dim} is sharded twice and unevenly, which this torch may redistribute wrongly; "
                "give where and weights the input's placements, or upgrade to torch 2.13"
            )


def target_of(out: Tensor, mesh: Mesh = None, placements: Sequence[Placement] = ()) -> Tensor:
    """Return the plain tensor that a result with these placements is written to, once it is known to fit."""
    is_replicated = all(placement.is_replicate() for placement in placements)
    given: DTensor = out
    if not is_dtensor(out):
        fits = is_replicated
    elif is_replicated:
        fits = is_whole(out)
    else:
        fits = given.device_mesh == mesh and list(given.placements) == list(placements)
    if not fits:
        wanted = (
            "plain or replicated" if is_replicated else f"a DTensor on the input's mesh, placed {placements}"
        )
        raise ValueError(f"out must be {wanted}, as the result is; call without out and redistribute")
    with torch.no_grad():
        target = local_of(out)
    if type(target) in PLAIN_TYPES:
        memory.check_out(target)
    return target
