"""The operator under torch.vmap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Along, Extras, Grouped, Listed, Reduction, factored
from cute_vsum.ir.reduction import decode
from cute_vsum.ops import operator
from cute_vsum.runtime import Results
from cute_vsum.support import Tensors

BatchDims = Sequence[int | None]


def run_batched(
    info: Any,
    batch_dims: tuple[Any, ...],
    text: str,
    tensors: list[Tensor],
    scalars: Any,
    numbers: list[float],
    size: Any,
) -> tuple[list[Tensor], list[int]]:
    """Return the operator's results, and where the batch is in each."""
    reduction, dims = decode(text), batch_dims[1]
    labels = *factored(reduction.term).indices, *range(len(reduction.operands), len(tensors))
    has_own_labels = any(dims[position] is not None for position in labels)
    is_one_call = not (isinstance(reduction.mapping, Listed) or has_own_labels or reduction.initial)
    run = _with_a_kept_dim if is_one_call else _sample_by_sample
    results = run(
        reduction, tensors, operator.extras_of(reduction, scalars, numbers, size), dims, info.batch_size
    )
    return list(results), [0] * len(results)


def _with_a_kept_dim(
    reduction: Reduction, tensors: Tensors, extras: Extras, batch_dims: BatchDims, batch: int
) -> Results:
    count, ndim = len(reduction.operands), tensors[0].dim() - (batch_dims[0] is not None)
    least = max(ndim, 1)
    indices = factored(reduction.term).indices
    first, *others = (
        tensors[own] if own in indices else _batch_first(tensors[own], batch_dims[own], least)
        for own in range(count)
    )
    dims = tuple(dim % least + 1 for dim in reduction.mapping.dims or range(least))
    mapping = reduction.mapping._replace(dims=dims) if ndim else Along(dims)  # type: ignore[call-arg]
    tensors = [first.expand(batch, *first.shape[1:]), *others, *tensors[count:]]
    return operator.call(reduction._replace(mapping=mapping, strategy="auto"), tensors, extras)


def _sample_by_sample(
    reduction: Reduction, tensors: Tensors, extras: Extras, batch_dims: BatchDims, batch: int
) -> Results:
    """An empty batch makes one call too, for the results' shapes and types and for their gradient."""
    batches = [_batch_first(tensor, dim, 0) for tensor, dim in zip(tensors, batch_dims, strict=True)]
    mapping, count = reduction.mapping, len(reduction.operands)
    if not batch and (mapping.tensors or factored(reduction.term).gathers):
        is_index = isinstance(mapping, Grouped) and mapping.labels == "index"
        own = list(tensors[: count + 1])
        for position in *factored(reduction.term).indices, *range(count, len(own)):
            own[position] = own[position].new_full(
                batches[position].shape[1:], -(is_index and position == count)
            )
        return _with_a_kept_dim(reduction, own, extras, batch_dims, batch)
    samples = [[own[at % len(own)] for own in batches] for at in range(batch)] or [[x[:0] for x in batches]]
    results = [operator.call(reduction, sample, extras) for sample in samples]
    return tuple(torch.stack(own)[:batch] for own in zip(*results, strict=True))


def _batch_first(tensor: Tensor, batch_dim: int | None, ndim: int) -> Tensor:
    """Return a view with the batch, or an extent of 1, ahead of `ndim` dimensions."""
    tensor = tensor[None] if batch_dim is None else tensor.movedim(batch_dim, 0)
    return tensor[(slice(None), *[None] * (ndim + 1 - tensor.dim()))]
