"""The prepared call for sums by offsets or by index."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cute_vsum.plan import layout
from cute_vsum.plan.groups import GroupedSum
from cute_vsum.runtime import checks, memory, sorting
from cute_vsum.runtime.call import Results
from cute_vsum.runtime.memo import Memo
from cute_vsum.runtime.options import Grouping, Options
from cute_vsum.runtime.recipe import recipe_for
from cute_vsum.support.torch_private import bump_versions, is_traced


class Layout:
    """What a checked sum's shapes and strides come to, for tensors like those that it was made with."""

    def __init__(self, options: Options, operands: Sequence[Tensor], out: Tensor | None) -> None:
        self.recipe = recipe = recipe_for(options.grouped(None), operands, out)
        (dim,) = recipe.summed_dims
        self.shape = checks.check_shapes(options, operands, out, (dim,))
        self.strides = layout.contiguous_strides(self.shape) if out is None else out.stride()
        self.job = job_of(operands, self.shape, self.strides, dim)
        # The bytes of an element, and those spanned, of each operand and of the labels.
        self.extents = [
            (tensor.element_size(), tensor.element_size() * layout.footprint(tensor.shape, tensor.stride()))
            for tensor in (*operands, options.by.labels)
            if recipe.has_memory
        ]
        self.launcher = recipe.launcher_for(self.job.rows[0], self.job.width)
        self.scatters = options.by.size is not None and self.launcher.scatters(self.job)


class GroupsCall(NamedTuple):
    """A layout, and the groups of this call. Addresses and storage are checked when it runs."""

    layout: Layout
    options: Options

    @property
    def requires_grad(self) -> bool:
        return self.layout.recipe.requires_grad

    def run(
        self, operands: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
    ) -> Results:
        known, recipe, by = self.layout, self.layout.recipe, self.options.by
        tensors = *operands, by.labels
        addresses = list(map(Tensor.data_ptr, tensors))
        for tensor, address, (size, reach) in zip(tensors, addresses, known.extents, strict=False):
            if not memory.holds(tensor, address, size, reach):
                memory.check_storage(by.labels, by.name)
                return run(
                    self.options, list(map(memory.readable, operands, recipe.names)), out, keep_divisors
                )
        if by.traced_sort is not None:
            _check_sort(by, *by.traced_sort)

        divisors = None
        if out is None:
            out = recipe.allocate(known.shape, known.strides, recipe.dtype)
            if keep_divisors:
                divisors = recipe.allocate(known.shape, known.strides, recipe.divisor_dtype)
        else:
            memory.check_out(out)
            for name, tensor in zip([*recipe.names, by.name], tensors, strict=True):
                memory.check_disjoint(tensor, out, name)
            if recipe.has_signed_out:
                return out.copy_(run(self.options._replace(dtype=out.dtype), operands)[0]), None
            bump_versions((out,))
        if recipe.has_memory:
            targets = out.data_ptr(), 0 if divisors is None else divisors.data_ptr()
            self._write(targets[: 1 + recipe.has_divisors], tuple(addresses[:-1]))
        return out, divisors

    def _write(self, targets: tuple[int, ...], addresses: tuple[int, ...]) -> None:
        job, launcher, by = self.layout.job, self.layout.launcher, self.options.by
        if by.size is None or self.layout.scatters:
            order, labels = None, by.labels.resolve_neg()
        else:
            order, labels = sorting.sorted_index(by)
        if self.layout.scatters:
            launcher.scatter(job, targets, addresses, sorting.described(labels, by.negatives))
        else:
            rows = None if order is None else order.data_ptr()
            follows_sort = order is not None and by.traced_sort is None
            launcher.sum_segments(job, targets, addresses, sorting.described(labels), rows, follows_sort)


_layouts: Memo[Layout] = Memo(max_keys=1024)


def prepared(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> GroupsCall | None:
    """Return None unless all tensors are plain."""
    tensors = _tensors(options, operands, out)
    if not memory.are_plain(tensors):
        return None
    key = options[:-1], options.by.size, operands[0].shape, options.by.labels.shape, out is None
    for matches, known in () if is_traced() else _layouts.candidates(key, ()):
        if matches(*tensors):
            return GroupsCall(known, options)
    new = Layout(options, operands, out)
    if _layouts.has_seen(key):
        _layouts.keep(key, tensors, new)
    return GroupsCall(new, options)


def run(
    options: Options, operands: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
) -> Results:
    """As `call.run`."""
    call = prepared(options, operands, out)
    if call is None:
        checks.check_kinds(options, operands, out)
        memory.check_unwrapped(_tensors(options, operands, out))
        call = GroupsCall(Layout(options, operands, out), options)
    return call.run(operands, out, keep_divisors)


def job_of(
    operands: Sequence[Tensor], out_shape: Sequence[int], out_strides: Sequence[int], dim: int
) -> GroupedSum:
    shape = operands[0].shape
    strides = [layout.broadcast(operand.shape, operand.stride(), len(shape)) for operand in operands]
    axes = list(zip(shape, *strides, out_strides, strict=True))
    rows = axes.pop(dim)
    width = prod(axis[0] for axis in axes)
    return GroupedSum(rows, tuple(layout.coalesce(axes)[0]) if width else (), width, out_shape[dim])


def _check_sort(by: Grouping, order: Tensor, offsets: Tensor) -> None:
    for tensor, dtype, count in ((order, torch.int64, len(by.labels)), (offsets, torch.int32, by.groups + 1)):
        found = tensor is not None and (tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous())
        if found != (dtype, (count,), by.labels.device, True):
            raise ValueError("order and offsets must be what cute_vsum::sort_index gives for the index")
        memory.check_storage(tensor, "the sorted index")


def _tensors(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> list[Tensor]:
    return [*operands, options.by.labels, *([] if out is None else [out])]
