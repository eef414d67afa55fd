"""A sum's forward-mode derivative: another sum, of each term's change."""

import torch
from torch import Tensor

from cute_vsum.ir import INPUT, ROUND, TOTAL, Listed, Reduction
from cute_vsum.ops import derivatives, products, statistics
from cute_vsum.ops.derivatives import Changes
from cute_vsum.ops.formulas import Like
from cute_vsum.ops.products import both, widest
from cute_vsum.ops.saved import Saved
from cute_vsum.runtime.torch_types import NAMES


def of_results(saved: Saved, tangents: Changes) -> tuple[Tensor | None, ...]:
    reduction, mapping = saved.reduction, saved.reduction.mapping
    wide = saved.dtype if reduction.epilogue.is_identity else torch.promote_types(saved.dtype, torch.float64)
    plain = reduction._replace(operands=("tensor",), term=INPUT, epilogue=ROUND, result=NAMES[wide])
    zero = next(tangent for tangent in tangents if tangent is not None).new_zeros((), dtype=saved.dtype).real
    if isinstance(mapping, Listed):  # not as a list, which torch.autograd.functional cannot batch
        terms = [
            zero if tangent is None else _term_tangent(derivatives.listed(saved, index), 0, tangent, None)
            for index, tangent in enumerate(tangents)
        ]
        groups = [[term] for term in terms] if mapping.each else [terms]
        totals = [saved.sum_alike(plain.replaced(TOTAL), [_joined(group)])[0] for group in groups]
        return _epilogue_tangents(saved, torch.stack(totals) if mapping.each else totals[0], None)

    if saved.term.gathers:
        return _gathered_tangents(statistics.centred(saved), tangents, wide)
    saved = statistics.centred(saved).part(None)
    counted = derivatives.counted_with_divisor(saved) if saved.is_weighted_mean else saved.counted()
    given = enumerate(tangents[: saved.term.inputs])
    terms = [_term_tangent(saved, index, tangent, counted) for index, tangent in given if tangent is not None]
    term = sum(terms[1:], terms[0]) if terms else zero

    def total(term: Tensor, reduction: Reduction) -> Tensor:
        if counted is None:
            return saved.sum_alike(reduction, [term.expand(saved.shape)])[0]
        return saved.sum_alike(reduction.masked(), [term.expand(saved.shape), counted])[0]

    of_weights = None if saved.term.weight is None else tangents[saved.term.weight]
    if of_weights is not None:
        mean = derivatives.weighted_mean(saved)
        means = None if mean is None else saved.spread(mean.means)
        moving = counted if mean is None else both(counted, saved.spread(mean.is_filled))
        of_weights, slope = widest(of_weights), widest(derivatives.weight_slope(saved, counted, means))
        term = widest(term) + products.safe(of_weights, moving) * slope
    of_divisors = None
    if saved.is_weighted_mean:
        of_divisors = total(zero if of_weights is None else of_weights, plain.replaced(result="float64"))
    return _epilogue_tangents(saved, total(term, plain), of_divisors)


def _gathered_tangents(saved: Saved, tangents: Changes, wide: torch.dtype) -> tuple[Tensor | None, ...]:
    of_weights = None if saved.term.weight is None else tangents[saved.term.weight]
    slopes, of_divisors = derivatives.gathered_slopes(saved, of_weights is not None), None
    totals = [slopes.total(index, own, wide) for index, own in enumerate(tangents) if own is not None]
    if saved.is_weighted_mean:
        of_divisors = torch.zeros_like(saved.divisors)
        if of_weights is not None and saved.term.weight is not None:
            of_divisors = slopes.total(saved.term.weight, of_weights, torch.float64, of_divisor=True)
    return _epilogue_tangents(saved, sum(totals[1:], totals[0]), of_divisors)


def _joined(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.cat([widest(term).reshape(-1) for term in terms])


def _epilogue_tangents(saved: Saved, total: Tensor, of_divisors: Tensor | None) -> tuple[Tensor | None, ...]:
    tangent = derivatives.through_epilogue(saved, total)
    of_unrounded = [] if saved.unrounded is None else [tangent.real.clone()]
    return tangent.to(saved.dtype), *[of_divisors] * (saved.divisors is not None), *of_unrounded


def _term_tangent(saved: Saved, index: int, tangent: Tensor, counted: Tensor | None) -> Tensor:
    """Return each term's change from one input's, where it counts."""
    if saved.has_formula:
        return derivatives.times_slope(saved, index, tangent, counted, Like(saved.shape, torch.float64))
    for slope in derivatives.input_slopes(saved):
        tangent = widest(tangent) * products.safe(slope, counted)
    if saved.term.power > 1:
        tangent = tangent * saved.term.power
    if saved.weights is not None:
        tangent = widest(tangent) * products.safe(saved.weights, counted)
    return tangent
