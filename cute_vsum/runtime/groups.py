"""The prepared call for sums by offsets or by index."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from cute_vsum.plan import layout
from cute_vsum.plan.groups import GroupedSum
from cute_vsum.runtime import checks, memory, sorting
from cute_vsum.runtime.call import Results
from cute_vsum.runtime.options import Grouping, Options
from cute_vsum.runtime.recipe import recipe_for
from cute_vsum.support.torch_private import PLAIN_TYPES, bump_versions, has_storage


class GroupsCall:
    """A checked sum, for the tensors that it was made with. Its recipe serves other shapes and groups."""

    def __init__(self, options: Options, operands: Sequence[Tensor], out: Tensor | None) -> None:
        self.options, self._recipe = options, recipe_for(options.grouped(None), operands, out)
        self.requires_grad = self._recipe.requires_grad
        (self._dim,) = self._recipe.summed_dims
        self._shape = checks.check_shapes(options, operands, out, (self._dim,))

    def run(
        self, operands: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
    ) -> Results:
        recipe, by, shape = self._recipe, self.options.by, self._shape
        operands = list(map(memory.readable, operands, recipe.names))
        memory.check_storage(by.labels, by.name)
        if by.traced_sort is not None:
            _check_sort(by, *by.traced_sort)
        divisors = None
        if out is None:
            out = recipe.allocate(shape, layout.contiguous_strides(shape), recipe.dtype)
            if keep_divisors:
                divisors = recipe.allocate(shape, out.stride(), recipe.divisor_dtype)
        else:
            memory.check_out(out)
            for name, tensor in zip([*recipe.names, by.name], [*operands, by.labels], strict=True):
                memory.check_disjoint(tensor, out, name)
            if recipe.has_signed_out:
                return out.copy_(run(self.options._replace(dtype=out.dtype), operands)[0]), None
            bump_versions((out,))
        if recipe.has_memory:
            self._write(operands, by, out, divisors)
        return out, divisors

    def _write(self, operands: Sequence[Tensor], by: Grouping, out: Tensor, divisors: Tensor | None) -> None:
        job = job_of(operands, out, self._dim)
        targets = (out.data_ptr(), 0 if divisors is None else divisors.data_ptr())[
            : 1 + self._recipe.has_divisors
        ]

        launcher = self._recipe.launcher_for(job.rows[0], job.width)
        if by.size is not None and launcher.scatters(job):
            labels = by.labels.resolve_neg()
            launcher.scatter(job, targets, sorting.described(labels))
        else:
            order, labels = (None, by.labels.resolve_neg()) if by.size is None else sorting.sorted_index(by)
            launcher.sum_segments(
                job, targets, sorting.described(labels), None if order is None else order.data_ptr()
            )


def prepared(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> GroupsCall | None:
    """Return None unless all tensors are plain."""
    for tensor in _tensors(options, operands, out):
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested or not has_storage(tensor):
            return None
    return GroupsCall(options, operands, out)


def run(
    options: Options, operands: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
) -> Results:
    """As `call.run`."""
    checks.check_kinds(options, operands, out)
    memory.check_unwrapped(_tensors(options, operands, out))
    return GroupsCall(options, operands, out).run(operands, out, keep_divisors)


def job_of(operands: Sequence[Tensor], out: Tensor, dim: int) -> GroupedSum:
    shape = operands[0].shape
    strides = [layout.broadcast(operand.shape, operand.stride(), len(shape)) for operand in operands]
    axes = list(zip(shape, *strides, out.stride(), strict=True))
    rows = axes.pop(dim)
    width = prod(axis[0] for axis in axes)
    addresses = tuple(operand.data_ptr() for operand in operands)
    return GroupedSum(rows, layout.coalesce(axes)[0] if width else [], width, out.shape[dim], addresses)


def _check_sort(by: Grouping, order: Tensor, offsets: Tensor) -> None:
    for tensor, dtype, count in ((order, torch.int64, len(by.labels)), (offsets, torch.int32, by.groups + 1)):
        found = tensor is not None and (tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous())
        if found != (dtype, (count,), by.labels.device, True):
            raise ValueError("order and offsets must be what cute_vsum::sort_index gives for the index")
        memory.check_storage(tensor, "the sorted index")


def _tensors(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> list[Tensor]:
    return [*operands, options.by.labels, *([] if out is None else [out])]
