"""Adding to an exact state and rounding it: directly, or by operators for the compiler and tensor subclasses.

Exported programs store the operators' names and schemas, so neither may change.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_vsum.runtime import call, lists, states
from cute_vsum.runtime.options import Options, options_of
from cute_vsum.support.torch_private import PLAIN_TYPES, without_transforms

_library = torch.library.Library("cute_vsum", "FRAGMENT")


def options_for(
    transform: str | None, ignore_nan: bool, weights: Tensor | None, where: Tensor | None
) -> Options:
    """Tensors share a launch, as a list, unless there is another operand to read beside each."""
    term = transform, ignore_nan, weights is not None, where is not None
    form = "all" if weights is None and where is None else "one"
    return options_of((None, False, None, "exact", "auto", *term, "state", None, None, form))


def add(
    state: Tensor,
    tensors: Sequence[Tensor],
    weights: Tensor | None = None,
    where: Tensor | None = None,
    transform: str | None = None,
    ignore_nan: bool = False,
) -> None:
    """Add the terms of all the real tensors, or of none. There is at least one."""
    operands = [operand for operand in (*tensors, weights, where) if operand is not None]
    if not is_dynamo_compiling() and PLAIN_TYPES.issuperset(map(type, operands)):
        return _add_in_place(state, tensors, weights, where, transform, ignore_nan)
    with torch.no_grad():
        state.copy_(torch.ops.cute_vsum.add_to_state(state, tensors, weights, where, transform, ignore_nan))


def rounded(state: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the total as a 0-d tensor of a real float type."""
    round_state = torch.ops.cute_vsum.round_state if is_dynamo_compiling() else _round
    return round_state(state, dtype)


def register_operators() -> None:
    for name, schema, kernel, fake in (
        (
            "add_to_state",
            "(Tensor state, Tensor[] tensors, Tensor? weights, Tensor? where, str? transform, "
            "bool ignore_nan) -> Tensor",
            _add_to_copy,
            lambda state, *_: torch.empty_like(state),
        ),
        ("round_state", "(Tensor state, ScalarType dtype) -> Tensor", _round, _empty_result),
    ):
        _library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        for backend in ("CPU", "CUDA"):
            _library.impl(name, kernel, backend)
        torch.library.register_fake(f"cute_vsum::{name}", fake, lib=_library)


def _add_in_place(
    state: Tensor,
    tensors: Sequence[Tensor],
    weights: Tensor | None,
    where: Tensor | None,
    transform: str | None,
    ignore_nan: bool,
) -> None:
    options = options_for(transform, ignore_nan, weights, where)
    others = [operand for operand in (weights, where) if operand is not None]
    if not others:
        lists.run(options, tensors, state)
        return
    with states.restored_on_failure(state) if len(tensors) > 1 else nullcontext():
        for tensor in tensors:
            call.run(options, [tensor, *others], state)


def _add_to_copy(state: Tensor, *arguments: Any) -> Tensor:
    states.check(state)
    state = state.clone()
    _add_in_place(state, *arguments)
    return state


def _round(state: Tensor, dtype: torch.dtype) -> Tensor:
    with without_transforms():
        states.check(state)
        out = _empty_result(state, dtype)
        states.write_result(state, out)
    return out


def _empty_result(state: Tensor, dtype: torch.dtype) -> Tensor:
    return state.new_empty((), dtype=dtype)
