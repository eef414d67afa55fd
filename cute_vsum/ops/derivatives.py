"""A sum's derivatives, in torch operations that can be differentiated again.

The chain has two links: from the result back through the epilogue to the total, and from the total to each
position's term. Products are widened like the sum itself, so that one in range is not lost to a factor
that is not.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.ir import INPUT, MEAN, ROUND, TOTAL, Factored, Gathered, Grouped, Listed, Reduction, resolved
from cute_vsum.ops import formulas, gathers, products, slabs, statistics
from cute_vsum.ops.products import both, widened, widest
from cute_vsum.ops.saved import Saved
from cute_vsum.runtime.checks import NAMES

WEIGHTED = ("weighted", INPUT, 1)

Changes = Sequence[Tensor | None]  # gradients, or tangents


class WeightedMean(NamedTuple):
    """What its weights' derivative reads, ready to be spread."""

    means: Tensor
    is_filled: Tensor  # an empty output's values may be anything


def needed_tensors(
    reduction: Reduction, term: Factored, tensors: Sequence[Tensor], wanted: Sequence[bool]
) -> Changes:
    """Return what backward reads, so that it keeps no input and no sort alive for nothing."""
    reads_input = term.is_transformed or term.skips_nan or (term.weight is not None and wanted[term.weight])
    reads_input = reads_input or reduction.epilogue.summary is not None
    if isinstance(reduction.mapping, Listed):
        return tensors if reads_input else [None] * len(tensors)
    needed = [tensors[0] if reads_input else None, *tensors[1 : len(reduction.operands) + 1]]
    return needed + [None] * (len(tensors) - len(needed))


def gradients(saved: Saved, gradient: Tensor | None, others: Changes, wanted: Sequence[bool]) -> Changes:
    """`others` are the gradients of the auxiliaries."""
    mapping, weight = saved.reduction.mapping, saved.term.weight
    found: list[Tensor | None] = [None] * len(wanted)
    of_divisors = None if saved.divisors is None else others[0]
    if saved.unrounded is not None and others[-1] is not None:
        gradient = others[-1] if gradient is None else gradient + others[-1]
    if gradient is None:
        if of_divisors is None:
            return found
        gradient = torch.zeros_like(of_divisors)
    if isinstance(mapping, Gathered):  # a sum by the same index
        transposed = saved._replace(size=saved.shape[saved.grouped_dim])
        return transposed.sum_alike(saved.reduction.replaced(Grouped(mapping.dims)), [gradient])[0], None
    factor = _through_epilogue(saved, gradient)
    if isinstance(mapping, Listed):
        factors = factor.unbind() if mapping.each else [factor] * len(wanted)
        for index in compress(range(len(wanted)), wanted):
            found[index] = _gradient_of_input(_listed(saved, index), 0, factors[index])
        return found

    saved, factor = statistics.centred(saved), saved.ready_to_spread(factor)
    if saved.term.gathers:
        slopes = _gathered_slopes(saved, weight is not None and wanted[weight])
        for index in compress(range(len(wanted)), wanted):
            own = slopes.gradient(index, factor)
            if index == weight and of_divisors is not None:
                own = own + slopes.gradient(index, saved.ready_to_spread(of_divisors), of_divisor=True)
            found[index] = own
        return found
    if _shares_one_gather(saved, factor):
        found[:2] = _weighted_group_gradients(saved.part(None), factor, wanted)
        return found
    inputs = list(compress(range(saved.term.inputs), wanted))
    shared = _gradients_in_one_pass(saved, inputs, factor) if len(inputs) > 1 else {}
    for index in inputs:
        found[index] = shared[index] if index in shared else _gradient_of_input(saved, index, factor)
    if weight is not None and wanted[weight]:
        divisor_factor = None if of_divisors is None else saved.ready_to_spread(of_divisors)
        formula = partial(_weight_gradient, weight, _weighted_mean(saved), divisor_factor)
        found[weight] = _operand_gradient(saved, weight, formula, factor)
    return found


def result_tangents(saved: Saved, tangents: Changes) -> tuple[Tensor | None, ...]:
    reduction, mapping = saved.reduction, saved.reduction.mapping
    wide = saved.dtype if reduction.epilogue.is_identity else torch.promote_types(saved.dtype, torch.float64)
    plain = reduction._replace(operands=("tensor",), term=INPUT, epilogue=ROUND, result=NAMES[wide])
    zero = next(tangent for tangent in tangents if tangent is not None).new_zeros((), dtype=saved.dtype).real
    if isinstance(mapping, Listed):  # not as a list, which torch.autograd.functional cannot batch
        terms = [
            zero if tangent is None else _term_tangent(_listed(saved, index), 0, tangent, None)
            for index, tangent in enumerate(tangents)
        ]
        groups = [[term] for term in terms] if mapping.each else [terms]
        totals = [saved.sum_alike(plain.replaced(TOTAL), [_joined(group)])[0] for group in groups]
        return _epilogue_tangents(saved, torch.stack(totals) if mapping.each else totals[0], None)

    if saved.term.gathers:
        return _gathered_tangents(statistics.centred(saved), tangents, wide)
    saved = statistics.centred(saved).part(None)
    counted = _counted_with_divisor(saved) if saved.is_weighted_mean else saved.counted()
    given = enumerate(tangents[: saved.term.inputs])
    terms = [_term_tangent(saved, index, tangent, counted) for index, tangent in given if tangent is not None]
    term = sum(terms[1:], terms[0]) if terms else zero

    def total(term: Tensor, reduction: Reduction) -> Tensor:
        if counted is None:
            return saved.sum_alike(reduction, [term.expand(saved.shape)])[0]
        return saved.sum_alike(reduction.masked(), [term.expand(saved.shape), counted])[0]

    of_weights = None if saved.term.weight is None else tangents[saved.term.weight]
    if of_weights is not None:
        mean = _weighted_mean(saved)
        means = None if mean is None else saved.spread(mean.means)
        moving = counted if mean is None else both(counted, saved.spread(mean.is_filled))
        of_weights, slope = widest(of_weights), widest(_weight_slope(saved, counted, means))
        term = widest(term) + products.safe(of_weights, moving) * slope
    of_divisors = None
    if saved.is_weighted_mean:
        of_divisors = total(zero if of_weights is None else of_weights, plain.replaced(result="float64"))
    return _epilogue_tangents(saved, total(term, plain), of_divisors)


def _gathered_slopes(saved: Saved, moves_weights: bool) -> gathers.Slopes:
    mean = _weighted_mean(saved) if moves_weights else None
    return gathers.Slopes(saved, None if mean is None else mean.means)


def _gathered_tangents(saved: Saved, tangents: Changes, wide: torch.dtype) -> tuple[Tensor | None, ...]:
    of_weights = None if saved.term.weight is None else tangents[saved.term.weight]
    slopes, of_divisors = _gathered_slopes(saved, of_weights is not None), None
    totals = [slopes.total(index, own, wide) for index, own in enumerate(tangents) if own is not None]
    if saved.is_weighted_mean:
        of_divisors = torch.zeros_like(saved.divisors)
        if of_weights is not None and saved.term.weight is not None:
            of_divisors = slopes.total(saved.term.weight, of_weights, torch.float64, of_divisor=True)
    return _epilogue_tangents(saved, sum(totals[1:], totals[0]), of_divisors)


def _listed(saved: Saved, index: int) -> Saved:
    return saved._replace(inputs=[saved.inputs[index]], operands=[saved.operands[index]])


def _joined(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.cat([widest(term).reshape(-1) for term in terms])


def _through_epilogue(saved: Saved, change: Tensor) -> Tensor:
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


def _epilogue_tangents(saved: Saved, total: Tensor, of_divisors: Tensor | None) -> tuple[Tensor | None, ...]:
    tangent = _through_epilogue(saved, total)
    of_unrounded = [] if saved.unrounded is None else [tangent.real.clone()]
    return tangent.to(saved.dtype), *[of_divisors] * (saved.divisors is not None), *of_unrounded


def _gradients_in_one_pass(saved: Saved, wanted: list[int], factor: Tensor) -> dict[int, Tensor]:
    """Return the final gradients of any inputs that are like the first, from one reading."""
    inputs, first = saved.operands[: saved.term.inputs], saved.operands[0]
    if not (_is_one_pass(saved, 0, factor) and all(map(products.is_final, (factor, *saved.operands)))):
        return {}
    alike = tuple(
        own
        for own in wanted
        if saved.inputs[own] == saved.inputs[0] and inputs[own].stride() == first.stride()
    )
    if len(alike) < 2:
        return {}
    others = saved.numbers, factor, saved.weights, saved.counted(), saved.inputs[0]
    return dict(zip(alike, formulas.gradients(saved.term.value, alike, inputs, *others), strict=True))


def _gradient_of_input(saved: Saved, index: int, factor: Tensor) -> Tensor:
    formula = partial(_formula_gradient, index) if saved.has_formula else _input_gradient
    return _operand_gradient(saved, index, formula, factor)


def _operand_gradient(saved: Saved, index: int, formula: slabs.Formula, factor: Tensor) -> Tensor:
    """A graph keeps what it is made of, and a compiler fuses it. Only a final gradient gains by slabs."""
    if (
        products.is_final(factor)
        and saved.shape.numel() > slabs.SLAB_ELEMENTS
        and all(operand is None or products.is_final(operand) for operand in saved.operands)
        and not _is_one_pass(saved, index, factor)
    ):
        return slabs.gradient_in_slabs(saved, index, formula, factor)
    return formula(factor, saved.part(None))


def _shares_one_gather(saved: Saved, factor: Tensor) -> bool:
    """Tell whether it is a weighted sum by groups and no more, of floats, with a final gradient."""
    if not (saved.is_grouped and saved.reduction.term == WEIGHTED and saved.reduction.epilogue.is_identity):
        return False
    (_, dtype), (_, weight_type) = saved.inputs
    are_floats = (
        dtype.is_floating_point and weight_type.is_floating_point and weight_type not in products.UNPROMOTED
    )
    are_final = all(own is None or products.is_final(own) for own in (factor, *saved.operands))
    return are_floats and factor.dtype is dtype and are_final


def _weighted_group_gradients(saved: Saved, factor: Tensor, wanted: Sequence[bool]) -> Changes:
    """The gathered factor gives the weights' gradient, and then becomes the input's."""
    (values, weights), spread, counted = saved.operands, saved.spread(factor), saved.counted()
    of_weights = products.summed_product(values, spread, counted, *saved.inputs[1]) if wanted[1] else None
    return spread.mul_(products.safe(weights, counted)) if wanted[0] else None, of_weights


def _is_one_pass(saved: Saved, index: int, factor: Tensor) -> bool:
    """Tell whether a final gradient's formula makes no temporary of the input's size."""
    term, dtypes = saved.term, [dtype for _, dtype in saved.inputs]
    if saved.has_formula and index < term.inputs:
        is_converted = dtypes[index] in products.UNPROMOTED or formulas.is_too_wide(
            saved.weights, saved.operands[: term.inputs]
        )
        return not (is_converted or term.skips_nan or saved.is_grouped or len(term.masks) > 1)
    if term.skips_nan or any(dtype.is_complex or dtype in products.UNPROMOTED for dtype in dtypes):
        return False
    if saved.is_grouped:
        return saved.reduction.term == INPUT and factor.dtype is dtypes[0]
    # On a CPU, torch converts whole operands before it multiplies or selects.
    if not (term.is_transformed or term.is_weighted):
        return factor.is_cuda or not term.masks
    if term.is_weighted:
        return factor.is_cuda and not term.is_transformed and (index == 0 or not saved.is_weighted_mean)
    return factor.is_cuda and term.power == 2 and products.ADDCMUL_SCALES_LAST


def _counted_with_divisor(saved: Saved) -> Tensor:
    """A factor is zero where there is no divisor, but that would not stop a NaN in a higher derivative."""
    return both(saved.counted(), saved.spread(saved.ready_to_spread(saved.divisors != 0)))


def _input_slopes(saved: Saved) -> list[Tensor]:
    """Return tensors whose product, times the term's power, is the unweighted term's derivative."""
    if not saved.term.is_transformed:
        return []
    value = products.computable(saved.operands[0])
    return [value.sgn() if saved.term.is_absolute else value]


def _input_gradient(factor: Tensor, saved: Saved) -> Tensor:
    (shape, dtype), power, factor = saved.inputs[0], saved.term.power, saved.spread(factor)
    if factor.is_complex() and not dtype.is_complex:
        factor = factor.real
    is_guarded = saved.is_weighted_mean and not products.is_final(factor)
    counted = _counted_with_divisor(saved) if is_guarded else saved.counted()
    weights = [] if saved.weights is None else [saved.weights]
    factor = widest(factor) if weights and power > 1 else factor
    others = weights + _input_slopes(saved)
    return products.masked_product(factor, others, counted, shape, dtype, power)


def _formula_gradient(index: int, factor: Tensor, saved: Saved) -> Tensor:
    is_guarded = saved.is_weighted_mean and not products.is_final(factor)
    counted = _counted_with_divisor(saved) if is_guarded else saved.counted()
    return _times_slope(saved, index, saved.spread(factor), counted, saved.inputs[index])


def _times_slope(
    saved: Saved, index: int, factor: Tensor, counted: Tensor | None, like: formulas.Like
) -> Tensor:
    inputs = [*saved.operands[: saved.term.inputs], *map(saved.spread, saved.centre)]
    formula = statistics.formula_for(saved) if saved.centre else saved.term.value
    return formulas.gradients(formula, (index,), inputs, saved.numbers, factor, saved.weights, counted, like)[
        0
    ]


def _term_tangent(saved: Saved, index: int, tangent: Tensor, counted: Tensor | None) -> Tensor:
    """Return each term's change from one input's, where it counts."""
    if saved.has_formula:
        return _times_slope(saved, index, tangent, counted, (saved.shape, torch.float64))
    for slope in _input_slopes(saved):
        tangent = widest(tangent) * products.safe(slope, counted)
    if saved.term.power > 1:
        tangent = tangent * saved.term.power
    if saved.weights is not None:
        tangent = widest(tangent) * products.safe(saved.weights, counted)
    return tangent


def _weighted_mean(saved: Saved) -> WeightedMean | None:
    reduction = saved.reduction
    if not reduction.epilogue.divides:
        return None
    # A weight's derivative is its value less the mean, which cancels all but the mean's last bits.
    result = "complex128" if saved.inputs[0][1].is_complex else "float64"
    precision = "high" if reduction.precision == "fast" else reduction.precision
    mean = reduction._replace(epilogue=MEAN, precision=precision, result=result)
    means, divisors = saved.sum_alike(mean, saved.operands)
    return WeightedMean(*map(saved.ready_to_spread, (means, (saved.divisors != 0) & (divisors != 0))))


def _weight_slope(saved: Saved, counted: Tensor | None, means: Tensor | None) -> Tensor:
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


def _weight_gradient(
    index: int, mean: WeightedMean | None, divisor_factor: Tensor | None, factor: Tensor, saved: Saved
) -> Tensor:
    (shape, dtype), counted, factor = saved.inputs[index], saved.counted(), saved.spread(factor)
    summed = partial(products.summed_product, shape=shape, dtype=dtype)
    moving = counted if mean is None else both(counted, saved.spread(mean.is_filled))
    slope = _weight_slope(saved, moving, None if mean is None else saved.spread(mean.means))
    if slope.is_complex():
        gradient = summed((factor.conj() * widened(slope, factor.dtype)).real, None, moving)
    else:
        gradient = summed(slope, factor.real, moving)
    if divisor_factor is None:
        return gradient
    return gradient + summed(saved.spread(divisor_factor).expand(saved.shape), None, counted)
