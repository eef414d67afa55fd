"""The operators under torch.vmap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ops import operators
from cute_vsum.ops.operators import Operator
from cute_vsum.runtime.call import Results
from cute_vsum.runtime.options import LIST_FORMS, Grouping, Options

BatchDims = Sequence[int | None]


def run_batched(
    operator: Operator, info: Any, batch_dims: tuple[Any, ...], *arguments: Any
) -> tuple[Any, Any]:
    """Return the operator's results, and where the batch is in each."""
    options, operands = operator.parse(*arguments)
    dims = [dim for dim, given in zip(batch_dims, arguments, strict=True) if isinstance(given, Tensor)]
    if options.form in LIST_FORMS:
        results = _list(options, operands, batch_dims[0], info.batch_size)
    elif options.by is not None and dims[len(operands)] is not None:
        results = _own_groups(options, operands, dims[: len(operands) + 1], info.batch_size)
    else:
        results = _one_input(options, operands, dims[: len(operands)], info.batch_size)
    returned = operator.returned(results)
    return returned, 0 if isinstance(returned, Tensor) else (0, None if results[1] is None else 0)


def _one_input(options: Options, operands: Sequence[Tensor], batch_dims: BatchDims, size: int) -> Results:
    """The batch becomes a dimension that is kept."""
    rank = operands[0].dim() - (batch_dims[0] is not None)
    tensor, *others = (
        _batch_first(operand, dim, max(rank, 1)) for operand, dim in zip(operands, batch_dims, strict=True)
    )
    dims = tuple(dim % max(rank, 1) + 1 for dim in options.dim or range(max(rank, 1)))
    options = options._replace(dim=dims, keepdim=options.keepdim and rank > 0, strategy="auto")
    return operators.call(options, [tensor.expand(size, *tensor.shape[1:]), *others])


def _batch_first(tensor: Tensor, batch_dim: int | None, rank: int) -> Tensor:
    """Return a view with the batch, or an extent of 1, ahead of `rank` dimensions."""
    tensor = tensor[None] if batch_dim is None else tensor.movedim(batch_dim, 0)
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]


def _list(options: Options, tensors: Sequence[Tensor], batch_dims: BatchDims, size: int) -> Results:
    """One call for each sample. An empty batch makes one too, for the results' shapes and types."""
    batches = [_batch_first(tensor, dim, 0) for tensor, dim in zip(tensors, batch_dims, strict=True)]
    samples = _samples(batches, size) or [[batch[:0] for batch in batches]]
    return _stacked(options, [operators.call(options, sample) for sample in samples], size)


def _own_groups(options: Options, operands: Sequence[Tensor], batch_dims: BatchDims, size: int) -> Results:
    """The labels differ from sample to sample, so each takes a call."""
    by = options.by
    batches = [
        _batch_first(tensor, dim, 0) for tensor, dim in zip([*operands, by.labels], batch_dims, strict=True)
    ]
    if not size:
        no_rows = batches[-1].new_full(batches[-1].shape[1:], 0 if by.size is None else -1)
        return _one_input(options.grouped(Grouping(no_rows, by.size)), operands, batch_dims[:-1], size)
    results = [
        operators.call(options.grouped(Grouping(labels, by.size)), sample)
        for *sample, labels in _samples(batches, size)
    ]
    return _stacked(options, results, size)


def _samples(batches: Sequence[Tensor], size: int) -> list[list[Tensor]]:
    return [[batch[index % len(batch)] for batch in batches] for index in range(size)]


def _stacked(options: Options, samples: list[Any], size: int) -> Results:
    results, divisors = zip(*samples, strict=True)
    return torch.stack(results)[:size], torch.stack(divisors)[:size] if options.has_divisors else None
