"""What the runtime would launch on any card, worked out with no GPU and no memory."""

from math import prod
from typing import NamedTuple
from unittest import mock

import torch

from cute_vsum.ir.mappings import Along, Grouped
from cute_vsum.ir.reduction import describe
from cute_vsum.ops.tracing import trace
from cute_vsum.plan import grids, groups
from cute_vsum.plan.accumulators import choose_accumulator
from cute_vsum.plan.groups import GroupPlanner, Order
from cute_vsum.plan.layout import broadcast
from cute_vsum.plan.planner import Planner
from cute_vsum.runtime.dims import DimsLayout
from cute_vsum.runtime.groups import job_of
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.runtime.typed import TypedReduction
from tests.cards import CARDS


class Planned(NamedTuple):
    steps: list
    sizes: tuple

    def axes(self):
        """Return a strided plan's kept and summed axes."""
        spec = self.steps[0].spec
        fields = len(spec.readers) + 2
        axes = [self.sizes[first : first + fields] for first in range(0, len(self.sizes), fields)]
        return axes[: spec.kept_ndim], axes[spec.kept_ndim :]

    def extents(self, step):
        """Return the kept and the summed extents, with the one that has the vectors counted in those."""
        kept, summed = ([axis[0] for axis in axes] for axes in self.axes())
        packed = kept if step.spec.mapping == "columns" else summed
        packed[0] = grids.ceil_div(packed[0], step.spec.items)
        return kept, summed

    def grid(self, step):
        if step.spec.mapping == "span":
            return grids.span_grid(step.spec, step.tile, *self.sizes)
        return grids.strided_grid(step.spec, step.tile, *map(prod, self.extents(step)))

    def __str__(self):
        return ", then ".join(map(self._describe, self.steps))

    def _describe(self, step):
        spec = step.spec
        words = [
            spec.mapping,
            "/".join(spec.readers) if spec.items > 1 else "one by one",
            spec.accumulator.name,
        ]
        words += [f"or {spec.fallback}"] * bool(spec.fallback)
        words += [spec.finish] * (self.grid(step).splits > 1 or spec.finish in ("alone", "two_pass"))
        return " ".join(words + ["claiming"] * getattr(step.tile, "claiming", 0))


def meta(shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def typed_for(tensors, dtype=None, inputs=1, **options):
    if callable(options.get("transform")):
        options["value"], _ = trace(options.pop("transform"), tensors[:inputs], range(inputs))
    return TypedReduction(describe(result=NAMES.get(dtype), **options), tensors, None)


def planner_for(tensors, count, card=CARDS[90], **options):
    typed = typed_for(tensors, **options)
    accumulator = choose_accumulator(typed.problem, typed.reduction.precision, count, card.slow_float64)
    return Planner(typed.problem, accumulator, typed.reduction.strategy, card)


def plan_of(x, card=CARDS[90], dim=None, weights=None, where=None, others=(), **options):
    """Take the arguments of `reduce`, and any others of `describe`. Each storage starts on a cache line."""
    operands = [operand for operand in (x, *others, weights, where) if operand is not None]
    mapping = Along((dim,) if isinstance(dim, int) else dim and tuple(dim))
    options |= {"inputs": 1 + len(others)}
    options |= {"mapping": mapping, "weighted": weights is not None, "masked": where is not None}
    typed = typed_for(operands, **options)
    layout = DimsLayout(typed, operands, None, None)
    planner = planner_for(operands, layout.job.terms, card, **options)
    addresses = [operand.storage_offset() * operand.element_size() for operand in operands]
    kind, sizes = planner.classify(layout.job, addresses)
    return Planned(planner.plan(kind), sizes)


def grouped_job(x, size, card=CARDS[90], **options):
    """Return the planner and its description of a sum by groups along dim 0."""
    tensors = [x, torch.empty(0, dtype=torch.int64, device=x.device)]
    planner = GroupPlanner(planner_for(tensors, len(x), card, mapping=Grouped(), **options), card)
    return planner, job_of(
        x.shape, [broadcast(x.shape, x.stride(), x.dim())], size, meta((size, *x.shape[1:])).stride(), 0
    )


def grouped_plan(x, size, by, card=CARDS[90], **options):
    planner, job = grouped_job(x, size, card, **options)
    if by == "index" and planner.scatters(job):
        return planner.plan(planner.classify_scatter(job, "int64", "skipped")[0])
    choices = ("int32", Order(True, planner.is_sparse(job))) if by == "index" else ("int64", Order())
    return planner.plan(planner.classify_segments(job, *choices, [0])[0])


def two_rounds():
    """Within this context, even a small table is zeroed only as far as its terms need."""
    return mock.patch.multiple(groups, TABLE_BYTES_WORTH_A_ROUND=0, TABLE_BYTES_WORTH_A_READ=0)
