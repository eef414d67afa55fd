"""Sorts a list by all that decides how a tensor is checked and summed, with one look at each tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.distributed import shards
from cute_vsum.distributed.shards import Mesh, Placement


class Kind(NamedTuple):
    """Tensors of one mesh, placements, device, type and layout."""

    mesh: Mesh  # None for plain tensors
    placements: Sequence[Placement]
    positions: list[int]
    local: list[Tensor]


def kinds_of(tensors: Sequence[Any]) -> list[Kind]:
    """The kinds are in the list's order, and so in the same order on every rank."""
    found: dict[tuple[Any, ...], Kind] = {}
    latest, kind = None, None
    with torch.no_grad():  # where `to_local` takes no time
        for position, tensor in enumerate(tensors):
            mesh, placements, own = None, (), tensor
            if shards.is_dtensor(tensor):
                mesh, placements, own = tensor.device_mesh, tensor.placements, tensor.to_local()
            key = mesh, placements, own.device, own.dtype, own.layout, own.is_nested
            if kind is None or key != latest:  # placements are slow to hash
                latest, kind = key, found.setdefault(key, Kind(mesh, placements, [], []))
            kind.positions.append(position)
            kind.local.append(own)
    return list(found.values())
