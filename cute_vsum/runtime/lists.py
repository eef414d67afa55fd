"""The layout of a list of tensors. Its *pieces* are summed apart, and meet unrounded.

The dense CUDA tensors of each type are one piece, which shares a launch. Any other tensor is its own.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cute_vsum.ir import NO_EXTRAS, ROUND, TOTAL, UNROUNDED, Extras, Listed, Reduction, dtypes
from cute_vsum.plan import dense
from cute_vsum.plan.layout import is_dense
from cute_vsum.runtime import states
from cute_vsum.runtime.dims import DimsLayout
from cute_vsum.runtime.layout import Layout, picker
from cute_vsum.runtime.torch_types import DTYPES
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors

LONG_LIST = 64  # tensors, from which numpy checks their memory sooner than a loop does

Targets = Sequence[int]  # the addresses of a result and of its auxiliaries, which may be null


class Piece:
    """Writes its total; or with a stride, each tensor's result to that tensor's place."""

    def __init__(self, typed: TypedReduction, tensors: Tensors, positions: list[int], stride: Any) -> None:
        self._typed, self._pick, self._each = typed, picker(positions), stride is not None
        own = self._pick(tensors)
        counts, places = list(map(Tensor.numel, own)), [(stride or 0) * position for position in positions]
        # Now, because a later piece must not be refused after an earlier one's write.
        name = f"tensors[{positions[0]}]" + " with the others of its type" * (len(own) > 1)
        self._launcher = typed.launcher_for(sum(counts), name=name)
        if len(own) == 1:
            self._alone: DimsLayout | None = DimsLayout(typed, own, None, None)
            self._offsets = [places[0] * dtype.itemsize for dtype in (typed.dtype, *typed.auxiliaries)]
            return
        self._alone, most = None, dense.most_list_entries(self._launcher.planner.spec, self._each)
        # For each launch, its tensors and all of their directory but the addresses.
        self._launches = [
            (part, array("q", [0, *accumulate(counts[part], initial=0), *places[part] * self._each]))
            for part in (slice(start, start + most) for start in range(0, len(own), most))
        ]

    def write(self, targets: Targets, addresses: Sequence[int], extras: Extras) -> None:
        own: Any = self._pick(addresses)
        if self._alone is not None:
            moved = [first and first + offset for first, offset in zip(targets, self._offsets, strict=True)]
            return self._alone.write([*own, *moved], own[0], extras, (), None)
        data = *targets, *extras.numbers
        for part, columns in self._launches:
            directory = array("q", own[part])
            entries = len(directory)
            self._launcher.sum_list(directory + columns, entries, columns[entries + 1], self._each, data)


class ListLayout(Layout):
    def __init__(self, typed: TypedReduction, tensors: Tensors, out: Tensor | None, size: Any) -> None:
        super().__init__(typed, tensors, out, size)
        reduction, each = typed.reduction, typed.reduction.mapping == Listed(each=True)
        if len(tensors) >= LONG_LIST:
            self.long_list = tuple(np.array(self.geometry[0]).T[1:].copy())
        sublists = _cut(tensors, keep_empty=each)
        self._pieces: list[Piece] = []
        self._meeting: Meeting | None = None
        if each or len(sublists) == 1 or reduction.initial:
            self._pieces = _pieces(reduction, tensors, sublists, self.strides[0] if each else None)
        else:
            self._meeting = Meeting(typed, tensors, sublists)

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        targets = addresses[len(tensors) :]
        if self._meeting is not None:
            return self._meeting.write(targets, addresses, tensors, extras)
        is_cumulative = self.typed.reduction.initial and len(self._pieces) > 1
        with states.restored_on_failure(out) if is_cumulative else nullcontext():
            for piece in self._pieces:
                piece.write(targets, addresses, extras)


class Meeting:
    """One total of several pieces, or of none. They meet in an exact state, as subtotals, or both."""

    def __init__(self, typed: TypedReduction, tensors: Tensors, sublists: list[list[int]]) -> None:
        reduction, problem = typed.reduction, typed.problem
        self._typed, is_identity = typed, reduction.epilogue.is_identity
        exact: list[list[int]] = []
        rough: list[list[int]] = []
        for sublist in sublists:
            needs_state = states.is_needed(reduction.precision, typed.dtype, tensors[sublist[0]].dtype)
            (exact if needs_state else rough).append(sublist)
        self._parts: list[Meeting] = []
        if exact and is_identity and typed.dtype.is_complex:  # a state is real
            real = reduction._replace(result=problem.result_scalar)
            for part in _parts_of(tensors):
                self._parts.append(Meeting(TypedReduction(real, part, None), part, _cut(part, False)))
            return
        wide = dtypes.widest(problem.result) if is_identity else "float64"
        into_state = reduction._replace(initial=True, epilogue=UNROUNDED, precision="exact", result="int64")
        self._exact = _pieces(into_state, tensors, exact)
        self._rough = _pieces(reduction._replace(epilogue=ROUND, result=wide), tensors, rough)
        self._is_state_alone = is_identity and bool(exact) and not rough
        self._subtotals = (len(rough) + bool(exact),), (1,), DTYPES[wide]
        last, sample = Reduction(epilogue=reduction.epilogue, result=problem.result), [self._new_subtotals()]
        self._last = DimsLayout(TypedReduction(last, sample, None), sample, None, None)

    def write(self, targets: Targets, addresses: list[int], tensors: Tensors, extras: Extras) -> None:
        if self._parts:
            for place, (meeting, part) in enumerate(zip(self._parts, _parts_of(tensors), strict=True)):
                target = targets[0] + place * self._typed.dtype.itemsize // 2
                meeting.write((target,), list(map(Tensor.data_ptr, part)), part, extras)
            return
        subtotals = self._new_subtotals()
        first, size = subtotals.data_ptr(), subtotals.element_size()
        for place, piece in enumerate(self._rough):
            piece.write((first + place * size,), addresses, extras)
        if self._exact:
            state = states.zero(tensors[0].device)
            for piece in self._exact:
                piece.write((state.data_ptr(),), addresses, extras)
            if self._is_state_alone:
                return states.write_result(state, self._typed.dtype, targets[0])
            states.write_result(state, subtotals.dtype, first + len(self._rough) * size)
        self._last.write([first, *targets], first, NO_EXTRAS, (), None)

    def _new_subtotals(self) -> Tensor:
        return self._typed.allocate(*self._subtotals)


def _pieces(
    reduction: Reduction, tensors: Tensors, sublists: list[list[int]], stride: int | None = None
) -> list[Piece]:
    single, pieces = reduction._replace(mapping=TOTAL, default_float=None), []
    known: dict[tuple[Any, ...], TypedReduction] = {}
    for sublist in sublists:
        first = tensors[sublist[0]]
        kind = first.dtype, first.is_neg(), first.is_conj()
        if kind not in known:
            known[kind] = TypedReduction(single, [first], None)
        pieces.append(Piece(known[kind], tensors, sublist, stride))
    return pieces


def _cut(tensors: Tensors, keep_empty: bool) -> list[list[int]]:
    """Return the positions of each piece's tensors."""
    sublists: list[list[int]] = []
    shared: dict[torch.dtype, list[int]] = defaultdict(list)
    on_gpu = tensors[0].is_cuda
    for position, tensor in enumerate(tensors):
        if not (keep_empty or tensor.numel()):
            continue
        fills_span = on_gpu and (tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride()))
        if fills_span and not (tensor.is_neg() or tensor.is_conj()):
            shared[tensor.dtype].append(position)
        else:
            sublists.append([position])
    most = dense.MAX_LIST_ENTRIES
    return sublists + [own[at : at + most] for own in shared.values() for at in range(0, len(own), most)]


def _parts_of(tensors: Tensors) -> list[list[Tensor]]:
    imaginary = [tensor.imag if tensor.is_complex() else tensor.new_empty(0) for tensor in tensors]
    return [list(map(torch.real, tensors)), imaginary]
