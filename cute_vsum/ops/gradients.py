"""A sum's backward pass: each operand's gradient, with as few temporaries as its form allows."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from cute_vsum.ir import INPUT, Factored, Gathered, Grouped, Listed, Reduction
from cute_vsum.ops import derivatives, formulas, products, slabs, statistics
from cute_vsum.ops.derivatives import Changes, WeightedMean
from cute_vsum.ops.products import both, widened, widest
from cute_vsum.ops.saved import Saved

WEIGHTED = ("weighted", INPUT, 1)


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


def of_operands(saved: Saved, gradient: Tensor | None, others: Changes, wanted: Sequence[bool]) -> Changes:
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
    factor = derivatives.through_epilogue(saved, gradient)
    if isinstance(mapping, Listed):
        factors = factor.unbind() if mapping.each else [factor] * len(wanted)
        for index in compress(range(len(wanted)), wanted):
            found[index] = _gradient_of_input(derivatives.listed(saved, index), 0, factors[index])
        return found

    saved, factor = statistics.centred(saved), saved.ready_to_spread(factor)
    if saved.term.gathers:
        slopes = derivatives.gathered_slopes(saved, weight is not None and wanted[weight])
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
        rule = partial(_weight_gradient, weight, derivatives.weighted_mean(saved), divisor_factor)
        found[weight] = _operand_gradient(saved, weight, rule, factor)
    return found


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
    rule = partial(_formula_gradient, index) if saved.has_formula else _input_gradient
    return _operand_gradient(saved, index, rule, factor)


def _operand_gradient(saved: Saved, index: int, rule: slabs.Rule, factor: Tensor) -> Tensor:
    """A graph keeps what it is made of, and a compiler fuses it. Only a final gradient gains by slabs."""
    if (
        products.is_final(factor)
        and saved.shape.numel() > slabs.SLAB_ELEMENTS
        and all(operand is None or products.is_final(operand) for operand in saved.operands)
        and not _is_one_pass(saved, index, factor)
    ):
        return slabs.gradient_in_slabs(saved, index, rule, factor)
    return rule(factor, saved.part(None))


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
    """Tell whether a final gradient's rule makes no temporary of the input's size."""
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


def _input_gradient(factor: Tensor, saved: Saved) -> Tensor:
    (shape, dtype), power, factor = saved.inputs[0], saved.term.power, saved.spread(factor)
    if factor.is_complex() and not dtype.is_complex:
        factor = factor.real
    counted = _counted(saved, factor)
    weights = [] if saved.weights is None else [saved.weights]
    factor = widest(factor) if weights and power > 1 else factor
    others = weights + derivatives.input_slopes(saved)
    return products.masked_product(factor, others, counted, shape, dtype, power)


def _formula_gradient(index: int, factor: Tensor, saved: Saved) -> Tensor:
    return derivatives.times_slope(
        saved, index, saved.spread(factor), _counted(saved, factor), saved.inputs[index]
    )


def _counted(saved: Saved, factor: Tensor) -> Tensor | None:
    is_guarded = saved.is_weighted_mean and not products.is_final(factor)
    return derivatives.counted_with_divisor(saved) if is_guarded else saved.counted()


def _weight_gradient(
    index: int, mean: WeightedMean | None, divisor_factor: Tensor | None, factor: Tensor, saved: Saved
) -> Tensor:
    (shape, dtype), counted, factor = saved.inputs[index], saved.counted(), saved.spread(factor)
    summed = partial(products.summed_product, shape=shape, dtype=dtype)
    moving = counted if mean is None else both(counted, saved.spread(mean.is_filled))
    slope = derivatives.weight_slope(saved, moving, None if mean is None else saved.spread(mean.means))
    if slope.is_complex():
        gradient = summed((factor.conj() * widened(slope, factor.dtype)).real, None, moving)
    else:
        gradient = summed(slope, factor.real, moving)
    if divisor_factor is None:
        return gradient
    return gradient + summed(saved.spread(divisor_factor).expand(saved.shape), None, counted)
