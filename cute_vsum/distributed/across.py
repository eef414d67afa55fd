"""A sum along dimensions that several ranks hold parts of."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cute_vsum.distributed import ranks, subtotals
from cute_vsum.distributed.ranks import RankGrid
from cute_vsum.ir import INPUT, NO_EXTRAS, ROUND, Along, Extras, Reduction, factored
from cute_vsum.ops.formulas import counted
from cute_vsum.runtime import checks, states
from cute_vsum.support import Tensors

Part = tuple[Reduction, Tensors, Extras]  # a sum with no epilogue, this rank's operands, and its numbers


class SumAcross:
    """Each output has `count` terms, on all the ranks together."""

    def __init__(self, reduction: Reduction, numbers: Sequence[float], groups: RankGrid, count: int) -> None:
        self._reduction, self._groups, self._count = reduction, groups, count
        self._term, self._epilogue = factored(reduction.term), reduction.epilogue
        self._of_term, self._numbers = (
            Extras(tuple(numbers[: self._term.numbers])),
            numbers[self._term.numbers :],
        )
        self._dtype = checks.result_dtype(reduction)
        self._wide = subtotals.subtotal_type(self._dtype, reduction.epilogue)

    def result(self, own: Tensors, is_total: bool) -> Tensor:
        types = [operand.dtype for operand in own]
        if not (is_total and states.is_needed(self._reduction.precision, self._dtype, *types)):
            return self._from_subtotals(own)
        exact = self._from_states(own)
        if not (torch.is_grad_enabled() and any(operand.requires_grad for operand in own)):
            return exact
        return ranks.as_sum_of(self._from_subtotals(own)[None], exact.clone)

    def _from_states(self, own: Tensors) -> Tensor:
        sums, parts = self._sums_behind(own), 1 + self._wide.is_complex
        totals = states.zero(own[0].device, parts + len(sums) - 1)
        for (reduction, operands, extras), targets in zip(sums, totals.split(parts), strict=True):
            subtotals.add_to_states(targets, reduction, operands[:1], operands[1:], extras)
        ranks.add_states(totals, self._groups)
        result = subtotals.of_states(totals, self._dtype, self._epilogue, self._count, self._numbers)
        return result.view(self._reduction.mapping.result_shape(own[0].shape, None))  # type: ignore[union-attr]

    def _from_subtotals(self, own: Tensors) -> Tensor:
        weight = self._term.weight if self._epilogue.divides else None
        if weight is not None and own[weight].requires_grad and torch.is_grad_enabled():
            return self._with_learned_weights([*own[:weight], own[weight].double(), *own[weight + 1 :]])
        pieces = [subtotals.pieces_of(*part, self._wide, self._count) for part in self._sums_behind(own)]
        if self._epilogue.is_identity:
            return ranks.total(pieces[0], self._groups, self._dtype)
        if len(pieces) == 1:
            return self._finished(ranks.total(pieces[0], self._groups, self._wide), self._count)
        totals, divisors = ranks.total(pad_sequence(pieces), self._groups, self._wide)
        return self._finished(totals, divisors.real)

    def _with_learned_weights(self, own: Tensors) -> Tensor:
        """The divisors meet first, to mask the empty outputs. Their zero gradient times a NaN would be NaN.

        The weights come as float64, since their gradient is a difference.
        """
        (terms, *_), of_weights = self._sums_behind(own)
        divisors = self._met(of_weights, torch.float64)
        is_filled = (divisors != 0).view(Along(terms.mapping.dims, True).result_shape(own[0].shape))
        totals = self._met((terms.masked(), [*own, is_filled], self._of_term), self._wide)
        return self._finished(totals, divisors)

    def _met(self, part: Part, wide: torch.dtype) -> Tensor:
        return ranks.total(subtotals.pieces_of(*part, wide, self._count), self._groups, wide)

    def _finished(self, totals: Tensor, divisors: Tensor | int) -> Tensor:
        return subtotals.of_totals(totals, self._dtype, self._epilogue, divisors, self._numbers)

    def _sums_behind(self, own: Tensors) -> list[Part]:
        """Return the sum of the terms, and then any that gives the divisors."""
        term, terms = self._term, self._reduction._replace(epilogue=ROUND, default_float=None)
        if not (self._epilogue.divides and (term.is_selective or term.is_weighted)):
            return [(terms, own, self._of_term)]
        mask = counted(term, own, self._of_term.numbers, [own[position] for position in term.masks])
        weights = None if term.weight is None else own[term.weight]
        first, *masks = (operand for operand in (weights, mask) if operand is not None)
        plain = terms._replace(operands=("tensor",), term=INPUT)
        divisors = plain.masked() if masks else plain, [first.expand(own[0].shape), *masks], NO_EXTRAS
        return [(terms, own, self._of_term), divisors]
