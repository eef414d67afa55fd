"""The one autograd node of every sum."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ops import derivatives, operators
from cute_vsum.ops.saved import Saved, with_summed_dims
from cute_vsum.runtime import FORMS, Prepared
from cute_vsum.runtime.call import Results
from cute_vsum.runtime.options import Grouping, Options
from cute_vsum.support import torch_private

_shape_and_type = attrgetter("shape", "dtype")
# Forward mode has one level. A compiled graph enters it without telling `forward_ad`.
_unpack = partial(torch.autograd.forward_ad.unpack_dual, level=0)


class Sum(torch_private.SingleLevelFunction):
    """`forward` takes the context, because torch binds a signature on every call of one that does not."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Results], options: Options, *operands: Tensor) -> Results:
        has_divisors = options.has_divisors
        result, divisors = run(operands, None, has_divisors)
        ctx.facts = options, result.dtype, list(map(_shape_and_type, operands))
        labels = None if options.by is None else options.by.labels
        is_selective = options.ignore_nan or options.masked or labels is not None
        if has_divisors or options.transform or options.weighted or is_selective:
            needed = derivatives.needed_operands(options, operands, ctx.needs_input_grad[2:])
            ctx.save_for_backward(divisors, labels, *needed)
            ctx.save_for_forward(divisors, labels, *operands)
            ctx.set_materialize_grads(False)
            if options.sink == "mean" and has_divisors and not options.weighted:
                ctx.mark_non_differentiable(divisors)
        return result, divisors

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, divisor_gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        options, dtype, inputs = ctx.facts
        if gradient is not None and gradient.is_sparse:  # as from an embedding; it would not broadcast
            gradient = (gradient * 1).to_dense()  # `to_dense` misreads values whose strides are zero
        if options.is_bare and dtype is inputs[0][1] and gradient is not None:  # the commonest, at least cost
            return None, None, with_summed_dims(options, gradient, len(inputs[0][0])).expand(inputs[0][0])
        saved = _saved(ctx, ctx.saved_tensors)
        return None, None, *derivatives.gradients(saved, gradient, divisor_gradient, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, _run: None, _options: None, *tangents: Tensor | None) -> Results:
        # Torch turns forward mode off in here, which would hide this formula from an outer torch.func.jvp.
        with torch_private.forward_mode(True):
            primals = [None if dual is None else _unpack(dual).primal for dual in ctx.saved_tensors]
            return derivatives.result_tangents(_saved(ctx, primals), tangents)


_apply = Sum.apply


def record(call: Prepared, operands: Sequence[Tensor]) -> Results:
    """Run a prepared call that nothing else is watching, with a node for the gradient."""
    results: Results = _apply(call.run, call.options, *operands)
    return results


def record_in_operator(options: Options, operands: Sequence[Tensor]) -> Results:
    """Be an operator's autograd kernel. torch.func comes here once for each level of differentiation."""
    call: Prepared | None = (
        None if torch_private.is_watched() else FORMS[options.form].prepared(options, operands, None)
    )
    if call is not None:  # a second trip through the dispatcher would double the cost
        if (call.requires_grad and torch.is_grad_enabled()) or any(
            _unpack(x).tangent is not None for x in operands
        ):
            return record(call, operands)
        return call.run(operands, None, options.has_divisors)
    redispatch = partial(
        _redispatch, torch.is_grad_enabled(), torch_private.is_forward_mode_enabled(), options
    )
    with torch_private.on_this_level():
        results: Results = _apply(redispatch, options, *operands)
    return results


def _redispatch(
    backward: bool, forward: bool, options: Options, operands: Sequence[Tensor], *_: Any
) -> Results:
    """Outer levels must find the modes as they were before `Sum.forward`."""
    with (
        torch.set_grad_enabled(backward),
        torch_private.forward_mode(forward),
        torch_private.below_autograd(),
    ):
        return operators.call(options, operands)


def _saved(ctx: Any, tensors: Sequence[Any]) -> Saved:
    options, dtype, inputs = ctx.facts
    divisors, labels, *operands = tensors or [None] * (2 + len(inputs))
    if labels is not None:
        options = options.grouped(Grouping(labels, options.by.size))
    return Saved(options, dtype, inputs, operands, divisors)
