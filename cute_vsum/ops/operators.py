"""The operators' schemas, and how options and operands turn into their arguments and back.

Exported programs store the operators' names and schemas, so neither may change. Those with a second
result give the divisors there, or an empty tensor.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_vsum.runtime.call import Results
from cute_vsum.runtime.options import Grouping, Options, Sorted, dims_of, list_options, options_of
from cute_vsum.support.torch_private import PLAIN_TYPES, example_size, is_transformed

Request = tuple[Options, Sequence[Tensor]]


class Operator(NamedTuple):
    schema: str
    parse: Callable[..., Request]

    def returned(self, results: Results) -> Any:
        result, divisors = results
        if self.schema.endswith("-> Tensor"):
            return result
        return result, result.new_empty(0) if divisors is None else divisors


def _parse_reduce(tensor: Tensor, dim: Any, *options: Any) -> Request:
    return options_of((dims_of(dim), *options, False)), (tensor,)


def _parse_reduce_all(
    tensors: list[Tensor], dtype: torch.dtype, precision: str, transform: str | None
) -> Request:
    return _parse_reduce_list(tensors, dtype, precision, transform, "total", False)


def _parse_reduce_terms(
    tensor: Tensor, weights: Tensor | None, where: Tensor | None, dim: Any, *options: Any
) -> Request:
    *first, sink, empty = options
    _check_sink(sink, "total", "mean", "root")
    operands = [operand for operand in (tensor, weights, where) if operand is not None]
    return options_of((dims_of(dim), *first, weights is not None, where is not None, sink, empty)), operands


def _parse_reduce_groups(
    tensor: Tensor, weights: Tensor | None, where: Tensor | None, *arguments: Any
) -> Request:
    labels, size, order, offsets, dim, dtype, precision, *others = arguments
    options, operands = _parse_reduce_terms(
        tensor, weights, where, dim, False, dtype, precision, "auto", *others
    )
    by = Grouping(labels, size, None, None if order is None else Sorted(order, offsets))
    return options.grouped(by), operands


def _parse_reduce_list(
    tensors: list[Tensor], dtype: torch.dtype, precision: str, transform: str | None, sink: str, each: bool
) -> Request:
    _check_sink(sink, "total", "root")
    return list_options(dtype, precision, transform, sink, each), tensors


def _check_sink(sink: str, *allowed: str) -> None:
    if sink not in allowed:
        raise ValueError(f"sink must be one of {', '.join(map(repr, allowed))}, not {sink!r}")


OPERATORS = {
    "reduce": Operator(
        "(Tensor tensor, int[]? dim, bool keepdim, ScalarType dtype, str precision, str strategy, "
        "str? transform) -> Tensor",
        _parse_reduce,
    ),
    "reduce_all": Operator(
        "(Tensor[] tensors, ScalarType dtype, str precision, str? transform) -> Tensor", _parse_reduce_all
    ),
    "reduce_terms": Operator(
        "(Tensor tensor, Tensor? weights, Tensor? where, int[]? dim, bool keepdim, ScalarType dtype, "
        "str precision, str strategy, str? transform, bool ignore_nan, str sink, float? empty) "
        "-> (Tensor, Tensor)",
        _parse_reduce_terms,
    ),
    "reduce_groups": Operator(
        "(Tensor tensor, Tensor? weights, Tensor? where, Tensor labels, SymInt? size, Tensor? order, "
        "Tensor? offsets, int dim, ScalarType dtype, str precision, str? transform, bool ignore_nan, "
        "str sink, float? empty) -> (Tensor, Tensor)",
        _parse_reduce_groups,
    ),
    "reduce_list": Operator(
        "(Tensor[] tensors, ScalarType dtype, str precision, str? transform, str sink, bool each) "
        "-> (Tensor, Tensor)",
        _parse_reduce_list,
    ),
}
# What `reduce_groups` takes as `order` and `offsets`. As a node of its own, a compiler can share it.
SORT_INDEX = "sort_index(Tensor index, SymInt size) -> (Tensor, Tensor)"
SHARED_SORT_ROW_BYTES = 128  # the sum of shorter rows may do without a sort


def call(options: Options, operands: Sequence[Tensor]) -> Results:
    """Call the simplest operator that takes these options, whose `dtype` is resolved."""
    operators, sink, tensor = torch.ops.cute_vsum, options.sink, operands[0]
    weights, where = operands[1] if options.weighted else None, operands[-1] if options.masked else None
    if options.form == "groups":
        (dim,), by = options.dim or (0,), options.by
        result, divisors = operators.reduce_groups.default(
            tensor, weights, where, by.labels, by.size, *_shared_sort(by, tensor, dim), dim,
            options.dtype, options.precision, options.transform, options.ignore_nan, sink, options.empty,
        )  # fmt: skip
        return result, None if sink == "total" else divisors
    if options.form == "one":
        common = tuple(options)[:6]
        if len(operands) == 1 and sink == "total" and not options.ignore_nan:
            return operators.reduce.default(tensor, *common), None
        result, divisors = operators.reduce_terms.default(
            tensor, weights, where, *common, options.ignore_nan, sink, options.empty
        )
    else:
        arguments = list(operands), options.dtype, options.precision, options.transform
        if options.form == "all" and sink == "total":
            return operators.reduce_all.default(*arguments), None
        result, divisors = operators.reduce_list.default(*arguments, sink, options.form == "each")
    return result, divisors if options.has_divisors else None


def _shared_sort(by: Grouping, tensor: Tensor, dim: int) -> tuple[Tensor | None, Tensor | None]:
    """Decide by the sizes of the traced example, without a guard: the result is the same either way."""
    if by.traced_sort is not None:
        return by.traced_sort
    # Under dynamo this comes again, from the operator's autograd kernel.
    if by.size is None or is_dynamo_compiling() or type(tensor) in PLAIN_TYPES or is_transformed():
        return None, None
    width = prod(
        example_size(extent) for other, extent in enumerate(tensor.shape) if other != dim % tensor.dim()
    )
    if width * tensor.element_size() < SHARED_SORT_ROW_BYTES:
        return None, None
    order, offsets = torch.ops.cute_vsum.sort_index.default(by.labels, by.size)
    return order, offsets
