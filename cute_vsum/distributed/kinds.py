"""Sorts a list by all that decides how a tensor is checked and summed, with one look at each tensor."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from cute_vsum.distributed import shards
from cute_vsum.distributed.shards import Mesh, Placement
from cute_vsum.support.torch_private import dtensor_kind, dtensor_local


class Kind(NamedTuple):
    """Tensors of one mesh, placements, device, type and layout."""

    mesh: Mesh  # None for plain tensors
    placements: Sequence[Placement]
    positions: list[int]
    local: list[Tensor]


def kinds_of(tensors: Sequence[Tensor]) -> list[Kind]:
    """The kinds are in the list's order, and so in the same order on every rank."""
    found: dict[tuple[Any, ...], Kind] = {}
    start = 0
    for key, local in _runs(tensors):
        kind = found.get(key) or found.setdefault(key, Kind(key[0], key[1], [], []))
        kind.positions.extend(range(start, start + len(local)))
        kind.local.extend(local)
        start += len(local)
    return list(found.values())


def _runs(tensors: Sequence[Tensor]) -> list[tuple[tuple[Any, ...], list[Tensor]]]:
    """Return keys, each with the local tensors of some neighbours. Placements are slow to hash."""
    if not shards.has_dtensor(tensors):
        return [((None, (), x.device, x.dtype, x.layout, x.is_nested), [x]) for x in tensors]
    runs = []
    for _, neighbours in groupby(tensors, type):
        alike = list(neighbours)
        if shards.is_dtensor(alike[0]):
            runs += [(key, list(map(dtensor_local, run))) for key, run in groupby(alike, dtensor_kind)]
        else:
            runs += _runs(alike)
    return runs
