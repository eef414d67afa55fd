"""What a sum's gradients and tangents share, in torch operations that can be differentiated again.

The chain has two links: from the result back through the epilogue to the total, and from the total to each
position's term. Products are widened like the sum itself, so that one in range is not lost to a factor
that is not.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.ir import MEAN, resolved
from cute_vsum.ops import formulas, gathers, products, statistics
from cute_vsum.ops.formulas import Like
from cute_vsum.ops.products import both, widened, widest
from cute_vsum.ops.saved import Saved

Changes = Sequence[Tensor | None]  # gradients, or tangents


class WeightedMean(NamedTuple):
    """What its weights' derivative reads, ready to be spread."""

    means: Tensor
    is_filled: Tensor  # an empty output's values may be anything


def through_epilogue(saved: Saved, change: Tensor) -> Tensor:
    """Multiply by the result's derivative in its total. That of a mean of nothing is zero."""
    epilogue, divisors = saved.reduction.epilogue, saved.divisors
    if epilogue.derivative is not None:
        # A statistic with no divisor is NaN, which would reach a higher derivative.
        results = saved.unrounded if divisors is None else torch.where(divisors != 0, saved.unrounded, 0)
        change = epilogue.derivative(torch, change, results)
    if not epilogue.divides:
        return change
    if divisors is None:
        shape, dtype = saved.inputs[0]
        dims = resolved(saved.reduction.mapping.dims, len(shape)) or range(len(shape))
        count: Any = torch.sym_max(prod(shape[dim] for dim in dims), 1)
        return torch.div(widened(change, dtype), count)
    if not saved.term.is_weighted and epilogue.summary is None and products.is_final(change):
        return torch.div(change, divisors)  # the mask drops every position of an output that has none
    nonzero = divisors != 0
    return torch.where(nonzero, change / torch.where(nonzero, divisors, 1), 0)


def listed(saved: Saved, index: int) -> Saved:
    return saved._replace(inputs=[saved.inputs[index]], operands=[saved.operands[index]])


def gathered_slopes(saved: Saved, moves_weights: bool) -> gathers.Slopes:
    mean = weighted_mean(saved) if moves_weights else None
    return gathers.Slopes(saved, None if mean is None else mean.means)


def counted_with_divisor(saved: Saved) -> Tensor:
    """A factor is zero where there is no divisor, but that would not stop a NaN in a higher derivative."""
    return both(saved.counted(), saved.spread(saved.ready_to_spread(saved.divisors != 0)))


def input_slopes(saved: Saved) -> list[Tensor]:
    """Return tensors whose product, times the term's power, is the unweighted term's derivative."""
    if not saved.term.is_transformed:
        return []
    value = products.computable(saved.operands[0])
    return [value.sgn() if saved.term.is_absolute else value]


def times_slope(saved: Saved, index: int, factor: Tensor, counted: Tensor | None, like: Like) -> Tensor:
    inputs = [*saved.operands[: saved.term.inputs], *map(saved.spread, saved.centre)]
    formula = statistics.formula_for(saved) if saved.centre else saved.term.value
    others = saved.numbers, factor, saved.weights, counted, like
    return formulas.gradients(formula, (index,), inputs, *others)[0]


def weighted_mean(saved: Saved) -> WeightedMean | None:
    reduction = saved.reduction
    if not reduction.epilogue.divides:
        return None
    # A weight's derivative is its value less the mean, which cancels all but the mean's last bits.
    result = "complex128" if saved.inputs[0].dtype.is_complex else "float64"
    precision = "high" if reduction.precision == "fast" else reduction.precision
    mean = reduction._replace(epilogue=MEAN, precision=precision, result=result)
    means, divisors = saved.sum_alike(mean, saved.operands)
    return WeightedMean(*map(saved.ready_to_spread, (means, (saved.divisors != 0) & (divisors != 0))))


def weight_slope(saved: Saved, counted: Tensor | None, means: Tensor | None) -> Tensor:
    """Return the change in the total, less any mean times the divisor's, for a unit change in each weight."""
    term, values = saved.term, saved.operands[0]
    if not term.is_transformed and means is None:
        return values if products.is_final(values) else products.safe(values, counted)
    if term.is_computed:
        values = formulas.values(term, saved.operands, saved.numbers, counted)
    else:
        values = products.safe(values, counted)
    values = widest(values) if term.power > 1 or means is not None else widened(values, saved.dtype)
    slope: Tensor = (values.abs() if term.is_absolute else values) ** term.power
    return slope if means is None else slope - means
