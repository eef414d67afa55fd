"""Sorts a list's tensors, with one look at each: by kind, and by the ranks in which their subtotals meet."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.sharding import shards
from cute_vsum.sharding.ranks import Group, RankGrid
from cute_vsum.sharding.shards import Mesh, Placement
from cute_vsum.support import Tensors


class Kind(NamedTuple):
    """Tensors of one mesh, placements, device, type and layout."""

    mesh: Mesh  # None for plain tensors
    placements: Sequence[Placement]
    positions: list[int]
    local: list[Tensor]


class Share(NamedTuple):
    """This rank's parts of some tensors: all on one device, and all of integers or none."""

    mesh: Mesh  # None for plain tensors
    groups: RankGrid  # whose ranks hold the other parts
    positions: list[int]
    tensors: list[Tensor]
    counts: bool = True  # or else this rank only joins its collectives


def kinds_of(tensors: Sequence[Any]) -> list[Kind]:
    """The kinds are in the list's order, and so in the same order on every rank."""
    found: dict[tuple[Any, ...], Kind] = {}
    latest, kind = None, None
    is_sharded = {own: shards.is_dtensor_class(own) for own in set(map(type, tensors))}
    with torch.no_grad():  # where `to_local` takes no time
        for position, tensor in enumerate(tensors):
            mesh, placements, own = None, (), tensor
            if is_sharded[type(tensor)]:
                mesh, placements, own = tensor.device_mesh, tensor.placements, tensor.to_local()
            key = mesh, placements, own.device, own.dtype, own.layout, own.is_nested
            if kind is None or key != latest:  # placements are slow to hash
                latest, kind = key, found.setdefault(key, Kind(mesh, placements, [], []))
            kind.positions.append(position)
            kind.local.append(own)
    return list(found.values())


@contextmanager
def all_present(tensors: Tensors, kinds: Sequence[Kind]) -> Iterator[list[Share]]:
    """Give the shares, and refuse any of a mesh that this rank is not in.

    The mesh's own ranks cannot tell, so that comes after the collectives in which they wait for this one.
    """
    found = _split(tensors, kinds)
    yield [share for share in found if _is_present(share)]
    if absent := [share.positions[0] for share in found if not _is_present(share)]:
        raise ValueError(
            f"this rank is not in the mesh of tensors[{absent[0]}]; leave that out here, "
            "or give norm a group that joins the meshes"
        )


def counted_in(group: Group, tensors: Tensors, kinds: Sequence[Kind]) -> list[Share]:
    """Return the shares that this rank brings to a group. A mesh's first rank in it speaks for the others."""
    present = filter(_is_present, _split(tensors, kinds))
    return [share._replace(counts=_is_first(share.mesh, group)) for share in present]


def _is_present(share: Share) -> bool:
    return share.mesh is None or shards.is_member(share.mesh)


def _is_first(mesh: Mesh, group: Group) -> bool:
    if mesh is None:
        return True
    common = set(dist.get_process_group_ranks(group)).intersection(mesh.mesh.flatten().tolist())
    return min(common) == dist.get_rank()


def _split(tensors: Tensors, kinds: Sequence[Kind]) -> list[Share]:
    """Carry out any pending reductions too."""
    found: dict[Hashable, Share] = {}
    for kind in kinds:
        mesh, placements, positions, own = kind
        groups: RankGrid = ()
        if mesh is not None and shards.is_member(mesh):
            ndim = own[0].dim()
            groups = tuple(shards.groups_along(mesh, placements, ndim, range(ndim)))
            own = _settled(tensors, kind)
        key = mesh, groups, own[0].device, own[0].is_floating_point() or own[0].is_complex()
        share = found.setdefault(key, Share(mesh, groups, [], []))
        share.positions.extend(positions)
        share.tensors.extend(own)
    return list(found.values())


def _settled(tensors: Tensors, kind: Kind) -> list[Tensor]:
    """Return a kind's local tensors with no `Partial` left. They share the collectives for that."""
    mesh, placements, positions, own = kind
    if not any(placement.is_partial() for placement in placements):
        return own
    if any(hasattr(placement, "mask_buffer") for placement in placements):  # an embedding's fits one shape
        return [shards.beside(tensors[index], mesh, placements, tensors[index].shape) for index in positions]
    whole = shards.replicated(mesh)
    pending = [old if old.is_partial() else new for old, new in zip(placements, whole, strict=True)]
    joined = torch.cat([local.reshape(-1) for local in own])
    settled = shards.from_local(joined, mesh, pending, joined.shape).redistribute(mesh, whole).to_local()
    return list(settled.split([local.numel() for local in own]))
