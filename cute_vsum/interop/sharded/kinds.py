"""Sorts a list by all that decides how a tensor is checked and summed, with one look at each tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cute_vsum.interop.sharded import shards
from cute_vsum.interop.sharded.shards import Mesh, Placement
from cute_vsum.support.torch_private import dtensor_parts


class Kind(NamedTuple):
    """Tensors of one mesh, placements, device, type and layout."""

    mesh: Mesh  # None for plain tensors
    placements: Sequence[Placement]
    positions: list[int]
    local: list[Tensor]


def kinds_of(tensors: Sequence[Tensor]) -> list[Kind]:
    """The kinds are in the list's order, and so in the same order on every rank."""
    spread = shards.dtensor_classes(tensors)
    found: dict[tuple[Any, ...], Kind] = {}
    last = None
    for position, tensor in enumerate(tensors):
        mesh, placements, local = dtensor_parts(tensor) if isinstance(tensor, spread) else (None, (), tensor)
        key = mesh, placements, local.device, local.dtype, local.layout, local.is_nested
        if key != last:  # placements are slow to hash
            last, kind = key, found.setdefault(key, Kind(mesh, placements, [], []))
        kind.positions.append(position)
        kind.local.append(local)
    return list(found.values())
