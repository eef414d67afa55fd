"""Walks a view in boxes of bounded size, so that no temporary grows with the input."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import torch

from cute_vsum.checks import DTYPES
from cute_vsum.cpu import limbs, rounding
from cute_vsum.plan import dtypes, fixed_point, layout
from cute_vsum.plan.planner import Request

BOX_ELEMENTS = 2**18


def reduce(request: Request, tensor: torch.Tensor, out: torch.Tensor) -> None:
    tensor, out = tensor.detach(), out.detach()
    if dtypes.is_complex(request.result):
        parts = request._replace(
            element=dtypes.TYPES[request.element].scalar, result=dtypes.TYPES[request.result].scalar
        )
        reduce(parts, tensor.real, out.real)
        if tensor.is_complex():
            reduce(parts, tensor.imag, out.imag)
        else:
            out.imag.zero_()
        return

    view, kept_rank = _kept_axes_first(tensor, request.dims)
    kept, summed = view.shape[:kept_rank], view.shape[kept_rank:]
    count = prod(summed)
    accumulator = dtypes.choose_accumulator(
        request.element, request.result, request.precision, request.transform, count
    )
    exact = accumulator in dtypes.EXACT_ACCUMULATORS
    # How an output's elements are cut depends on their number alone, which makes rows batch-invariant.
    room = max(min(count, BOX_ELEMENTS), fixed_point.STATE_WORDS if exact else 1)
    for outputs in _boxes(kept, BOX_ELEMENTS // room):
        row_count = prod(view[outputs].shape[:kept_rank])
        chunks = (view[outputs + box].reshape(row_count, -1) for box in _boxes(summed, BOX_ELEMENTS))
        if exact:
            state = out[None] if request.result == dtypes.STATE else limbs.zero(row_count)
            for chunk in chunks:
                limbs.add(state, chunk, request.transform)
            if request.result == dtypes.STATE:
                return
            totals = rounding.round_limbs(state, DTYPES[request.result])
        else:
            totals = torch.zeros(row_count, dtype=DTYPES[accumulator], device="cpu")
            for chunk in chunks:
                totals += _pairwise_sum(_transformed(chunk.to(totals.dtype), request.transform))
            totals = rounding.round_once(totals, DTYPES[request.result])
        target = out.squeeze()[outputs]
        target.copy_(totals.view(target.shape))


def _kept_axes_first(tensor: torch.Tensor, dims: Sequence[int] | None) -> tuple[torch.Tensor, int]:
    """Return a view with the kept axes, less those of extent 1, and then the summed ones in memory order."""
    axes = list(map(layout.Axis, tensor.shape, tensor.stride()))
    dims = range(len(axes)) if dims is None else dims
    kept = [axis for dim, axis in enumerate(axes) if dim not in dims and axis.extent != 1]
    order = kept + layout.coalesce(axes[dim] for dim in dims)[::-1]
    return tensor.as_strided([axis.extent for axis in order], [axis.stride for axis in order]), len(kept)


def _boxes(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Cover a shape with boxes of at most `limit` elements."""
    if 0 in shape:
        return iter(())
    cuts: list[list[slice]] = []
    for extent in reversed(shape):
        step = min(extent, limit)
        limit //= step
        cuts.insert(0, [slice(start, start + step) for start in range(0, extent, step)])
    return product(*cuts)


def _transformed(values: torch.Tensor, transform: str | None) -> torch.Tensor:
    return values * values if transform == "square" else values.abs() if transform == "abs" else values


def _pairwise_sum(rows: torch.Tensor) -> torch.Tensor:
    """Sum each row in an order that, unlike torch.sum's, depends on neither the batch nor the threads."""
    if not rows.is_floating_point():
        return rows.sum(1)
    while (length := rows.shape[1]) > 1:
        half = length // 2
        folded = rows[:, :half] + rows[:, half : 2 * half]
        rows = torch.cat([folded, rows[:, -1:]], 1) if length % 2 else folded
    return rows[:, 0]
