"""Sums many real tensors to one total, now.

The tensors are cut into pieces of one launch each: the dense ones of each type together, any other
alone. Several pieces meet in unrounded subtotals, or in an exact state. The host's time per tensor
is what matters here, hence the passes with `map`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

import torch

from cute_vsum import aliasing, checks, eager, launcher, states
from cute_vsum.checks import DTYPES, NAMES, Options
from cute_vsum.plan import dtypes, layout
from cute_vsum.plan.dense import MAX_TABLE_ENTRIES
from cute_vsum.plan.planner import Request

Tensor = torch.Tensor
# Writes a piece's total, as the named result type, to a tensor.
Piece = Callable[[str, Tensor], None]


def reduce_all(tensors: list[Tensor], out: Tensor | None, options: Options) -> Tensor:
    kinds = list(map(attrgetter("dtype", "device", "layout", "is_nested"), tensors))
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    result = checks.check_reduce_all(tensors, firsts, out, options)
    if out is None:
        out = torch.empty((), dtype=DTYPES[result], device=tensors[0].device)
    else:
        _check_disjoint(tensors, out)
        eager.mark_written(out)

    if options.precision == "exact" and dtypes.is_complex(result):
        real = [tensor.real for tensor in tensors]
        imaginary = [tensor.imag for tensor in tensors if tensor.is_complex()]
        for parts, target in ((real, out.real), (imaginary, out.imag)):
            reduce_all(parts, target, options._replace(dtype=None))
        return out

    groups = [tensors]
    if len(firsts) != 1:
        groups = [
            [t for t, kind in zip(tensors, kinds, strict=True) if kind == kinds[first]] for first in firsts
        ]
    pieces = [piece for group in groups for piece in _cut(group, options)]
    if len(pieces) == 1:
        pieces[0](result, out)
    elif options.precision == "exact" and not dtypes.is_integer(result):
        state = states.zero(out.device)
        for piece in pieces:
            piece(dtypes.STATE, state)
        out.copy_(states.result(state, result))
    else:
        wide = (
            "int64" if dtypes.is_integer(result) else "complex128" if dtypes.is_complex(result) else "float64"
        )
        subtotals = torch.empty(len(pieces), dtype=DTYPES[wide], device=out.device)
        for piece, subtotal in zip(pieces, subtotals.unbind(), strict=True):
            piece(wide, subtotal)
        eager.run(Request(wide, result), subtotals, out)
    return out


def _cut(tensors: list[Tensor], options: Options) -> Iterator[Piece]:
    """Cut tensors of one type and device into pieces."""
    request = Request(NAMES[tensors[0].dtype], "", precision=options.precision, transform=options.transform)
    shared, alone = tensors, []
    if not tensors[0].is_cuda or tensors[0].is_complex() or len(tensors) == 1:
        shared, alone = [], tensors
    elif (
        not all(map(Tensor.is_contiguous, tensors))
        or not all(map(Tensor.data_ptr, tensors))
        or any(map(Tensor.is_neg, tensors))
    ):
        shared = []
        for tensor in tensors:
            dense = (
                tensor.data_ptr() and not tensor.is_neg() and layout.is_dense(tensor.shape, tensor.stride())
            )
            (shared if dense else alone).append(tensor)

    for first in range(0, len(shared), MAX_TABLE_ENTRIES):
        yield partial(_sum_shared, request, shared[first : first + MAX_TABLE_ENTRIES])
    for tensor in alone:
        yield partial(_sum_alone, request, tensor)


def _sum_shared(request: Request, tensors: list[Tensor], result: str, out: Tensor) -> None:
    addresses, sizes = list(map(Tensor.data_ptr, tensors)), list(map(attrgetter("nbytes"), tensors))
    launcher.sum_spans(request._replace(result=result), addresses, sizes, out)


def _sum_alone(request: Request, tensor: Tensor, result: str, out: Tensor) -> None:
    eager.run(request._replace(result=result), tensor, out)


def _check_disjoint(tensors: list[Tensor], out: Tensor) -> None:
    aliasing.check_storage(out, "out")
    begin = out.data_ptr()
    end = begin + out.nbytes
    for position, tensor in enumerate(tensors):
        address = tensor.data_ptr()
        if address < end and (begin < address + tensor.nbytes or not tensor.is_contiguous()):
            aliasing.check_disjoint(tensor, out, f"tensors[{position}]")
