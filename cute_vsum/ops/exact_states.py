"""Adding to an exact state and rounding it: directly, or by operators for the compiler and subclasses."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_vsum import runtime
from cute_vsum.ir import TOTAL, UNROUNDED, Listed, Reduction, describe
from cute_vsum.ops import operator
from cute_vsum.runtime import checks, states
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import PLAIN_TYPES, without_transforms


def adding(
    weights: Tensor | None, where: Tensor | None, transform: str | None, ignore_nan: bool
) -> tuple[Reduction, list[Tensor]]:
    """Return the reduction that adds such terms to a state, and the operands that go beside each input."""
    checks.check_flag("ignore_nan", ignore_nan)
    others = [operand for operand in (weights, where) if operand is not None]
    reduction = describe(
        transform=transform, weighted=weights is not None, masked=where is not None, ignore_nan=ignore_nan
    )
    return into_state(reduction), others


def into_state(reduction: Reduction) -> Reduction:
    """Inputs share a launch, as a list, unless there is another operand to read beside each."""
    mapping = TOTAL if len(reduction.operands) > 1 else Listed()
    return Reduction(reduction.operands, reduction.term, mapping, True, UNROUNDED, "exact", result="int64")


def add(state: Tensor, reduction: Reduction, tensors: Tensors, others: Tensors = ()) -> None:
    """Add the terms of all the real tensors, or of none. There is at least one."""
    if is_dynamo_compiling() or state.is_meta or not PLAIN_TYPES.issuperset(map(type, (*tensors, *others))):
        with torch.no_grad():
            state.copy_(added(state, reduction, tensors, others))
        return
    calls = _calls(tensors, others)
    with states.restored_on_failure(state) if len(calls) > 1 else nullcontext():
        for operands in calls:
            runtime.run(reduction, operands, state)


def added(state: Tensor, reduction: Reduction, tensors: Tensors, others: Tensors) -> Tensor:
    for operands in _calls(tensors, others):
        (state,) = operator.call(reduction, [*operands, state])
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
