"""Checks tensors against a reduction, and settles its result type, in ways that torch.compile can trace."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final

import torch
from torch import Tensor

from cute_vsum.ir import Along, Factored, Grouped, Listed, Reduction, dtypes, factored, mappings
from cute_vsum.plan.superaccumulator import LOG_MAX_TERMS, STATE_WORDS
from cute_vsum.runtime.torch_types import DTYPES, LABEL_TYPES, NAMES, promoted_type, result_name
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import may_be_dual, may_hold, must_hold

LOG_MAX_ELEMENTS: Final = 48  # in one call; only an expanded view can have more
BAD_SORT: Final = "order and offsets must be what cute_vsum::sort_index gives for the index"


def resolve(
    reduction: Reduction, tensors: Tensors, out: Tensor | None, size: Any
) -> tuple[Reduction, tuple[int, ...]]:
    """Check everything. Return the reduction with its result type, and the result's shape."""
    result = check_types(reduction, tensors, out)
    return reduction.replaced(result=result), check_shapes(reduction, tensors, out, size)


def check_types(
    reduction: Reduction,
    tensors: Tensors,
    out: Tensor | None,
    firsts: Sequence[int] = (),
    apart: bool = False,
) -> str:
    """Check what holds for every shape, and return the result type.

    The positions `firsts` may stand for all of a list, whose tensors may lie on devices `apart`.
    """
    mapping, names, term = reduction.mapping, reduction.names(len(tensors)), factored(reduction.term)
    is_list, numbers = isinstance(mapping, Listed), []
    for position in firsts or range(len(tensors)):
        name, tensor = names[position], tensors[position]
        check_tensor(tensor, name)
        dtype = tensor.dtype
        if not apart:
            _check_device(name, tensor, tensors[0].device, is_list)
        if position in term.masks and dtype != torch.bool:
            raise TypeError(f"where must be a bool tensor, not {dtype}; use .bool(), or pass it as weights")
        if position == term.weight and dtype.is_complex:
            raise TypeError(f"weights must be real, not {dtype}; sum with its .real and .imag apart")
        if position in [gather.by for gather in term.gathers]:  # torch 2.8 cannot trace `term.indices`
            check_labels(tensor, name)
        elif term.gathers and dtype.is_complex:
            raise TypeError(
                f"{name} is {dtype}, and rows takes real types only; pass torch.view_as_real of it"
            )
        elif position not in term.masks and (is_list or position < len(reduction.operands)):
            numbers.append((name, NAMES[dtype]))
    if not is_list:
        _check_mapping(reduction, tensors)
    if out is not None:
        check_tensor(out, "out", has_dim=not is_list)
        if tensors:
            _check_device("out", out, tensors[0].device, False)
    types = tuple(own for _, own in numbers)
    result = _result_type(reduction, term, types, out)
    for name, element in numbers if is_list else numbers[: term.inputs]:
        _check_term(reduction, name, element, term, (element,) if is_list else types)
    for name, element in numbers:  # an exact state holds what a float64 does
        _check_result_holds(name, element, term, result if reduction.epilogue.rounds else "float64")
    return result


def check_shapes(reduction: Reduction, tensors: Tensors, out: Tensor | None, size: Any) -> tuple[int, ...]:
    """Check what follows from the extents, and return the result's shape."""
    mapping, count = reduction.mapping, len(reduction.operands)
    if isinstance(mapping, Listed):
        shape: tuple[int, ...] = (len(tensors),) if mapping.each else ()
    else:
        term = factored(reduction.term)
        whole, *others = shapes_as_read(term, [own.shape for own in tensors[:count]])
        for name, own in zip(reduction.operands[1:], others, strict=True):
            _check_broadcast(name, own, whole)
        if isinstance(mapping, Grouped):
            _check_rows(mapping, whole, tensors[count:], size, len(term.gathers) > 0)
        shape = mapping.result_shape(whole, size)
    if not reduction.epilogue.rounds:
        shape = (*shape, STATE_WORDS)
    if out is not None:
        check_out_shape(out.shape, shape)
    return shape


def shapes_as_read(term: Factored, shapes: Sequence[Any]) -> list[Any]:
    """Return the operands' shapes once they are gathered. An index then lies along its dimension."""
    found = list(shapes)
    for dim, index, _, operands in term.gathers:
        count, rows = shapes[index][0], shapes[operands[0]][dim]
        found[index] = (count, *[1] * (-1 - dim))
        for position in operands:
            own = [*shapes[position]]
            if position == operands[0] or (len(own) >= -dim and may_hold(own[dim] != 1)):
                own[dim] = count
            found[position] = tuple(own)
        for position in operands[1:]:
            own = shapes[position]
            if len(own) >= -dim and may_hold(own[dim] != 1) and not must_hold(own[dim] == rows):
                raise ValueError(f"inputs that are gathered by one index have {rows} and {own[dim]} rows")
    return found


def check_tensor(tensor: object, name: str, has_dim: bool = True) -> None:
    if not isinstance(tensor, Tensor):
        hint = _hint(tensor, name if has_dim else "")
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}; {hint}")
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else f"in layout {tensor.layout}"
        raise TypeError(
            f"{name} is {kind}, and only strided tensors are supported; use .values() or .to_dense()"
        )
    if tensor.dtype not in NAMES:
        raise TypeError(
            f"{name} has unsupported dtype {tensor.dtype}; convert it to one of {', '.join(DTYPES)}"
        )
    if tensor.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{name} is on {tensor.device}; move it to a CUDA device or the CPU")


def check_labels(labels: Tensor, name: str) -> None:
    check_tensor(labels, name)
    if labels.dtype not in LABEL_TYPES:
        raise TypeError(f"{name} must be int32 or int64, not {labels.dtype}; use .long()")
    if labels.dim() != 1:
        raise ValueError(f"{name} must have one dimension, and it has {labels.dim()}; flatten it")


def check_groups(size: Any, labels: str) -> None:
    if not may_hold(size >= 0):
        is_empty = "offsets is empty; it needs one more element than there are groups"
        raise ValueError(is_empty if labels == "offsets" else f"size must not be negative, and it is {size}")
    if isinstance(size, int) and not torch.compiler.is_compiling() and size > 2**LOG_MAX_ELEMENTS:
        raise ValueError(
            f"there can be at most 2**{LOG_MAX_ELEMENTS} groups, not {size}; number them densely"
        )


def check_out_shape(shape: Sequence[int], result: tuple[int, ...]) -> None:
    if not (shape == result if result else prod(shape) == 1):
        wanted = f"shape {result}" if result else "one element"
        raise ValueError(f"out must have {wanted}, and it has shape {tuple(shape)}; it is never resized")


def check_count(name: str, count: int, is_exact: bool) -> None:
    if is_exact and count > 2**LOG_MAX_TERMS:
        raise ValueError(
            f"an exact or grouped sum takes at most 2**{LOG_MAX_TERMS} elements for each result, and "
            f"{name} has {count}; add it to an ExactSum in pieces"
        )
    if count > 2**LOG_MAX_ELEMENTS:
        raise ValueError(
            f"a sum takes at most 2**{LOG_MAX_ELEMENTS} elements, and {name} has {count}; "
            "sum it before it is expanded, and multiply"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_no_derivative(tensors: Tensors) -> None:
    """For the tensors of a call with `out`, and that."""
    if needs_derivative(tensors):
        raise RuntimeError(
            "out= does not support automatic differentiation, and an argument requires grad; "
            "call without out=, or under torch.no_grad()"
        )


def needs_derivative(tensors: Tensors) -> bool:
    backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return backward or (not torch.compiler.is_compiling() and any(map(may_be_dual, tensors)))


def _hint(value: object, name: str) -> str:
    if name == "tensor" and isinstance(value, (tuple, list)) and any(map(torch.is_tensor, value)):
        return "reduce_all sums several tensors, and a function as transform combines their elements"
    if name == "out" and isinstance(value, (int, tuple, list)):
        return f"the second argument is out, so give dimensions by name: dim={value!r}"
    if isinstance(value, torch.fx.Proxy):
        return "symbolic_trace cannot see inside a sum, so use torch.fx.Tracer(autowrap_modules=(cute_vsum,))"
    return "see torch.from_dlpack" if hasattr(value, "__dlpack__") else "see torch.as_tensor"


def _check_device(name: str, tensor: Tensor, device: torch.device, is_listed: bool) -> None:
    if tensor.device != device:
        first = "tensors[0]" if is_listed else "the input"
        fix = "sum each device's tensors in a call of their own" if is_listed else f"create {name} there"
        raise ValueError(f"{name} is on {tensor.device} and {first} on {device}; {fix}")


def _check_mapping(reduction: Reduction, tensors: Tensors) -> None:
    mapping, ndim = reduction.mapping, tensors[0].dim()
    if not isinstance(mapping, Along):
        mappings.row_dim(mapping.dims, ndim)
        check_labels(tensors[len(reduction.operands)], mapping.tensors[0])
    if mappings.resolved(mapping.dims, ndim) is not None and reduction.strategy != "auto":
        raise ValueError(
            f"strategy={reduction.strategy!r} is for totals; with dim or by, only 'auto' is allowed"
        )


def _check_broadcast(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    fits = len(shape) <= len(target)
    for dim in range(-len(shape), 0):
        fits = fits and (not may_hold(shape[dim] != 1) or must_hold(shape[dim] == target[dim]))
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which does not broadcast to the input's {tuple(target)}; "
            "dimensions are matched from the last, so unsqueeze it or expand the input"
        )


def _check_rows(
    mapping: Grouped, shape: Sequence[int], tensors: Tensors, size: Any, is_gathered: bool
) -> None:
    dim, count = mappings.row_dim(mapping.dims, len(shape)), tensors[0].shape[0]
    check_groups(size, mapping.labels)
    if mapping.labels == "offsets" and not must_hold(count == size + 1):
        raise ValueError(f"offsets has {count} elements, for {size} groups; it needs one more than those")
    if mapping.labels == "index" and not must_hold(count == shape[dim]):
        other = f"rows {shape[dim]}" if is_gathered else f"the input {shape[dim]} rows along dim {dim}"
        raise ValueError(
            f"index has {count} elements, and {other}; give one for each row, and -1 for a row of no group"
        )
    sort = [(torch.int64, count), (torch.int32, size + 1)] if mapping.is_sorted else []
    for own, (dtype, length) in zip(tensors[1:], sort, strict=True):
        is_vector = own.dim() == 1 and own.is_contiguous()
        if not (is_vector and own.dtype == dtype and may_hold(own.shape[0] == length)):
            raise ValueError(BAD_SORT)


def _result_type(reduction: Reduction, term: Factored, types: Sequence[str], out: Tensor | None) -> str:
    result = reduction.result
    if out is not None:
        if result not in (None, NAMES[out.dtype]):
            raise TypeError(
                f"dtype=torch.{result} disagrees with out, which is {out.dtype}; give only one of them"
            )
        result = result_name(out.dtype)
    if result is None:
        result = NAMES[promoted_type(types)]
        if result == "int64":
            result = reduction.default_float or ("float32" if term.is_computed else result)
    if dtypes.is_integer(result) and (reduction.default_float or not reduction.epilogue.is_identity):
        raise TypeError(f"torch.{result} cannot hold a mean, a statistic or a norm; choose a float dtype")
    return result


def _check_result_holds(name: str, element: str, term: Factored, result: str) -> None:
    if dtypes.is_complex(element) and not dtypes.is_complex(result):
        raise TypeError(
            f"{name} is {element}, and a {result} result would drop its imaginary part; sum .real"
        )
    if dtypes.is_integer(result) and (term.is_computed or not dtypes.is_integer(element)):
        subject = "the term is a float" if term.is_computed else f"{name} is {element}"
        raise TypeError(f"{subject}, and an {result} result would truncate it; choose a float dtype")


def _check_term(reduction: Reduction, name: str, element: str, term: Factored, types: Sequence[str]) -> None:
    if reduction.epilogue.summary is not None:
        _check_statistic(reduction, name, element)
    if dtypes.is_complex(element) and (term.is_transformed or reduction.epilogue.function is not None):
        raise ValueError(
            f"{name} is {element}, and transforms, the 1-norm and norms by groups take real types only; "
            "pass its .abs(), or torch.view_as_real of it for the squared magnitudes"
        )
    if reduction.precision == "exact" and not term.can_be_exact(types):
        operands = f"the term is {term.value_type(types)}" if term.is_computed else f"{name} is {element}"
        operands += "" if term.weight is None else f" and weights are {types[term.weight]}"
        advice = "use precision='high'" if reduction.epilogue.rounds else "multiply first, and add the result"
        raise ValueError(
            f"{operands}, and exact squares and products are allowed for integers and for floats of up to "
            f"32 bits; {advice}"
        )


def _check_statistic(reduction: Reduction, name: str, element: str) -> None:
    if dtypes.is_complex(element):
        raise TypeError(
            f"{name} is {element}, and var, std and logsumexp take real types only; pass .real or .imag"
        )
    if reduction.precision == "exact":
        raise ValueError(
            "var, std and logsumexp round on the way, and cannot be exact; "
            "use precision='high', which repeats to the bit"
        )
