"""A sum's derivatives, in torch operations that can be differentiated again.

The chain has two links: from the result back through the sink to the total, and from the total to each
position's term. Products are widened like the sum itself, so that one in range is not lost to a factor
that is not.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.ir.terms import TRANSFORMS
from cute_vsum.ops import operators, products, slabs
from cute_vsum.ops.products import both, widened, widest
from cute_vsum.ops.saved import Saved
from cute_vsum.runtime.call import Results
from cute_vsum.runtime.options import LIST_FORMS, Options


class WeightedMean(NamedTuple):
    """What its weights' derivative reads."""

    means: Tensor
    is_filled: Tensor  # an empty output's values may be anything


def needed_operands(
    options: Options, operands: Sequence[Tensor], wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Return what backward reads, so that it keeps no input alive for nothing."""
    if options.transform or options.ignore_nan or (options.weighted and wanted[1]):
        return operands
    return None, *operands[1:]


def gradients(
    saved: Saved, gradient: Tensor | None, divisor_gradient: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    options = saved.options
    found: list[Tensor | None] = [None] * len(wanted)
    if gradient is None:
        if divisor_gradient is None:
            return found
        gradient = torch.zeros_like(divisor_gradient)
    if options.sink == "root" and divisor_gradient is not None:
        gradient = gradient + divisor_gradient
    factor = _through_sink(saved, gradient)
    if options.form in LIST_FORMS:
        factors = factor.unbind() if options.form == "each" else [factor] * len(wanted)
        return [
            _operand_gradient(_listed(saved, index), 0, _input_gradient, factors[index])
            if wanted[index]
            else None
            for index in range(len(wanted))
        ]

    factor = saved.ready_to_spread(factor)
    if wanted[0]:
        found[0] = _operand_gradient(saved, 0, _input_gradient, factor)
    if options.weighted and wanted[1]:
        divisor_factor = None if divisor_gradient is None else saved.ready_to_spread(divisor_gradient)
        mean = _weighted_mean(saved, saved.ready_to_spread)
        formula = partial(_weight_gradient, mean, divisor_factor)
        found[1] = _operand_gradient(saved, 1, formula, factor)
    return found


def result_tangents(saved: Saved, tangents: Sequence[Tensor | None]) -> Results:
    options = saved.options
    wide = saved.dtype if options.sink == "total" else torch.promote_types(saved.dtype, torch.float64)
    plain = Options(options.dim, options.keepdim, wide, options.precision, options.strategy)
    plain = plain if options.by is None else plain.grouped(options.by)
    zero = next(tangent for tangent in tangents if tangent is not None).new_zeros((), dtype=saved.dtype).real
    saved = saved.part(None)
    counted = saved.counted()
    if options.is_weighted_mean:
        counted = both(counted, saved.spread_in_tangent(saved.divisors != 0))
    terms = [
        zero if tangent is None else _term_tangent(saved, index, tangent, counted)
        for index, tangent in enumerate(tangents if options.form in LIST_FORMS else tangents[:1])
    ]
    if options.form in LIST_FORMS:  # not by the list operators, which torch.autograd.functional cannot batch
        groups = [[term] for term in terms] if options.form == "each" else [terms]
        totals = torch.stack([operators.call(plain, [_joined(group)])[0] for group in groups])
        return _sink_tangents(saved, totals if options.form == "each" else totals[0], None)

    def total(term: Tensor, dtype: torch.dtype) -> Tensor:
        masks = [] if counted is None else [counted]
        masked = plain._replace(dtype=dtype, masked=bool(masks))
        return operators.call(masked, [term.expand(saved.shape), *masks])[0]

    (term,), weight_tangent = terms, tangents[1] if options.weighted else None
    if weight_tangent is not None:
        mean = _weighted_mean(saved, saved.spread_in_tangent)
        means, moving = (None, counted) if mean is None else (mean.means, both(counted, mean.is_filled))
        weight_tangent, slope = widest(weight_tangent), widest(_weight_slope(saved, counted, means))
        term = widest(term) + products.safe(weight_tangent, moving) * slope
    divisor_tangent = None
    if options.is_weighted_mean:
        divisor_tangent = total(zero if weight_tangent is None else weight_tangent, torch.float64)
    return _sink_tangents(saved, total(term, wide), divisor_tangent)


def _listed(saved: Saved, index: int) -> Saved:
    return Saved(saved.options, saved.dtype, [saved.inputs[index]], [saved.operands[index]], None)


def _joined(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.cat([widest(term).reshape(-1) for term in terms])


def _through_sink(saved: Saved, change: Tensor) -> Tensor:
    """Multiply by the result's derivative in its total: zero for the root of 0 and for a mean of nothing."""
    options = saved.options
    divisors: Tensor | None = saved.divisors
    if options.sink == "total":
        return change
    if divisors is None:
        shape, dtype = saved.inputs[0]
        dims = options.dim if shape and options.dim else range(len(shape))
        count: Any = torch.sym_max(prod(shape[dim] for dim in dims), 1)
        return torch.div(widened(change, dtype), count)
    if options.sink == "mean" and not options.weighted and products.is_final(change):
        return change / divisors  # the mask drops every position of an output that has none
    nonzero, slopes = divisors != 0, divisors * 2 if options.sink == "root" else divisors
    return torch.where(nonzero, change / torch.where(nonzero, slopes, 1), 0)


def _sink_tangents(saved: Saved, total: Tensor, divisor_tangent: Tensor | None) -> Results:
    tangent = _through_sink(saved, total)
    return tangent.to(saved.dtype), tangent.real.clone() if saved.options.sink == "root" else divisor_tangent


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


def _is_one_pass(saved: Saved, index: int, factor: Tensor) -> bool:
    """Tell whether a final gradient's formula makes no temporary of the input's size."""
    options, dtypes = saved.options, [dtype for _, dtype in saved.inputs]
    if options.ignore_nan or any(dtype.is_complex or dtype in products.UNPROMOTED for dtype in dtypes):
        return False
    if options.by is not None:
        is_plain = not (options.transform or options.weighted or options.masked) and factor.dtype is dtypes[0]
        return is_plain and saved.shape[saved.grouped_dim] <= slabs.SLAB_ELEMENTS
    # On a CPU, torch converts whole operands before it multiplies or selects.
    if not (options.transform or options.weighted):
        return factor.is_cuda or not options.masked
    if options.weighted:
        return factor.is_cuda and not options.transform and (index == 0 or options.sink == "total")
    return factor.is_cuda and options.transform == "square" and products.ADDCMUL_SCALES_LAST


def _input_gradient(factor: Tensor, saved: Saved) -> Tensor:
    shape, dtype = saved.inputs[0]
    factor = saved.spread(factor)
    if factor.is_complex() and not dtype.is_complex:
        factor = factor.real
    _, power, _, slope = TRANSFORMS[saved.options.transform]
    others = [] if saved.weights is None else [saved.weights]
    if slope is not None:
        factor = widest(factor) if others and power > 1 else factor
        others.append(slope(products.computable(saved.operands[0])))
    counted = saved.counted()
    if saved.options.is_weighted_mean and not products.is_final(factor):
        # The factor is zero where there is no divisor, but that would not stop a NaN in a higher derivative.
        counted = both(counted, saved.spread(saved.ready_to_spread(saved.divisors != 0)))
    return products.masked_product(factor, others, counted, shape, dtype, power)


def _term_tangent(saved: Saved, index: int, tangent: Tensor, counted: Tensor | None) -> Tensor:
    """Return each term's change from the input's, where it counts."""
    _, power, _, slope = TRANSFORMS[saved.options.transform]
    if slope is not None:
        tangent = widest(tangent) * slope(products.safe(saved.operands[index], counted)) * power
    if saved.weights is not None:
        tangent = widest(tangent) * products.safe(saved.weights, counted)
    return tangent


def _weighted_mean(saved: Saved, arrange: Callable[[Tensor], Tensor]) -> WeightedMean | None:
    if saved.options.sink != "mean":
        return None
    # A weight's derivative is its value less the mean, which cancels all but the mean's last bits.
    dtype = torch.complex128 if saved.inputs[0][1].is_complex else torch.float64
    precision = "high" if saved.options.precision == "fast" else saved.options.precision
    options = saved.options._replace(dtype=dtype, precision=precision, empty=0.0)
    means, divisors = operators.call(options, saved.operands)
    return WeightedMean(arrange(means), arrange((saved.divisors != 0) & (divisors != 0)))


def _weight_slope(saved: Saved, counted: Tensor | None, means: Tensor | None) -> Tensor:
    """Return the change in the total, less any mean times the divisor's, for a unit change in each weight."""
    options, values = saved.options, saved.operands[0]
    if options.transform is None and means is None:
        return values if products.is_final(values) else products.safe(values, counted)
    base, power, *_ = TRANSFORMS[options.transform]
    values = products.safe(values, counted)
    is_widest = power > 1 or means is not None
    slope: Tensor = base(widest(values) if is_widest else widened(values, saved.dtype)) ** power
    return slope if means is None else slope - means


def _weight_gradient(
    mean: WeightedMean | None, divisor_factor: Tensor | None, factor: Tensor, saved: Saved
) -> Tensor:
    (shape, dtype), counted, factor = saved.inputs[1], saved.counted(), saved.spread(factor)
    divisor_part = None if divisor_factor is None else products.summed_product(
        saved.spread(divisor_factor).expand(saved.shape), None, counted, shape, dtype
    )  # fmt: skip
    if mean is not None:
        counted = both(counted, saved.spread(mean.is_filled))
    slope = _weight_slope(saved, counted, None if mean is None else saved.spread(mean.means))
    if slope.is_complex():
        gradient = products.summed_product(
            (factor.conj() * widened(slope, factor.dtype)).real, None, counted, shape, dtype
        )
    else:
        gradient = products.summed_product(slope, factor.real, counted, shape, dtype)
    return gradient if divisor_part is None else gradient + divisor_part
