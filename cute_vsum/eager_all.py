"""Sums many tensors that have memory to one total, now.

The tensors are cut into pieces of one launch each: the dense ones of each type together, any other
alone. Several pieces meet in unrounded subtotals, or in an exact state. A call like an earlier one
reuses its checks and its pieces.
"""

from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from cute_vsum import aliasing, checks, eager, launcher, states
from cute_vsum.checks import DTYPES, NAMES, Options
from cute_vsum.memo import Memo
from cute_vsum.plan import dtypes, layout
from cute_vsum.plan.dense import MAX_TABLE_ENTRIES
from cute_vsum.plan.planner import Request


class Piece(NamedTuple):
    positions: list[int]
    table: launcher.SpanTable | None  # None for a tensor alone


_recipes: Memo[tuple[str, list[Piece]]] = Memo(max_keys=64)


def reduce_all(tensors: list[Tensor], out: Tensor | None, options: Options) -> Tensor:
    result, pieces = _recipe(tensors, out, options)
    addresses = list(map(Tensor.data_ptr, tensors))
    if not all(addresses):
        tensors = [aliasing.with_memory(tensor, f"tensors[{i}]") for i, tensor in enumerate(tensors)]
    if out is None:
        out = tensors[0].new_empty((), dtype=DTYPES[result])
    else:
        _claim(out, tensors, addresses)

    def write(piece: Piece, result: str, target: Tensor) -> None:
        first = tensors[piece.positions[0]]
        request = Request(NAMES[first.dtype], result, None, options.precision, "auto", options.transform)
        if piece.table is None:
            eager.run(request, first, target)
        else:
            piece.table.sum(request, [addresses[position] for position in piece.positions], target)

    if len(pieces) == 1:
        write(pieces[0], result, out)
    elif options.precision != "exact" or dtypes.is_integer(result) or not pieces:
        wide = dtypes.widest(result)
        subtotals = out.new_empty(len(pieces), dtype=DTYPES[wide])
        for piece, subtotal in zip(pieces, subtotals.unbind(), strict=True):
            write(piece, wide, subtotal)
        eager.run(Request(wide, result), subtotals, out)
    elif dtypes.is_complex(result):
        imaginary = [tensor.imag if tensor.is_complex() else tensor.new_empty(0) for tensor in tensors]
        reduce_all([tensor.real for tensor in tensors], out.real, options._replace(dtype=None))
        reduce_all(imaginary, out.imag, options._replace(dtype=None))
    else:
        state = states.zero(out.device)
        for piece in pieces:
            write(piece, dtypes.STATE, state)
        out.copy_(states.result(state, result))
    return out


def _recipe(tensors: list[Tensor], out: Tensor | None, options: Options) -> tuple[str, list[Piece]]:
    """Return the result type and the pieces, once the arguments are checked."""
    checks.check_options(options)
    key, operands = (options, len(tensors), out is None), tensors if out is None else [*tensors, out]
    for matches, recipe in _recipes.candidates(key, ()):
        if matches(*operands):
            return recipe
    kinds = list(map(attrgetter("dtype", "device", "layout", "is_nested"), tensors))
    recipe = (
        checks.check_reduce_all(tensors, map(kinds.index, dict.fromkeys(kinds)), out, options),
        _cut(tensors),
    )
    _recipes.remember(key, operands, recipe)
    return recipe


def _cut(tensors: list[Tensor]) -> list[Piece]:
    groups: list[list[int]] = []
    shared: dict[torch.dtype, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if tensor.numel() and _can_share_a_launch(tensor):
            shared[tensor.dtype].append(position)
        elif tensor.numel():
            groups.append([position])
    for positions in shared.values():
        groups += [positions[i : i + MAX_TABLE_ENTRIES] for i in range(0, len(positions), MAX_TABLE_ENTRIES)]
    return [
        Piece(group, launcher.SpanTable([tensors[i].nbytes for i in group]) if len(group) > 1 else None)
        for group in groups
    ]


def _can_share_a_launch(tensor: Tensor) -> bool:
    if not tensor.is_cuda or tensor.is_complex() or tensor.is_neg() or tensor._is_zerotensor():
        return False
    return tensor.is_contiguous() or layout.is_dense(tensor.shape, tensor.stride())


def _claim(out: Tensor, tensors: list[Tensor], addresses: list[int]) -> None:
    """Check that `out` may be written, and tell autograd that it is."""
    aliasing.check_storage(out, "out")
    checks.check_modes("auto", out)
    begin = out.data_ptr()
    end = begin + out.nbytes
    for position, (tensor, address) in enumerate(zip(tensors, addresses, strict=True)):
        if address < end and (begin < address + tensor.nbytes or not tensor.is_contiguous()):
            aliasing.check_disjoint(tensor, out, f"tensors[{position}]")
    torch._C._increment_version((out,))
