"""Adding to an exact state and rounding it: directly, or by operators for the compiler and subclasses."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_vsum import runtime
from cute_vsum.ir import NO_EXTRAS, TOTAL, UNROUNDED, Extras, Listed, Reduction, describe
from cute_vsum.ops import operator, tracing
from cute_vsum.runtime import checks, states
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import PLAIN_TYPES, without_transforms


def adding(
    weights: Tensor | None, where: Tensor | None, transform: Any, ignore_nan: bool, tensors: Tensors = ()
) -> tuple[Reduction, list[Tensor], Extras]:
    """Return the reduction that adds such terms to a state, the operands beside each input, and extras."""
    checks.check_flag("ignore_nan", ignore_nan)
    others = [operand for operand in (weights, where) if operand is not None]
    value, transform, extras = tracing.of_each(transform, tensors)
    reduction = describe(
        value=value,
        transform=transform,
        weighted=weights is not None,
        masked=where is not None,
        ignore_nan=ignore_nan,
    )
    return into_state(reduction), others, extras


def into_state(reduction: Reduction) -> Reduction:
    """A total's inputs share a launch, as a list, unless there is another operand to read beside each."""
    total = TOTAL if len(reduction.operands) > 1 else Listed()
    mapping = reduction.mapping if reduction.mapping.dims else total
    return Reduction(reduction.operands, reduction.term, mapping, True, UNROUNDED, "exact", result="int64")


def add(
    state: Tensor, reduction: Reduction, tensors: Tensors, others: Tensors = (), extras: Extras = NO_EXTRAS
) -> None:
    """Add the terms of all the real tensors, or of none. There is at least one."""
    if is_dynamo_compiling() or state.is_meta or not PLAIN_TYPES.issuperset(map(type, (*tensors, *others))):
        with torch.no_grad():
            state.copy_(added(state, reduction, tensors, others, extras))
        return
    calls = _calls(tensors, others)
    with states.restored_on_failure(state) if len(calls) > 1 else nullcontext():
        for operands in calls:
            runtime.run(reduction, operands, state, extras)


def added(state: Tensor, reduction: Reduction, tensors: Tensors, others: Tensors, extras: Extras) -> Tensor:
    for operands in _calls(tensors, others):
        (state,) = operator.call(reduction, [*operands, state], extras)
    return state


def rounded(state: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the total as a 0-d tensor of a real float type."""
    round_state = torch.ops.cute_vsum.round_state if is_dynamo_compiling() or state.is_meta else round_now
    return round_state(state, dtype)


def round_now(state: Tensor, dtype: torch.dtype) -> Tensor:
    with without_transforms():
        states.check(state)
        out = state.new_empty((), dtype=dtype)
        states.write_result(state, dtype, out.data_ptr())
    return out


def _calls(tensors: Tensors, others: Tensors) -> list[Tensors]:
    return [[tensor, *others] for tensor in tensors] if others else [tensors]
