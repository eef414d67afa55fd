"""A sum along dimensions that several ranks hold parts of.

Its collectives follow from the reduction and the result's shape. They do not depend on how many terms a rank
has, nor on whether those need a gradient.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from cute_vsum.ir import INPUT, NO_EXTRAS, ROUND, Along, Extras, Reduction, dtypes, factored, lower, resolved
from cute_vsum.ops import operator
from cute_vsum.ops.formulas import counted
from cute_vsum.plan import layout
from cute_vsum.runtime import states
from cute_vsum.runtime.torch_types import NAMES, result_dtype
from cute_vsum.sharding import ranks, subtotals
from cute_vsum.sharding.ranks import RankGrid
from cute_vsum.support import Tensors

Part = tuple[Reduction, Tensors, Extras]  # a sum with no epilogue, this rank's operands, and its numbers

MAX_STATES = 2**16  # outputs at once; bounds the memory of an exact sum with many


class SumAcross:
    """No output has more than `most_terms`, on all the ranks together."""

    def __init__(
        self, reduction: Reduction, own: Tensors, numbers: Sequence[float], groups: RankGrid, most_terms: int
    ) -> None:
        self._reduction, self._own, self._groups = reduction, own, groups
        self._term, self._epilogue = factored(reduction.term), reduction.epilogue
        self._of_term = Extras(tuple(numbers[: self._term.numbers]))
        self._numbers = numbers[self._term.numbers :]
        self._dtype = result_dtype(reduction)
        self._wide = subtotals.subtotal_type(self._dtype, reduction.epilogue)

        shape, dims = own[0].shape, reduction.mapping.dims
        self._shape = reduction.mapping.result_shape(shape, None)  # type: ignore[union-attr]
        self._summed = resolved(dims, len(shape)) or range(len(shape))
        self._kept_shape = Along(dims, True).result_shape(shape)
        self._count = prod(shape[dim] for dim in self._summed)
        problem = lower(reduction, [NAMES[operand.dtype] for operand in own], str(reduction.result))
        is_long = problem.is_integer and most_terms << sum(own.highest for own in problem.factors) >= 2**53
        # As `states.is_needed`; but a float64 holds a short sum of integers whole, in far fewer bytes.
        is_exact = is_long if problem.is_integer else reduction.precision == "exact"
        self._needs_states = is_exact and not dtypes.is_integer(problem.result)

    def result(self) -> Tensor:
        own, weight = self._own, self._term.weight if self._epilogue.divides else None
        is_tracked = torch.is_grad_enabled() and any(operand.requires_grad for operand in own)
        learns_weights = is_tracked and weight is not None and own[weight].requires_grad
        if not (self._needs_states or learns_weights):
            mine = self._subtotals(self._sums_behind(own))
            return self._finished(mine, self._met(mine))
        with torch.no_grad():
            if self._needs_states:
                exact, *met = self._from_states(is_tracked)
            else:
                met = self._met(self._subtotals(self._sums_behind(own)))
        if not is_tracked:
            return exact
        sums = self._with_learned_weights(met[-1]) if learns_weights else self._sums_behind(own)
        tracked = self._finished(self._subtotals(sums), met)
        return ranks.with_derivatives_of(tracked, exact) if self._needs_states else tracked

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

    def _with_learned_weights(self, divisors: Tensor) -> list[Part]:
        """Mask the empty outputs, whose zero gradient times a NaN would be NaN.

        The weights become float64, since their gradient is a difference.
        """
        own = [
            operand.double() if at == self._term.weight else operand for at, operand in enumerate(self._own)
        ]
        (terms, *_), of_weights = self._sums_behind(own)
        return [(terms.masked(), [*own, (divisors != 0).view(self._kept_shape)], self._of_term), of_weights]

    def _subtotals(self, sums: list[Part]) -> list[Tensor]:
        """Return this rank's unrounded sums, and then any divisors."""
        precision, found = "high" if self._reduction.precision == "exact" else self._reduction.precision, []
        for (reduction, own, extras), name in zip(sums, (NAMES[self._wide], "float64"), strict=False):
            found.append(operator.call(reduction._replace(result=name, precision=precision), own, extras)[0])
        if self._epilogue.divides and len(sums) == 1:
            found.append(found[0].new_full((), self._count, dtype=torch.float64))
        return found

    def _met(self, mine: list[Tensor]) -> list[Tensor]:
        """Return the sums of all ranks' subtotals. A plain sum is rounded straight to its result type."""
        if len(mine) == 1:
            return [
                ranks.total(mine[0], self._groups, self._dtype if self._epilogue.is_identity else self._wide)
            ]
        met = ranks.total(torch.cat([own.flatten() for own in mine]), self._groups, self._wide)
        totals, divisors = met.split([own.numel() for own in mine])
        return [totals.view(self._shape), divisors.real.view(mine[1].shape)]

    def _finished(self, mine: list[Tensor], met: list[Tensor]) -> Tensor:
        totals = [ranks.as_total_of(*pair, self._groups) for pair in zip(mine, met, strict=True)]
        if self._epilogue.is_identity:
            return totals[0]
        return subtotals.of_totals(self._dtype, self._epilogue, self._numbers, *totals)

    def _from_states(self, with_totals: bool) -> list[Tensor]:
        """Return the exact result, and if asked what `_met` would."""
        own, parts = [operand.expand(self._own[0].shape) for operand in self._own], 1 + self._wide.is_complex
        types = [self._dtype, *[self._wide, *[torch.float64] * self._epilogue.divides] * with_totals]
        found = [own[0].new_empty(self._kept_shape, dtype=dtype) for dtype in types]
        for box in layout.boxes(self._kept_shape, MAX_STATES):
            place = tuple(slice(None) if dim in self._summed else cut for dim, cut in enumerate(box))
            met = self._met_states([operand[place] for operand in own], found[0][box].shape)
            found[0][box] = subtotals.of_states(met, self._dtype, self._epilogue, self._numbers)
            for totals, channels in zip(found[1:], met.split(parts), strict=False):
                totals[box] = subtotals.of_states(channels, totals.dtype)
        return [result.view(self._shape) for result in found]

    def _met_states(self, own: Tensors, shape: Sequence[int]) -> Tensor:
        sums, parts = self._sums_behind(own), 1 + self._wide.is_complex
        channels = states.zero(own[0].device, parts + self._epilogue.divides, *shape)
        is_total = len(self._summed) == len(shape)
        mapping = Along() if is_total else Along(tuple(self._summed), True)
        for (reduction, (first, *others), extras), targets in zip(sums, channels.split(parts), strict=False):
            targets = targets.flatten(1) if is_total else targets
            subtotals.add_to_states(targets, reduction.replaced(mapping), [first], others, extras)
        if self._epilogue.divides and len(sums) == 1:
            channels[-1] = states.of_count(self._count, channels.device)
        ranks.add_states(channels, self._groups)
        return channels
