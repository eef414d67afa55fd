"""The embedding's backward, `bincount` and `segment_reduce`: sums by groups into a new tensor."""

from math import nan

import torch
from torch import Tensor

from cute_vsum.ir import Extras, Grouped
from cute_vsum.overriding import rules
from cute_vsum.overriding.rows import by_index, sum_by, update_rows
from cute_vsum.overriding.rules import FLOATS, INTEGERS, require, require_type
from cute_vsum.runtime.checks import LABEL_TYPES


def embedding_backward(
    precision: str, gradient: Tensor, tokens: Tensor, size: int, padding: int, scale_by_frequency: bool
) -> Tensor | None:
    if not (gradient.numel() and tokens.numel()):
        return None
    require_type(gradient.dtype, FLOATS)
    rules.require_index(tokens, gradient)
    require(size > 0, "the embedding has no rows")
    tokens = tokens.reshape(-1).long()  # beside int32 tokens, the padding and the size would be cut short
    # Padding is skipped, even if it is negative. Any other negative token must fail as one that is too large.
    index = tokens.where(tokens >= 0, size).masked_fill_(tokens == padding, -1)
    rows = gradient.reshape(tokens.shape[0], gradient.shape[-1])
    how = by_index(precision, "mean" if scale_by_frequency else "sum", negatives="skipped")
    return sum_by(index, rows, 0, how, Extras((0.0,) * scale_by_frequency, size))


def bincount(precision: str, bins: Tensor, weights: Tensor | None = None, least: int = 0) -> Tensor | None:
    if weights is None or not bins.numel():
        return None
    require_type(bins.dtype, INTEGERS)
    require_type(weights.dtype, FLOATS | INTEGERS | {torch.bool})
    require(bins.dim() == 1 and weights.shape == bins.shape, "these are not two vectors of one length")
    lowest, highest = torch.stack(bins.aminmax()).tolist()  # torch waits here too, for the result's length
    require(min(lowest, least) >= 0, "a bin or minlength is negative")
    index = bins if bins.dtype in LABEL_TYPES else bins.int()
    rows = weights if weights.dtype == torch.float32 else weights.double()
    return sum_by(
        index, rows, 0, by_index(precision, negatives="skipped"), Extras(size=max(highest + 1, least))
    )


def segment_reduce(
    precision: str,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor | None:
    labels = lengths if offsets is None else offsets
    if reduce not in ("sum", "mean") or labels is None or not (data.numel() and labels.numel()):
        return None
    require_type(data.dtype, FLOATS)
    rules.require_index(labels, data)
    require(indices is None, "indices are given")
    require(reduce == "sum" or initial is None, "a mean has an initial value")
    dim = labels.dim() - 1
    require(0 <= dim < data.dim() and axis in (dim, dim - data.dim()), "axis is not the segments' last")
    require(labels.shape[:dim] == data.shape[:dim], "the leading dimensions do not match")
    if offsets is None:
        offsets = _offsets_of(labels, None if unsafe else data.shape[dim])
    if dim == 0:
        return _sum_segments(data, offsets, precision, reduce, initial)

    # The batch is laid end to end. What lies between two of its members makes a segment that is dropped.
    batch, rows = data.shape[:dim], data.flatten(0, dim)
    starts = torch.arange(0, rows.shape[0], data.shape[dim], device=data.device)
    joined = (offsets + starts.view(*batch, 1)).flatten()
    results = _sum_segments(rows, torch.cat([joined, joined[-1:]]), precision, reduce, initial)
    kept = torch.unflatten(results, 0, offsets.shape).narrow(dim, 0, offsets.shape[dim] - 1)
    return kept.clone(memory_format=torch.contiguous_format)


def _offsets_of(lengths: Tensor, total: int | None) -> Tensor:
    """Checking the lengths against a total waits for the GPU, as it does in torch."""
    offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    if total is not None:
        is_valid = (lengths >= 0).all() & (offsets[..., -1] == total).all()
        require(bool(is_valid), "the lengths are negative or do not add up")
    return offsets


def _sum_segments(
    rows: Tensor, offsets: Tensor, precision: str, reduce: str, initial: float | None
) -> Tensor:
    if not initial:
        how = by_index(precision, reduce).replaced(Grouped(labels="offsets"))
        return sum_by(offsets, rows, 0, how, Extras((nan,) * how.epilogue.numbers, len(offsets) - 1))
    rules.require_scalar(initial, rows.dtype)
    # One more result takes the rows before the first segment and after the last.
    size, offsets = offsets.shape[0], offsets.long().contiguous()
    positions = torch.arange(rows.shape[0], device=rows.device)
    index = (torch.searchsorted(offsets, positions, right=True) - 1) % size
    is_bad = (offsets[1:] < offsets[:-1]).any() | (offsets[0] < 0) | (offsets[-1] > rows.shape[0])
    index.masked_fill_(is_bad, size)  # which fails as out of range, with no wait for the GPU
    results = rows.new_full((size, *rows.shape[1:]), initial)
    update_rows(results, 0, index, rows, by_index(precision, initial=True))
    return results[:-1]
