"""The one autograd function of every sum."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import INPUT, Along, Extras, Reduction, factored
from cute_vsum.ops import gradients, operator, tangents
from cute_vsum.ops.formulas import Like
from cute_vsum.ops.saved import Saved, with_summed_dims
from cute_vsum.runtime import Results, memory
from cute_vsum.support import Tensors, torch_private
from cute_vsum.support.torch_private import below_autograd, forward_mode

_factored = lru_cache(1024)(factored)
_shape_and_type = attrgetter("shape", "dtype")
# Forward mode has one level. A compiled graph enters it without telling `forward_ad`.
_unpack = partial(torch.autograd.forward_ad.unpack_dual, level=0)


class Sum(torch_private.SingleLevelFunction):
    """`forward` takes the context, because torch binds a signature on every call of one that does not."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Callable[..., Results], Reduction, Extras], *tensors: Tensor) -> Results:
        """`run` is like `PreparedCall.run`. However it finds the value, the derivatives are the sum's."""
        run, reduction, extras = job
        results, term = run(tensors, None, extras, True), _factored(reduction.term)
        is_bare = len(results) == 1 and reduction.term == INPUT and type(reduction.mapping) is Along
        ctx.reduction, ctx.term, ctx.is_bare = reduction, term, is_bare
        ctx.inputs, ctx.dtype = list(map(Like._make, map(_shape_and_type, tensors))), results[0].dtype
        # Only a gather's derivative sorts.
        ctx.numbers, ctx.size, ctx.sorts = extras.numbers, extras.size, extras.sorts if term.gathers else None
        if not is_bare:
            needed = gradients.needed_tensors(reduction, term, tensors, ctx.needs_input_grad[1:])
            ctx.save_for_backward(*needed, *results[1:])
            ctx.save_for_forward(*tensors, *results[1:])
            ctx.set_materialize_grads(False)
            if len(results) > 1 + bool(reduction.epilogue.function) and term.weight is None:
                ctx.mark_non_differentiable(results[1])  # a count
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None and gradient.is_sparse:  # as from an embedding; it would not broadcast
            gradient = (gradient * 1).to_dense()  # `to_dense` misreads values whose strides are zero
        reduction, (shape, dtype) = ctx.reduction, ctx.inputs[0]
        if ctx.is_bare and not reduction.epilogue.divides and ctx.dtype is dtype and gradient is not None:
            return None, with_summed_dims(reduction.mapping, gradient, len(shape)).expand(shape)
        saved = _saved(ctx, ctx.saved_tensors)
        return None, *gradients.of_operands(saved, gradient, others, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _job: None, *changes: Tensor | None) -> tuple[Tensor | None, ...]:
        # Torch turns forward mode off in here, which would hide this formula from an outer torch.func.jvp.
        with forward_mode(True):
            primals = [_unpack(dual).primal for dual in ctx.saved_tensors]
            return tangents.of_results(_saved(ctx, primals), changes)


def record(run: Callable[..., Results], reduction: Reduction, tensors: Tensors, extras: Extras) -> Results:
    """Run a sum that nothing else is watching, with a node for its derivatives."""
    results: Results = Sum.apply((run, reduction, extras), *tensors)
    return results


def record_in_operator(reduction: Reduction, tensors: Tensors, extras: Extras) -> Results:
    """Be the operator's autograd kernel. torch.func comes here once for each level of differentiation."""
    again = partial(operator.call, reduction, tensors, extras)
    if reduction.initial:  # no gradient flows into a state
        return _redispatch(False, False, again)
    call = runtime.find(reduction, tensors, None, extras.size)
    if call is None and not torch_private.is_watched() and memory.are_plain(tensors):
        call = runtime.prepare(reduction, reduction, tensors, None, extras.size)
    if call is not None:  # a second trip through the dispatcher would double the cost
        extras = operator.with_floats(extras)
        is_dual = any(_unpack(tensor).tangent is not None for tensor in tensors)
        if is_dual or (call.requires_grad and torch.is_grad_enabled()):
            return record(call.run, reduction, tensors, extras)
        return call.run(tensors, None, extras, True)
    modes = torch.is_grad_enabled(), torch_private.is_forward_mode_enabled()
    with torch_private.on_this_level():
        return record(partial(_redispatch, *modes, again), reduction, tensors, extras)


def _redispatch(backward: bool, forward: bool, call: Callable[[], Results], *_: Any) -> Results:
    """Outer levels must find the modes as they were before `Sum.forward`."""
    with torch.set_grad_enabled(backward), forward_mode(forward), below_autograd():
        return call()


def _saved(ctx: Any, saved: Sequence[Any]) -> Saved:
    reduction, term, inputs = ctx.reduction, ctx.term, ctx.inputs
    count = len(inputs) - len(reduction.mapping.tensors)
    tensors, auxiliaries = saved[: len(inputs)] or [None], list(saved[len(inputs) :])
    labels = tensors[count] if count < len(inputs) else None
    unrounded = auxiliaries.pop() if reduction.epilogue.function else None
    divisors = auxiliaries[0] if auxiliaries else None
    own = inputs[:count], tensors[:count], ctx.numbers[: term.numbers]
    return Saved(reduction, term, ctx.dtype, *own, labels, ctx.size, divisors, unrounded, ctx.sorts)
