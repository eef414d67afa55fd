"""The embeddings' backward, `bincount` and `segment_reduce`: sums by groups into a new tensor."""

from math import nan
from typing import Any

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import MEAN, ROUND, Extras, Grouped
from cute_vsum.ir.reduction import described
from cute_vsum.overriding import rules
from cute_vsum.overriding.rows import Update, update_rows
from cute_vsum.overriding.rules import INTEGERS, NO_SUM, Attempt, Reason
from cute_vsum.runtime.checks import LOG_MAX_ELEMENTS
from cute_vsum.runtime.torch_types import FLOATS, LABEL_TYPES

BY_MAXIMUM = 2  # a mode of `embedding_bag`
_WEIGHTS = FLOATS | INTEGERS | {torch.bool}
_BY_INDEX, _BY_OFFSETS = Grouped(), Grouped(labels="offsets")


def why_not_embedding(
    precision: str, gradient: Tensor, tokens: Tensor, size: int, padding: int, scales: bool
) -> Reason:
    if not (gradient.numel() and tokens.numel()):
        return NO_SUM
    if not 0 < size <= 2**LOG_MAX_ELEMENTS:
        return "the embedding has no rows, or too many"
    if not gradient.dim() or gradient.numel() != tokens.numel() * gradient.shape[-1]:
        return "the shapes do not match"
    return rules.why_not_terms(gradient, FLOATS) or rules.why_not_index(tokens, gradient)


def embedding_backward(
    attempt: Attempt, gradient: Tensor, tokens: Tensor, size: int, padding: int, scale_by_frequency: bool
) -> Tensor:
    tokens = tokens.reshape(-1).long()  # beside int32 tokens, the padding and the size would be cut short
    # Padding is skipped, even if it is negative. Any other negative token must fail as one that is too large.
    index = tokens.where(tokens >= 0, size).masked_fill_(tokens == padding, -1)
    rows = gradient.reshape(tokens.shape[0], gradient.shape[-1])
    if scale_by_frequency:  # as an update, which passes over the rows that no token names
        update_rows(
            attempt,
            means := rows.new_zeros(size, rows.shape[1]),
            0,
            index,
            rows,
            Update(True, False, "skipped"),
        )
        return means
    return _sum_by(attempt, _BY_INDEX, index, rows, size)


def why_not_bags(
    precision: str,
    gradient: Tensor,
    tokens: Tensor,
    bags: Tensor,
    sizes: Tensor,
    maxima: Tensor,
    size: int,
    scale_by_frequency: bool,
    mode: int,
    *_: object,
) -> Reason:
    if mode != BY_MAXIMUM:  # torch's kernel for the others sorts
        return NO_SUM
    if gradient.dim() != 2 or maxima.shape != gradient.shape or sizes.numel() < len(gradient):
        return "the shapes do not match"
    if not 0 <= size * gradient.shape[1] <= 2**LOG_MAX_ELEMENTS:
        return "the embedding is too large"
    return rules.why_not_terms(gradient, FLOATS) or rules.why_not_index(maxima, gradient)


def bags_backward(
    attempt: Attempt,
    gradient: Tensor,
    tokens: Tensor,
    bags: Tensor,
    sizes: Tensor,
    maxima: Tensor,
    size: int,
    scale_by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    """Each element of a bag's gradient goes to the row that held its maximum."""
    count, width = gradient.shape
    index = torch.arange(width, device=gradient.device).add(maxima, alpha=width)
    index = index.where((maxima != padding) & (sizes[:count, None] > 0), -1)
    return _sum_by(attempt, _BY_INDEX, index.flatten(), gradient.flatten(), size * width).view(size, width)


def why_not_bincount(precision: str, bins: Tensor, weights: Tensor | None = None, least: int = 0) -> Reason:
    if weights is None or not bins.numel():
        return NO_SUM
    if bins.dim() != 1 or weights.shape != bins.shape or weights.device != bins.device:
        return "these are not two vectors of one length and device"
    if reason := rules.why_not_terms(bins, INTEGERS) or rules.why_not_terms(weights, _WEIGHTS):
        return reason
    lowest, highest = torch.stack(bins.aminmax()).tolist()  # torch waits here too
    is_in_range = min(lowest, least) >= 0 and max(highest, least) < 2**LOG_MAX_ELEMENTS
    return None if is_in_range else "a bin or minlength is negative, or too large"


def bincount(attempt: Attempt, bins: Tensor, weights: Tensor, least: int = 0) -> Tensor:
    index = bins if bins.dtype in LABEL_TYPES else bins.int()
    rows = weights if weights.dtype == torch.float32 else weights.double()
    return _sum_by(attempt, _BY_INDEX, index, rows, max(int(bins.max()) + 1, least))


def why_not_segments(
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
) -> Reason:
    labels = lengths if offsets is None else offsets
    if reduce not in ("sum", "mean") or labels is None or not (data.numel() and labels.numel()):
        return NO_SUM
    if reason := rules.why_not_terms(data, FLOATS) or rules.why_not_index(labels, data):
        return reason
    if indices is not None:
        return "indices are given"
    if reduce == "mean" and initial is not None:
        return "a mean has an initial value"
    dim = labels.dim() - 1
    if not (0 <= dim < data.dim() and axis in (dim, dim - data.dim())):
        return "axis is not the segments' last"
    if labels.shape[:dim] != data.shape[:dim]:
        return "the leading dimensions do not match"
    is_checked = offsets is None and not unsafe  # which waits for the GPU, as it does in torch
    if is_checked and not (labels >= 0).all() & (labels.cumsum(-1)[..., -1] == data.shape[dim]).all():
        return "the lengths are negative or do not add up"
    return rules.why_not_scalar(initial, data.dtype) if initial else None


def segment_reduce(
    attempt: Attempt,
    data: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Tensor | None = None,
    initial: float | None = None,
    **_: object,
) -> Tensor:
    if offsets is None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    if (dim := offsets.dim() - 1) == 0:
        return _sum_segments(attempt, data, offsets, reduce, initial)

    # The batch is laid end to end. What lies between two of its members makes a segment that is dropped.
    # As in torch, bad offsets may reach a neighbour's rows.
    batch, rows = data.shape[:dim], data.flatten(0, dim)
    starts = torch.arange(0, rows.shape[0], data.shape[dim], device=data.device)
    joined = (offsets + starts.view(*batch, 1)).flatten()
    results = _sum_segments(attempt, rows, torch.cat([joined, joined[-1:]]), reduce, initial)
    kept = torch.unflatten(results, 0, offsets.shape).narrow(dim, 0, offsets.shape[dim] - 1)
    return kept.clone(memory_format=torch.contiguous_format)


def _sum_segments(
    attempt: Attempt, rows: Tensor, offsets: Tensor, reduce: str, initial: float | None
) -> Tensor:
    if not initial:
        return _sum_by(attempt, _BY_OFFSETS, offsets, rows, len(offsets) - 1, reduce == "mean")
    results = rows.new_full((len(offsets) - 1, *rows.shape[1:]), initial)
    reduction = described(
        Grouped(labels="offsets", skips_empty=True), initial=True, precision=attempt.precision
    )
    return runtime.run(reduction, (rows, offsets), results, Extras(size=len(results)))[0]


def _sum_by(
    attempt: Attempt, mapping: Grouped, labels: Tensor, rows: Tensor, size: int, is_mean: bool = False
) -> Tensor:
    reduction = described(mapping, epilogue=MEAN if is_mean else ROUND, precision=attempt.precision)
    return runtime.run(reduction, (rows, labels), None, Extras((nan,) * is_mean, size))[0]
