"""The derivatives of a sum that reads some operands through an index. No gathered tensor is ever written.

Each is another such sum. The result's gradient is read through the groups, and an operand that was read
through an index gets a sum by that index.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.ir import INPUT, Along, Expression, Extras, Factored, Grouped, Mapping
from cute_vsum.ir.formulas import Formula, applied, formula_of, gradients_of
from cute_vsum.ir.reduction import assembled
from cute_vsum.ops import formulas, operator, products, statistics
from cute_vsum.ops.saved import Saved, groups_by_offsets
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.support.torch_private import may_hold


class Index(NamedTuple):
    tensor: Tensor
    negatives: str


class Read(NamedTuple):
    """An operand, by position or through an index."""

    tensor: Any
    by: Index | None = None


class Terms(NamedTuple):
    """A sum's terms, short of its mapping. The first input has the whole shape."""

    value: Expression
    inputs: Sequence[Read]
    weights: Read | None
    masks: Sequence[Read]
    numbers: Sequence[Any] = ()


class Slopes:
    """Gives the terms that are a change times the derivative in one operand."""

    def __init__(self, saved: Saved, means: Tensor | None) -> None:
        """Take a weighted mean's float64 result. What a weight moves is its value less that."""
        self._saved, self._dim, term = saved, saved.term.gathers[0].dim, saved.term
        self.reads = [Read(operand) for operand in saved.operands]
        for gather in term.gathers:
            index = Index(saved.operands[gather.by], gather.negatives)
            rows = saved.inputs[gather.operands[0]].shape[self._dim]
            for position in gather.operands:  # one that is broadcast along the rows has no use for the index
                shape = saved.inputs[position].shape
                if len(shape) >= -self._dim and shape[self._dim] == rows:
                    self.reads[position] = Read(saved.operands[position], index)
        self.groups = _groups_of(saved) if saved.is_grouped else None
        self._masks = [self.reads[position] for position in term.masks]
        centre = saved.centre
        if means is not None:  # an output with no divisor may have any values
            self._masks.append(Read(saved.divisors != 0, self.groups))
            centre = statistics.in_two_parts(means, formulas.value_type(saved.operands[: term.inputs]))
        self._centre = [Read(part, self.groups) for part in centre]

    def times(self, change: Read, position: int, of_divisor: bool = False) -> Terms:
        saved, term = self._saved, self._saved.term
        inputs, weights = self.reads[: term.inputs], None if term.weight is None else self.reads[term.weight]
        if not (term.is_transformed or term.skips_nan or self._centre):
            other = weights if position == 0 else inputs[0]
            if other is None or change.by is not None:
                return Terms(INPUT, [change], other, self._masks)
            return Terms(INPUT, [other], change, self._masks)  # only one that is gathered has every column
        inputs += self._centre + ([] if weights is None else [weights])
        slot = len(inputs) - 1 if position == term.weight else position
        formula = _whole_term(term, saved.reduction.epilogue, bool(self._centre), of_divisor)
        if change.tensor.dtype is torch.float64:
            change = Read(change.tensor.to(formulas.value_type([own.tensor for own in inputs])), change.by)
        return Terms(gradients_of(formula, (slot,)), [*inputs, change], None, self._masks, saved.numbers)

    def gradient(self, position: int, factor: Tensor, of_divisor: bool = False) -> Tensor:
        """Take what broadcasts to the result, with any summed dimensions."""
        factor = factor.real if factor.is_complex() else factor
        terms = self.times(Read(factor, self.groups), position, of_divisor)
        (shape, dtype), index = self._saved.inputs[position], self.reads[position].by
        result = products.result_type(dtype)
        whole = [*self._saved.shape]
        if index is not None:
            whole[self._dim] = shape[self._dim]
        dims = [dim for dim in products.broadcast_dims(shape, whole) if may_hold(whole[dim] != 1)]
        if index is None:  # a new first dimension is summed too, because no dimensions would mean all
            found = self._sum(terms, Along((0, *(dim + 1 for dim in dims)), True), None, None, result, 1)
        else:
            mapping = Grouped((self._dim,), negatives=index.negatives)
            found = self._sum(
                terms, mapping, index.tensor, shape[self._dim], torch.float64 if dims else result
            )
            found = products.summed_product(found, None, None, shape, result) if dims else found
        return found.view(shape).to(dtype)

    def total(self, position: int, tangent: Tensor, dtype: torch.dtype, of_divisor: bool = False) -> Tensor:
        """Return the change in the sum from that in one operand."""
        saved, index = self._saved, self.reads[position].by
        terms, mapping = self.times(Read(tangent, index), position, of_divisor), saved.reduction.mapping
        mapping = mapping._replace(is_sorted=False) if isinstance(mapping, Grouped) else mapping
        return self._sum(terms, mapping, saved.labels, saved.size, dtype)

    def _sum(
        self,
        terms: Terms,
        mapping: Mapping,
        labels: Tensor | None,
        size: Any,
        dtype: torch.dtype,
        new_dims: int = 0,
    ) -> Tensor:
        reads = [*terms.inputs, *([] if terms.weights is None else [terms.weights]), *terms.masks]
        indices = {id(read.by): read.by for read in reads if read.by is not None}
        tensors = [read.tensor for read in reads] + [index.tensor for index in indices.values()]
        if missing := len(self._saved.shape) + new_dims - tensors[0].dim():
            tensors[0] = tensors[0][(None,) * missing]
        is_wide = terms.weights is not None and any(own.dtype is torch.float64 for own in tensors)
        reduction = _assembled(
            mapping, terms.value, terms.weights is not None, self._dim,
            tuple(None if read.by is None else [*indices].index(id(read.by)) for read in reads),
            tuple(index.negatives for index in indices.values()),
            "exact" if self._saved.reduction.precision == "exact" and not is_wide else "high", NAMES[dtype],
        )  # fmt: skip
        tensors += [] if labels is None else [labels]
        extras = Extras(tuple(terms.numbers), size, self._saved.sorts)
        return operator.result(reduction, tensors, extras, all(map(products.is_final, tensors)))


_assembled = lru_cache(1024)(assembled)


def _groups_of(saved: Saved) -> Index:
    mapping = saved.reduction.mapping
    assert isinstance(mapping, Grouped)
    if mapping.labels == "index":
        return Index(saved.labels.resolve_neg(), mapping.negatives)
    groups = groups_by_offsets(saved.labels, slice(0, saved.shape[saved.grouped_dim]))
    return Index(torch.where(groups < saved.size, groups, -1), "skipped")


@lru_cache(1024)
def _whole_term(term: Factored, epilogue: Any, has_centre: bool, of_divisor: bool) -> Formula:
    """Return a term, or its part of a divisor. Its inputs are followed by any centre and any weight."""

    def value(*inputs: Any) -> Any:
        own = applied(term.value, inputs[: term.inputs]) if term.is_computed else inputs[0]
        return abs(own) if term.is_absolute else own * own if term.power > 1 else own

    def weighted(own: Any, inputs: Sequence[Any]) -> Any:
        return own * inputs[-1] if term.is_weighted else own

    def whole(*inputs: Any) -> Any:
        own = value(*inputs) - inputs[term.inputs] - inputs[term.inputs + 1] if has_centre else value(*inputs)
        own = own if epilogue.summary is None else epilogue.summary.term(own)
        return inputs[-1] if of_divisor else weighted(own, inputs)

    def without_nan(*inputs: Any) -> Any:
        """The inputs are replaced too, or a NaN would reach the gradient through `where`."""
        probe = weighted(value(*inputs), inputs)
        return whole(*(own.where(probe == probe, 0) for own in inputs)).where(probe == probe, 0)

    count = term.inputs + 2 * has_centre + term.is_weighted
    return formula_of(without_nan if term.skips_nan else whole, count, term.numbers)
