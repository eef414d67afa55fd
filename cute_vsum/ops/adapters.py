"""Other schemas for the one operator. Each only calls it, and torch sees through them.

Programs that releases 0.1 and 0.2 exported store these names and schemas, so neither may change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import MEAN, ROOT, ROUND, Along, Extras, Grouped, Listed, Mapping, describe
from cute_vsum.ops import exact_states, operator
from cute_vsum.ops.registration import library
from cute_vsum.runtime import checks
from cute_vsum.runtime.torch_types import result_name

LIST_SINKS = {"total": ROUND, "root": ROOT}
SINKS = {**LIST_SINKS, "mean": MEAN}
UNLISTED_TENSORS = 16  # a formula's inputs, and one more for each derivative

Pair = tuple[Tensor, Tensor]  # the result, and its one auxiliary or an empty tensor


def register_adapters() -> None:
    for schema, adapter in ADAPTERS.items():
        library.define(schema, tags=torch.Tag.pt2_compliant_tag)
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            library.impl(schema.partition("(")[0], adapter, key)
    for name in ("reduction", "uncaptured_reduction"):
        library.impl(name, _through_unlisted, "Batched")


def _sum(
    mapping: Mapping,
    tensors: Sequence[Tensor | None],
    dtype: torch.dtype,
    precision: str,
    strategy: str,
    transform: str | None,
    ignore_nan: bool = False,
    sink: str = "total",
    empty: float | None = None,
    size: Any = None,
) -> Pair:
    is_list = isinstance(mapping, Listed)
    if sink not in (sinks := LIST_SINKS if is_list else SINKS):
        raise ValueError(f"sink must be one of {', '.join(map(repr, sinks))}, not {sink!r}")
    reduction = describe(
        mapping,
        transform=transform,
        weighted=not is_list and tensors[1] is not None,
        masked=not is_list and tensors[2] is not None,
        ignore_nan=ignore_nan,
        epilogue=sinks[sink],
        precision=precision,
        strategy=strategy,
        result=result_name(dtype),
    )
    extras = Extras(() if empty is None or not reduction.epilogue.numbers else (empty,), size)
    result, *others = operator.call(reduction, _present(tensors), extras)
    return result, others[0] if others else result.detach().new_empty(0)


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _reduce_terms(tensor: Tensor, weights: Any, where: Any, dim: Any, keepdim: bool, *options: Any) -> Pair:
    return _sum(Along(None if dim is None else tuple(dim), keepdim), [tensor, weights, where], *options)


def _reduce_groups(tensor: Tensor, weights: Any, where: Any, labels: Tensor, size: Any, *others: Any) -> Pair:
    order, offsets, dim, dtype, precision, *options = others
    if order is not None and offsets is None:
        raise ValueError(checks.BAD_SORT)
    sort = [] if size is None or order is None else [order, offsets]
    mapping = Grouped((dim,), "offsets" if size is None else "index", is_sorted=bool(sort))
    size = labels.numel() - 1 if size is None else size
    return _sum(mapping, [tensor, weights, where, labels, *sort], dtype, precision, "auto", *options, size)  # type: ignore[call-arg]


def _reduce_list(
    tensors: list[Tensor], dtype: Any, precision: str, transform: Any, sink: str = "total", each: bool = False
) -> Pair:
    return _sum(Listed(each), tensors, dtype, precision, "auto", transform, sink=sink)


def _add_to_state(state: Tensor, tensors: list[Tensor], weights: Any, where: Any, *options: Any) -> Tensor:
    reduction, others, extras = exact_states.adding(weights, where, *options)
    return exact_states.added(state, reduction, tensors, others, extras)


def _through_unlisted(
    text: str, tensors: list[Tensor], scalars: Any, numbers: list[float], size: Any
) -> list[Tensor]:
    """The vmap of `is_grads_batched` and `vectorize` loops over an operator, unless it takes a list."""
    slots = [*tensors, *[None] * (UNLISTED_TENSORS - len(tensors))]
    results = torch.ops.cute_vsum.reduction.unlisted(text, [*map(float, scalars), *numbers], size, *slots)
    return [result for result in results if result.dtype != torch.bool]


def _unlisted(text: str, numbers: list[float], size: Any, *slots: Tensor | None) -> tuple[Tensor, ...]:
    """No result is a bool, so those stand for the auxiliaries that are absent."""
    results = torch.ops.cute_vsum.reduction.default(text, _present(slots), [], numbers, size)
    return *results, *(results[0].new_empty(0, dtype=torch.bool) for _ in range(3 - len(results)))


ADAPTERS: dict[str, Callable[..., Any]] = {
    "reduce(Tensor tensor, int[]? dim, bool keepdim, ScalarType dtype, str precision, str strategy, "
    "str? transform) -> Tensor": lambda tensor, *options: _reduce_terms(tensor, None, None, *options)[0],
    "reduce_all(Tensor[] tensors, ScalarType dtype, str precision, str? transform) "
    "-> Tensor": lambda *arguments: _reduce_list(*arguments)[0],
    "reduce_terms(Tensor tensor, Tensor? weights, Tensor? where, int[]? dim, bool keepdim, ScalarType dtype, "
    "str precision, str strategy, str? transform, bool ignore_nan, str sink, float? empty) "
    "-> (Tensor, Tensor)": _reduce_terms,
    "reduce_groups(Tensor tensor, Tensor? weights, Tensor? where, Tensor labels, SymInt? size, "
    "Tensor? order, Tensor? offsets, int dim, ScalarType dtype, str precision, str? transform, "
    "bool ignore_nan, str sink, float? empty) -> (Tensor, Tensor)": _reduce_groups,
    "reduce_list(Tensor[] tensors, ScalarType dtype, str precision, str? transform, str sink, bool each) "
    "-> (Tensor, Tensor)": _reduce_list,
    "add_to_state(Tensor state, Tensor[] tensors, Tensor? weights, Tensor? where, str? transform, "
    "bool ignore_nan) -> Tensor": _add_to_state,
    "reduction.unlisted(str reduction, float[] numbers, SymInt? size, "
    + ", ".join(f"Tensor? tensor{slot}" for slot in range(UNLISTED_TENSORS))
    + ") -> (Tensor, Tensor, Tensor)": _unlisted,
}
