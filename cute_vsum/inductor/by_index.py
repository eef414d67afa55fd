"""Decides what each sum by index fuses, and which of them share a sort."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

import torch
from torch.fx import Node

from cute_vsum.inductor import calls
from cute_vsum.inductor.calls import Call
from cute_vsum.inductor.fusion import Fusion, Read, Term
from cute_vsum.inductor.nodes import Builder, aten, base_of, is_zero, len_of, value
from cute_vsum.inductor.scatters import Rows
from cute_vsum.ir import INPUT, MEAN, ROUND, Grouped
from cute_vsum.ir.reduction import assembled
from cute_vsum.plan.groups import MOST_SCATTERED_COLUMNS
from cute_vsum.plan.sort import can_sort, prefers_sparse
from cute_vsum.runtime.groups import would_sort
from cute_vsum.runtime.kept_sorts import LEAST_KEPT_ROWS
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.runtime.typed import can_have_initial
from cute_vsum.support.torch_private import example_size


class SumsByIndex:
    """All those of one graph."""

    def __init__(self, build: Builder, precision: str, sums: Iterable[Rows]) -> None:
        self._build, self._precision, self._uses = build, precision, Counter(map(_sort_key, sums))
        self._sorts: dict[Any, list[Node]] = {}

    def replacement(self, node: Node, rows: Rows) -> tuple[Node, str]:
        """Return the updated target, and what was fused."""
        build, dtype, term = self._build, value(rows.target).dtype, self._term(rows)
        # A mean counts the zeros of a target that it includes.
        is_update = not is_zero(rows.target) or (rows.is_mean and rows.includes_self)
        call, is_added_later = self._call(rows, term, is_update, dtype), False
        if call.problem.has_initial and not can_have_initial(call.problem):
            has_gather = any(read.by is not None for read in term.inputs)
            if has_gather and not rows.is_mean and self._precision != "exact":  # which saves the more
                is_update, is_added_later = False, True
                call = self._call(rows, term, False, torch.promote_types(dtype, torch.float32))
            else:
                call = self._call(rows, term := Term([Read(rows.source)]), True, dtype)
        if sort := self._shared_sort(rows, call):
            call = call.sorted_by(sort)
        result = calls.update(build, call, rows.target, node) if is_update else calls.new_sum(build, call)
        if is_added_later:
            result = build.converted(build.call(aten.add.Tensor, rows.target, result), dtype)
        return result, _fused(term, is_update, bool(sort))

    def _term(self, rows: Rows) -> Term:
        """A mean would divide by weights, and an exact product of float64 is refused."""
        fusion = Fusion(self._build, rows.source, rows.dim)
        # Atomics cost more than these bytes, and more for a product.
        if _width(rows) <= MOST_SCATTERED_COLUMNS:
            return fusion.term(takes_weights=False, takes_steps=False)
        term = fusion.term(takes_weights=not rows.is_mean)
        is_wide = any(value(read.node).dtype is torch.float64 for read in term.reads)
        return fusion.term(takes_weights=False) if is_wide and self._precision == "exact" else term

    def _call(self, rows: Rows, term: Term, is_update: bool, dtype: torch.dtype) -> Call:
        dim = rows.dim - value(rows.source).dim()
        # Operands share an index only if they surely have as many rows.
        keys: list[Any] = [read.by and (read.by, str(value(read.node).shape[dim])) for read in term.reads]
        indices = [key for key in dict.fromkeys(keys) if key]
        reduction = assembled(
            Grouped((dim,), negatives="wrapped", skips_empty=is_update), term.value, term.weights is not None,
            dim, tuple(indices.index(key) if key else None for key in keys), ("wrapped",) * len(indices),
            self._precision, NAMES[dtype],
        )  # fmt: skip
        epilogue, initial = MEAN if rows.is_mean else ROUND, is_update and rows.includes_self
        tensors = [*(read.node for read in term.reads), *(index for index, _ in indices), rows.by]
        numbers, size = term.numbers + (0.0,) * rows.is_mean, self._build.size(rows.target, rows.dim)
        return Call(reduction._replace(epilogue=epilogue, initial=initial), tensors, numbers, size)

    def _shared_sort(self, rows: Rows, call: Call) -> list[Node]:
        """Make the sort a node of its own, if another sum or the next step could use it too."""
        key, count, size = _sort_key(rows), example_size(len_of(rows.by)), example_size(value(call.size))
        is_input = base_of(rows.by).op == "placeholder"
        is_kept = is_input and count >= LEAST_KEPT_ROWS and not prefers_sparse(count, size)
        if not ((self._uses[key] > 1 or is_kept) and can_sort(count, size, False)):
            return []
        if not would_sort(call.problem, self._precision, count, _width(rows), size, value(rows.by).device):
            return []
        if key not in self._sorts:
            self._sorts[key] = calls.sort(self._build, rows.by, call.size, is_kept)
        return self._sorts[key]


def _width(rows: Rows) -> int:
    return prod(
        example_size(extent) for dim, extent in enumerate(value(rows.source).shape) if dim != rows.dim
    )


def _sort_key(rows: Rows) -> tuple[Node, str]:
    return rows.by, str(value(rows.target).shape[rows.dim])


def _fused(term: Term, is_update: bool, has_sort: bool) -> str:
    parts = [f"the gather of {read.node}" for read in term.reads if read.by is not None]
    parts += ["its weights"] * (term.weights is not None) + ["a pointwise term"] * (term.value != INPUT)
    parts += ["its target"] * is_update + ["a shared sort"] * has_sort
    return ", ".join(parts) or "terms that Inductor computes"
