"""Cuts a list of tensors into pieces: the dense CUDA tensors of each type together, and any other alone."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from cute_vsum.plan import dense, layout
from cute_vsum.runtime import call, memory
from cute_vsum.runtime.memo import picker
from cute_vsum.runtime.options import Options
from cute_vsum.runtime.recipe import recipe_for


class Piece:
    """Some of a list's tensors. If there are several, they are stretches of memory that share a launch."""

    def __init__(self, tensors: Sequence[Tensor], positions: list[int]) -> None:
        self.positions, self._pick = positions, picker(positions)
        first = tensors[positions[0]]
        self.dtype = first.dtype
        self.name = f"tensors[{positions[0]}]" + " with the others of its type" * (len(positions) > 1)
        self._counts = list(map(Tensor.numel, self._pick(tensors)))
        self.count = sum(self._counts)
        spans = self._counts if len(positions) > 1 else [layout.footprint(first.shape, first.stride())]
        self.reaches = list(map((self.dtype.itemsize * (not first.is_meta)).__mul__, spans))
        self._columns: dict[tuple[int, int, int | None], array[int]] = {}

    def locate(self, tensors: Sequence[Tensor]) -> list[int]:
        """Return the tensors' addresses, once it is certain that they can be read."""
        own = self._pick(tensors)
        addresses = list(map(Tensor.data_ptr, own))
        if not memory.all_hold(own, addresses, self.dtype.itemsize, self.reaches):
            for position, tensor in zip(self.positions, own, strict=True):
                memory.readable(tensor, f"tensors[{position}]")
        return addresses

    def write(
        self,
        options: Options,
        tensors: Sequence[Tensor],
        addresses: list[int],
        out: Tensor,
        each: bool = False,
    ) -> None:
        """Write the piece's total, or the result of each of its tensors to that tensor's place in `out`."""
        first = tensors[self.positions[0]]
        if len(addresses) == 1:
            call.run(options, [first], out[self.positions[0]] if each else out)
            return
        recipe = recipe_for(options, [first], out)
        launcher = recipe.launcher_for(self.count)
        targets = (out.data_ptr(), 0) if recipe.has_divisors else (out.data_ptr(),)
        most = dense.most_list_entries(launcher.planner.spec, each)
        for start in range(0, len(addresses), most):
            directory = array("q", addresses[start : start + most])
            entries = len(directory)
            directory += self._later_columns(start, entries, out.stride(0) if each else None)
            launcher.sum_list(directory, entries, directory[2 * entries + 1], each, targets)

    def _later_columns(self, start: int, entries: int, out_stride: int | None) -> "array[int]":
        """Return all of a directory but the addresses."""
        key, part = (start, entries, out_stride), slice(start, start + entries)
        if key not in self._columns:
            places = () if out_stride is None else map(out_stride.__mul__, self.positions[part])
            self._columns[key] = array("q", [0, *accumulate(self._counts[part], initial=0), *places])
        return self._columns[key]


def cut(tensors: Sequence[Tensor], keep_empty: bool) -> list[Piece]:
    groups: list[list[int]] = []
    shared: dict[torch.dtype, list[int]] = defaultdict(list)
    on_gpu = tensors[0].is_cuda
    for position, tensor in enumerate(tensors):
        if not (keep_empty or tensor.numel()):
            continue
        if on_gpu and _is_stretch(tensor):
            shared[tensor.dtype].append(position)
        else:
            groups.append([position])
    most = dense.MAX_LIST_ENTRIES
    for positions in shared.values():
        groups += [positions[first : first + most] for first in range(0, len(positions), most)]
    return [Piece(tensors, positions) for positions in groups]


def _is_stretch(tensor: Tensor) -> bool:
    if tensor.is_neg() or tensor.is_conj() or (tensor.numel() and not tensor.data_ptr()):
        return False
    return tensor.is_contiguous() or layout.is_dense(tensor.shape, tensor.stride())
