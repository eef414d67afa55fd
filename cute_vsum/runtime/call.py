"""The prepared call: a recipe, and the shapes and strides of one set of views.

`Call.run` checks what neither can vouch for, which is addresses, storage and torch's modes, whether the
call is new or kept. A sum should cost the host no more than `torch.sum` does, so it counts nanoseconds.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from cute_vsum.plan import layout
from cute_vsum.plan.spec import VECTOR_BYTES
from cute_vsum.runtime import checks, memory
from cute_vsum.runtime.memo import Memo
from cute_vsum.runtime.memory import holds
from cute_vsum.runtime.options import Given, Options
from cute_vsum.runtime.recipe import Recipe, recipe_for
from cute_vsum.support.torch_private import PLAIN_TYPES, bump_versions, is_traced

Results = tuple[Tensor, Tensor | None]  # and the divisors, if the gradient needs them


class Call:
    """A checked sum, for tensors like those that it was made with."""

    def __init__(self, recipe: Recipe, operands: Sequence[Tensor], out: Tensor | None) -> None:
        self._recipe, self.options, self.requires_grad = recipe, recipe.options, recipe.requires_grad
        shape = tuple(operands[0].shape)
        self._shape = recipe.result_shape(shape)
        self._strides = layout.contiguous_strides(self._shape)
        self._outputs = prod(self._shape)
        self._count = self._outputs and prod(shape) // self._outputs
        self._launches: dict[int, tuple[Any, tuple[int, ...]]] = {}
        self._reaches = []  # the bytes that each operand spans, and then any `out`
        columns: list[Sequence[int]] = [shape]
        for name, operand, size in zip(recipe.names, operands, recipe.sizes):  # noqa: B905
            own_shape, strides = operand.shape, operand.stride()
            self._reaches.append(layout.footprint(own_shape, strides) * size)
            if own_shape != shape:
                checks.check_broadcast(name, own_shape, shape)
                strides = layout.broadcast(own_shape, strides, len(shape))
            columns.append(strides)

        strides = self._strides if out is None else self._take_out(out)
        out_strides = [0] * len(shape)
        for place, dim in enumerate(recipe.kept_dims):
            out_strides[dim] = strides[dim if recipe.options.keepdim else place]
        self._kept, self._summed = layout.coalesce(list(zip(*columns, out_strides)))  # noqa: B905

    def run(
        self, operands: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
    ) -> Results:
        """Write the result. Divisors are kept only beside a new result."""
        recipe, reaches, tensor = self._recipe, self._reaches, operands[0]
        address = tensor.data_ptr()
        is_readable = holds(tensor, address, recipe.size, reaches[0])
        addresses: tuple[int, ...] = (address,)
        phases = address % VECTOR_BYTES  # a plan depends on where in a vector each operand starts
        for index in recipe.later_operands:
            address = operands[index].data_ptr()
            is_readable &= holds(operands[index], address, recipe.sizes[index], reaches[index])
            addresses += (address,)
            phases = phases * VECTOR_BYTES + address % VECTOR_BYTES
        if not is_readable:
            return run(recipe.options, list(map(memory.readable, operands, recipe.names)), out, keep_divisors)
        if not recipe.is_repeatable:
            _check_determinism()
        launch, sizes = self._launches.get(phases) or self._add_launch(phases, addresses)

        divisors = None
        if out is None:
            out = recipe.allocate(self._shape, self._strides, recipe.dtype)
            out_address = out.data_ptr()
            if keep_divisors:
                divisors = recipe.allocate(self._shape, self._strides, recipe.divisor_dtype)
        else:
            out_address = out.data_ptr()
            if not holds(out, out_address, recipe.result_size, reaches[-1]):
                memory.check_storage(out, "out")
            if recipe.later_operands or -reaches[-1] < out_address - address < reaches[0]:
                self._check_overlaps(operands, addresses, out)
            if recipe.has_inference_out:
                memory.check_writable(out)
            if recipe.has_signed_out:
                result, _ = run(recipe.options._replace(dtype=out.dtype), operands)
                return out.copy_(result.view(out.shape)), None
            bump_versions((out,))
        if recipe.has_divisors:
            addresses = (0 if divisors is None else divisors.data_ptr(), *addresses)
        if launch is not None:
            launch.run((out_address,) + addresses + sizes)  # noqa: RUF005
        return out, divisors

    def _take_out(self, out: Tensor) -> tuple[int, ...]:
        shape, strides = out.shape, out.stride()
        if self._recipe.options.sink != "state":
            checks.check_out_shape(shape, self._shape)
        memory.check_distinct_elements(shape, strides)
        self._reaches.append(layout.footprint(shape, strides) * self._recipe.result_size)
        return strides

    def _add_launch(self, phases: int, addresses: Sequence[int]) -> tuple[Any, tuple[int, ...]]:
        recipe, outputs, count = self._recipe, self._outputs, self._count
        if not (outputs and recipe.has_memory):
            return None, ()
        launcher = recipe.launcher_for(count, outputs)
        prepared = launcher.prepare(self._kept, self._summed, outputs, count, addresses, recipe.is_total)
        return self._launches.setdefault(phases, prepared)

    def _check_overlaps(self, operands: Sequence[Tensor], addresses: Sequence[int], out: Tensor) -> None:
        out_address = out.data_ptr()
        for index, address in enumerate(addresses):
            if -self._reaches[-1] < out_address - address < self._reaches[index]:
                memory.check_disjoint(operands[index], out, self._recipe.names[index])


class RowsCall:
    """Stands in for the `Call` of contiguous operands of one shape, summed along trailing dims.

    Such a layout is a few integer operations, and a shape that may never come again is not worth more.
    Whatever is out of the ordinary goes to a `Call`, as does any `out`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.options, self.requires_grad = recipe, recipe.options, recipe.requires_grad

    def run(
        self, operands: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
    ) -> Results:
        recipe, tensor = self._recipe, operands[0]
        elements, address = tensor.numel(), tensor.data_ptr()
        is_readable = holds(tensor, address, recipe.size, elements * recipe.size)
        addresses: tuple[int, ...] = (address,)
        for index in recipe.later_operands:
            address, size = operands[index].data_ptr(), recipe.sizes[index]
            is_readable &= holds(operands[index], address, size, elements * size)
            addresses += (address,)
        if not (elements and is_readable):
            return Call(recipe, operands, None).run(operands, None, keep_divisors)
        shape = recipe.result_shape(tuple(tensor.shape)) if recipe.has_result_dims else ()
        outputs = prod(shape)
        count = elements // outputs
        launcher = recipe.launcher_for(count, outputs)
        launch, sizes = launcher.prepare_rows(outputs, count, addresses, recipe.is_total)

        strides = (1,) * len(shape) if len(shape) < 2 else layout.contiguous_strides(shape)
        result = recipe.allocate(shape, strides, recipe.dtype)
        divisors = recipe.allocate(shape, strides, recipe.divisor_dtype) if keep_divisors else None
        if recipe.has_divisors:
            addresses = (0 if divisors is None else divisors.data_ptr(), *addresses)
        launch.run((result.data_ptr(),) + addresses + sizes)  # noqa: RUF005
        return result, divisors


_by_shape: Memo[Call] = Memo(max_keys=4096)
_by_rank: Memo[RowsCall] = Memo(max_keys=1024)


def find(given: Given, operands: tuple[Tensor, ...], out: Tensor | None) -> Call | RowsCall | None:
    """Return any call that `prepare` kept for such arguments, in such a state of torch."""
    tensor = operands[0]
    if is_traced() or type(tensor) not in PLAIN_TYPES:
        return None
    if type(given[1]) is not bool or type(given[6]) is not bool:  # as a key, 1 equals True
        return None
    tensors = operands
    if len(operands) > 1:
        for other in operands[1:]:
            if type(other) not in PLAIN_TYPES or other.is_nested:
                return None
    if out is not None:
        if type(out) not in PLAIN_TYPES or out.is_nested:
            return None
        tensors += (out,)
    try:
        shape = tensor.shape
        key = given, shape, out is None
        for matches, call in _by_shape.candidates(key, ()):
            if matches(*tensors):
                return call
    except (RuntimeError, TypeError):  # a nested tensor has no shape, and a bad option may have no hash
        return None
    if out is None:
        for matches, rows_call in _by_rank.candidates((given, len(shape)), ()):
            if matches(*operands) and _are_rows(operands, shape) and not _by_shape.has_seen(key):
                return rows_call
    return None


def prepare(given: Given, options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Call | None:
    """Check and keep the call that the `given` values came to. Return None unless all tensors are plain."""
    tensors = operands if out is None else (*operands, out)
    if not memory.are_plain(tensors):
        return None
    shape = operands[0].shape
    recipe = recipe_for(options, operands, out)
    call, key = Call(recipe, operands, out), (given, shape, out is None)
    if _by_shape.has_seen(key):
        _by_shape.keep(key, tensors, call)
    elif recipe.may_be_rows and _are_rows(operands, shape):
        _by_rank.keep((given, len(shape)), tensors, RowsCall(recipe), any_shape=True)
    return call


def prepared(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Call | RowsCall | None:
    return find(options, tuple(operands), out) or prepare(options, options, operands, out)


def run(
    options: Options, operands: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
) -> Results:
    """Sum tensors that have memory, whatever their class, with no regard to gradients or torch's modes."""
    call = prepared(options, operands, out)
    if call is None:
        checks.check_kinds(options, operands, out)
        memory.check_unwrapped(operands if out is None else (*operands, out))
        call = Call(recipe_for(options, operands, out), operands, out)
    return call.run(operands, out, keep_divisors)


def _are_rows(operands: Sequence[Tensor], shape: torch.Size) -> bool:
    if len(operands) == 1:
        return operands[0].is_contiguous()
    return all([operand.is_contiguous() and operand.shape == shape for operand in operands])  # noqa: C419


def _check_determinism() -> None:
    if torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(
            "strategy='atomic' does not give the same bits on every run, and "
            "torch.use_deterministic_algorithms(True) is set; use strategy='auto'"
        )
