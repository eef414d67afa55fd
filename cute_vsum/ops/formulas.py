"""A formula's values and gradients. Each is a sum of our own, with no terms or few for each output.

So it takes one pass, has the forward sum's arithmetic, and can be differentiated again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import Along, Extras, Factored
from cute_vsum.ir.formulas import Formula, gradients_of
from cute_vsum.ir.reduction import described
from cute_vsum.ops import operator, products
from cute_vsum.ops.products import Mask
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.support import Tensors


class Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def value_type(inputs: Tensors) -> torch.dtype:
    return torch.float64 if any(own.dtype is torch.float64 for own in inputs) else torch.float32


def values(term: Factored, operands: Tensors, numbers: Sequence[Any], counted: Mask = None) -> Tensor:
    """Return a term's value at each position, before any power, sign or weight."""
    if not term.is_computed:
        return operands[0]
    inputs = operands[: term.inputs]
    return _summed(term.value, inputs, numbers, counted, Like(inputs[0].shape, value_type(inputs)))[0]


def counted(term: Factored, operands: Tensors, numbers: Sequence[Any], masks: Tensors) -> Mask:
    """Return the positions that all the masks leave, and that the term does not skip."""
    if term.skips_nan:
        own = products.computable(values(term, [operand.detach() for operand in operands], numbers))
        weights = None if term.weight is None else operands[term.weight].detach()
        masks = [*products.not_nan(own, weights), *masks]  # these first, to keep the input's layout
    return products.all_of(masks)


def gradients(
    formula: Formula,
    positions: tuple[int, ...],
    inputs: Tensors,
    numbers: Sequence[Any],
    factor: Tensor,
    weights: Tensor | None,
    counted: Mask,
    like: Like,
) -> Tensors:
    """Return `factor * weights` times the derivative in some inputs, summed to a shape.

    Several at once must be final, and like the first input.
    """
    factor = factor.real if factor.is_complex() else factor
    factors = [factor] if weights is None else [factor, weights]
    if is_too_wide(weights, inputs):  # a mean's factor makes up for their size
        factors = [products.widest(factor) * products.safe(factors[1], counted)]
    if value_type(inputs) is not torch.float64:
        factors = [own.float() if own.dtype is torch.float64 else own for own in factors]
    return _summed(
        gradients_of(formula, positions, len(factors)), [*inputs, *factors], numbers, counted, like
    )


def is_too_wide(weights: Tensor | None, inputs: Tensors) -> bool:
    return weights is not None and weights.dtype is torch.float64 and value_type(inputs) is not torch.float64


def _summed(formula: Formula, inputs: Tensors, numbers: Sequence[Any], counted: Mask, like: Like) -> Tensors:
    (shape, dtype), first = like, inputs[0]
    result = products.result_type(dtype)
    # A new first dimension is summed too, because no dimensions would mean all.
    dims = [dim + 1 for dim in products.broadcast_dims(shape, first.shape)]
    is_rounded_alike = not dims and result is not torch.float64
    reduction = described(
        Along((0, *dims), True), value=formula, masked=counted is not None,
        precision="fast" if is_rounded_alike else "high", result=NAMES[result],
    )  # fmt: skip
    operands = [first[None], *inputs[1:], *([] if counted is None else [counted])]
    extras = Extras(tuple(numbers))
    if dims or result is not dtype or not all(map(products.is_final, operands)):
        return [operator.call(reduction, operands, extras)[0].view(shape).to(dtype)]
    out = torch.empty_like(first, dtype=dtype)  # in the order of its memory, which the kernel follows
    _, *others = runtime.run(
        reduction, operands, out[None], operator.with_floats(extras), with_auxiliaries=True
    )
    return [out, *(other[0] for other in others)]
