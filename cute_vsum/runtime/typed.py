"""A reduction that is checked against its tensors' types and device, and so serves every shape."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cute_vsum.cpu import CpuGroupsLauncher, CpuLauncher, Summation
from cute_vsum.device.allocator import allocator_for
from cute_vsum.device.card import card_of
from cute_vsum.ir import Grouped, Listed, Problem, Reduction, lower, resolved
from cute_vsum.launcher import GroupsLauncher, Launcher
from cute_vsum.plan.accumulators import Accumulator, choose_accumulator, most_short_terms
from cute_vsum.plan.groups import GroupPlanner
from cute_vsum.plan.planner import Planner
from cute_vsum.plan.superaccumulator import LOG_MAX_TERMS
from cute_vsum.runtime import checks, memory
from cute_vsum.runtime.checks import LOG_MAX_ELEMENTS, check_count
from cute_vsum.runtime.torch_types import DTYPES, FLOATS, NAMES

_kind_of = attrgetter("dtype", "device", "layout", "is_nested")


class TypedReduction:
    def __init__(self, reduction: Reduction, tensors: Sequence[Tensor], out: Tensor | None) -> None:
        mapping, firsts = reduction.mapping, []
        if isinstance(mapping, Listed):  # a look at the first tensor of each kind will do
            kinds = list(map(_kind_of, tensors))
            firsts = list(map(kinds.index, dict.fromkeys(kinds)))
        result = checks.check_types(reduction, tensors, out, firsts)
        everything = tensors if out is None else (*tensors, out)
        memory.check_unwrapped(everything)

        first, operands = tensors[0], tensors[: len(reduction.operands)]
        self.reduction, self.names = reduction.replaced(result=result), reduction.names(len(tensors))
        types, negated = [NAMES[own.dtype] for own in operands], [own.is_neg() for own in operands]
        self.problem = problem = lower(reduction, types, result, negated, first.is_conj())
        if any(negated[position] for position in problem.term.indices):
            raise ValueError("rows has torch's negative bit set; pass its .resolve_neg()")
        # Only the override and the backend update. They rule out overlaps, and torch counts the write.
        self.is_update = problem.skips_empty
        if problem.has_initial and not can_have_initial(problem):
            raise ValueError(
                "an initial value goes only with plain terms of its own type, with no negative bit"
            )
        self.dtype = DTYPES[result]
        self.auxiliaries = tuple(DTYPES[name] for name in problem.auxiliaries)
        self.sizes = [operand.element_size() for operand in operands]
        self.allocate = allocator_of(first)
        self.requires_grad = any(map(attrgetter("requires_grad"), everything))
        is_exact = reduction.precision == "exact" or problem.is_integer
        self.is_repeatable = is_exact or reduction.strategy != "atomic"
        is_odd_out = out is not None and (out.is_inference() or out.is_neg() or out.is_conj())
        self.is_unusual = is_odd_out or not self.is_repeatable

        self.ndim, self.dims = first.dim(), resolved(mapping.dims, first.dim()) or ()
        self.is_total = not self.dims
        self.kept_dims = [dim for dim in range(self.ndim) if self.dims and dim not in self.dims]
        self.index = first.get_device() if first.is_cuda else None
        self._most_short_terms = most_short_terms(problem)
        self._launchers: dict[bool, tuple[Any, int]] = {}

    def launcher_for(self, count: int, outputs: int = 1, name: str = "the input") -> Any:
        """Return what runs sums of `count` terms each, on this device."""
        is_long = count > self._most_short_terms
        launcher, most = self._launchers.get(is_long) or self._add_launcher(is_long, count)
        if count * outputs > most:
            check_count(name, count, is_exact=most == 2**LOG_MAX_TERMS)
            check_count(name, count * outputs, is_exact=False)
        return launcher

    def _add_launcher(self, is_long: bool, count: int) -> tuple[Any, int]:
        reduction, is_grouped = self.reduction, isinstance(self.reduction.mapping, Grouped)
        accumulator = accumulator_on(self.index, self.problem, reduction.precision, count)
        launcher = shared_launcher(self.problem, accumulator, reduction.strategy, is_grouped, self.index)
        most = 2 ** (LOG_MAX_TERMS if accumulator.has_cells or is_grouped else LOG_MAX_ELEMENTS)
        return self._launchers.setdefault(is_long, (launcher, most))


def can_have_initial(problem: Problem) -> bool:
    """The value that an output holds goes in as one more element of the input, of weight one."""
    term = problem.term
    has_signs = problem.is_negated or problem.is_conjugated or problem.are_weights_negated
    has_plain_weights = term.weight is None or DTYPES[problem.operands[term.weight]] in FLOATS
    is_plain = not (term.is_transformed or term.is_selective or has_signs) and has_plain_weights
    return is_plain and problem.operands[0] == problem.result and problem.skips_empty


def accumulator_on(index: int | None, problem: Problem, precision: str, count: int) -> Accumulator:
    return choose_accumulator(problem, precision, count, index is not None and card_of(index).slow_float64)


@cache
def shared_launcher(
    problem: Problem, accumulator: Accumulator, strategy: str, is_grouped: bool, index: int | None
) -> object:
    if index is None:
        return (CpuGroupsLauncher if is_grouped else CpuLauncher)(Summation(problem, accumulator))
    planner = Planner(problem, accumulator, strategy, card := card_of(index))
    return GroupsLauncher(GroupPlanner(planner, card), index) if is_grouped else Launcher(planner, index)


def allocator_of(tensor: Tensor) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Return an `empty_strided` for a tensor's device."""
    if tensor.is_cuda:
        return allocator_for(tensor.get_device())
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
