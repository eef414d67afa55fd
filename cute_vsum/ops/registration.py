"""Gives the operator its kernels: one for each thing that torch may want of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import Extras, Reduction, lower
from cute_vsum.ir.reduction import decode
from cute_vsum.ops import autograd, batching, exact_states, operator
from cute_vsum.runtime import Results, checks, kept_sorts, memory, sorting, states
from cute_vsum.runtime.torch_types import DTYPES, NAMES
from cute_vsum.support import Tensors

# Library.define costs a third of what torch.library.custom_op does on each call.
library = torch.library.Library("cute_vsum", "DEF")


def register_operators() -> None:
    _define_reduction(operator.SCHEMA)
    _define_reduction(operator.UNCAPTURED_SCHEMA, torch.Tag.cudagraph_unsafe)
    _define(operator.FINAL_SCHEMA, _run_final, _final_fake)
    _define(operator.INTO_SCHEMA, _run_into, lambda *_, **__: None, torch.Tag.flexible_layout)
    # These add no terms.
    _define(
        "sort_index.wrapped(Tensor index, SymInt size, bool keep) -> (Tensor, Tensor)",
        _sort_wrapped,
        _sort_fake,
    )
    _define("sort_index(Tensor index, SymInt size) -> (Tensor, Tensor)", _sort, _sort_fake)
    _define("round_state(Tensor state, ScalarType dtype) -> Tensor", exact_states.round_now, _round_fake)


def _define_reduction(schema: str, *tags: Any) -> None:
    name = _define(schema, partial(_kernel, _run), partial(_kernel, _run_fake), *tags)
    for bit in ("Conjugate", "Negative"):  # or torch would resolve it in a copy
        library.impl(name, torch.library.fallthrough_kernel, bit)
    library.impl(name, partial(_kernel, autograd.record_in_operator), "Autograd")
    torch.library.register_vmap(f"cute_vsum::{name}", batching.run_batched, lib=library)


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> str:
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    name = schema.partition("(")[0]
    for backend in ("CPU", "CUDA"):
        library.impl(name, kernel, backend)
    torch.library.register_fake(f"cute_vsum::{name}", fake, lib=library)
    return name


def _kernel(
    run: Callable[..., Results],
    text: str,
    tensors: list[Tensor],
    scalars: list[Tensor],
    numbers: list[float],
    size: Any,
) -> list[Tensor]:
    reduction = decode(text)
    return list(run(reduction, tensors, operator.extras_of(reduction, scalars, numbers, size)))


def _run(reduction: Reduction, tensors: Tensors, extras: Extras) -> Results:
    extras = operator.with_floats(extras)
    if not reduction.initial:
        return runtime.run(reduction, tensors, None, extras, with_auxiliaries=True)
    states.check(tensors[-1], tensors[-1].shape[:-1])
    return runtime.run(reduction, tensors[:-1], tensors[-1].clone(), extras)


def _run_final(reduction: str, tensors: list[Tensor], numbers: list[float], size: int | None) -> Tensor:
    return runtime.run(decode(reduction), tensors, None, Extras(tuple(numbers), size))[0]


def _final_fake(reduction: str, tensors: list[Tensor], numbers: list[float], size: Any) -> Tensor:
    return _run_fake(decode(reduction), tensors, Extras(size=size))[0]


def _run_into(reduction: str, tensors: list[Tensor], numbers: list[float], size: int, target: Tensor) -> None:
    runtime.run(decode(reduction), tensors, target, Extras(tuple(numbers), size))


def _run_fake(reduction: Reduction, tensors: Tensors, extras: Extras) -> Results:
    tensors = tensors[: len(tensors) - reduction.initial]
    result = checks.check_types(reduction, tensors, None)
    shape = checks.check_shapes(reduction, tensors, None, extras.size)
    types = [NAMES[operand.dtype] for operand in tensors[: len(reduction.operands)]]
    names = result, *lower(reduction, types, result).auxiliaries
    return tuple(tensors[0].new_empty(shape, dtype=DTYPES[name]) for name in names)


def _sort(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    memory.check_storage(index, "index")
    return sorting.plain_sort(index, size)


def _sort_wrapped(index: Tensor, size: int, keep: bool) -> tuple[Tensor, Tensor]:
    memory.check_storage(index, "index")
    return sorting.new_sort(index, size, "wrapped", kept_sorts.sorts_of(index) if keep else None)


def _sort_fake(index: Tensor, size: int, *_: object) -> tuple[Tensor, Tensor]:
    return index.new_empty(index.shape, dtype=torch.int64), index.new_empty(size + 1, dtype=torch.int32)


def _round_fake(state: Tensor, dtype: torch.dtype) -> Tensor:
    return state.new_empty((), dtype=dtype)
