"""Checks tensors against the options, and resolves the defaults, in ways that torch.compile can trace."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Final

import torch
from torch import Tensor

from cute_vsum.ir import dtypes
from cute_vsum.ir.terms import Term
from cute_vsum.runtime.options import LIST_FORMS, Grouping, Options
from cute_vsum.support.torch_private import may_be_dual, may_hold, must_hold

DTYPES: Final[dict[str, torch.dtype]] = {name: getattr(torch, name) for name in dtypes.TYPES}
NAMES: Final = {dtype: name for name, dtype in DTYPES.items()}
COMPLEX: Final = frozenset(dtype for dtype in NAMES if dtype.is_complex)
LABEL_TYPES: Final = (torch.int32, torch.int64)  # of offsets, or an index


def operand_names(options: Options, count: int = 0) -> list[str]:
    if options.form in LIST_FORMS:
        return [f"tensors[{position}]" for position in range(count)]
    return ["tensor", *["weights"] * options.weighted, *["where"] * options.masked]


def check_tensor(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}; {_hint(tensor, name)}")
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


def check_kinds(
    options: Options, operands: Sequence[Tensor], out: Tensor | None
) -> tuple[tuple[int, ...] | None, str]:
    """Check what follows from types, devices and rank. Return the summed dims and the result type."""
    names = operand_names(options)
    for name, operand in zip(names, operands, strict=True):
        check_tensor(operand, name)
        _check_device(name, operand, operands[0].device)
    dims = resolve_dims(options.dim, operands[0].dim())
    if options.form == "groups" and (dims is None or len(dims) != 1):
        raise ValueError(
            f"by groups along one dimension, and dim is {options.dim} of a tensor with {operands[0].dim()}; "
            "flatten the dimensions that it should span"
        )
    if dims is not None and options.strategy != "auto":
        raise ValueError(
            f"strategy={options.strategy!r} is for totals; with dim or by, only 'auto' is allowed"
        )
    if options.masked and operands[-1].dtype != torch.bool:
        raise TypeError(
            f"where must be a bool tensor, not {operands[-1].dtype}; use .bool(), or pass it as weights"
        )
    if options.weighted and operands[1].is_complex():
        raise TypeError(f"weights must be real, not {operands[1].dtype}; sum with its .real and .imag apart")
    numbers = operands[: 1 + options.weighted]
    result = _resolve_result(options, numbers, out)
    for name, operand in zip(names[: len(numbers)], numbers, strict=True):
        _check_result_holds(name, NAMES[operand.dtype], result, options)
    _check_term("tensor", options, *(NAMES[operand.dtype] for operand in numbers))
    return dims, result


def check_broadcast(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    fits = len(shape) <= len(target)
    for dim in range(-len(shape), 0):
        fits = fits and (not may_hold(shape[dim] != 1) or must_hold(shape[dim] == target[dim]))
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which does not broadcast to the input's {tuple(target)}; "
            "dimensions are matched from the last, so unsqueeze it or expand the input"
        )


def check_labels(by: Grouping) -> None:
    labels, name = by.labels, by.name
    check_tensor(labels, name)
    if labels.dtype not in LABEL_TYPES:
        raise TypeError(f"{name} must be int32 or int64, not {labels.dtype}; use .long()")
    if labels.dim() != 1:
        raise ValueError(
            f"{name} must have one dimension, and it has shape {tuple(labels.shape)}; flatten it"
        )
    if by.size is None and not may_hold(labels.shape[0] > 0):
        raise ValueError("offsets is empty; it needs one more element than there are groups")


def check_shapes(
    options: Options, operands: Sequence[Tensor], out: Tensor | None, dims: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Check what follows from one input's extents, and return the result's shape."""
    tensor = operands[0]
    for name, operand in zip(operand_names(options)[1:], operands[1:], strict=True):
        check_broadcast(name, operand.shape, tensor.shape)
    if options.form == "groups" and dims is not None:
        shape = _grouped_shape(options.by, tensor, dims[0])
    else:
        shape = result_shape(tensor.shape, dims, options.keepdim)
    if out is not None:
        check_out_shape(out.shape, shape)
    return shape


def check_out_shape(shape: Sequence[int], result: tuple[int, ...]) -> None:
    if not (shape == result if result else prod(shape) == 1):
        wanted = f"shape {result}" if result else "one element"
        raise ValueError(f"out must have {wanted}, and it has shape {tuple(shape)}; it is never resized")


def check_no_derivative(tensors: Sequence[Tensor]) -> None:
    """For the operands of a call with `out`, and that."""
    if needs_derivative(tensors):
        raise RuntimeError(
            "out= does not support automatic differentiation, and an argument requires grad; "
            "call without out=, or under torch.no_grad()"
        )


def needs_derivative(tensors: Sequence[Tensor]) -> bool:
    backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return backward or (not torch.compiler.is_compiling() and any(map(may_be_dual, tensors)))


def check_list(
    options: Options,
    tensors: Sequence[Tensor],
    positions: Iterable[int],
    out: Tensor | None,
    any_devices: bool = False,
) -> str:
    """Return a list's result type. `positions` has at least the first tensor of each kind."""
    named = [(f"tensors[{position}]", tensors[position]) for position in positions]
    for name, tensor in named:
        check_tensor(tensor, name)
        if tensor.device != tensors[0].device and not any_devices:
            raise ValueError(
                f"{name} is on {tensor.device} and tensors[0] on {tensors[0].device}; "
                "sum each device's tensors in a call of their own"
            )
    result = _resolve_result(options, [tensor for _, tensor in named], out)
    if out is not None and options.sink != "state":
        check_out_shape(out.shape, list_shape(options, len(tensors)))
    for name, tensor in named:
        _check_result_holds(name, NAMES[tensor.dtype], result, options)
        _check_term(name, options, NAMES[tensor.dtype])
    return result


def resolve(
    options: Options, operands: Sequence[Tensor], out: Tensor | None
) -> tuple[Options, tuple[int, ...]]:
    """Check everything. Return the options with their defaults filled in, and the result's shape."""
    if options.form not in LIST_FORMS:
        dims, result = check_kinds(options, operands, out)
        shape = check_shapes(options, operands, out, dims)
    else:
        dims, result = None, check_list(options, operands, range(len(operands)), out)
        shape = list_shape(options, len(operands))
    return options.resolved(dims, DTYPES[result]), shape


def result_shape(shape: Sequence[int], dims: Sequence[int] | None, keepdim: bool) -> tuple[int, ...]:
    summed = [dims is None or dim in dims for dim in range(len(shape))]
    return tuple(
        1 if gone else extent for extent, gone in zip(shape, summed, strict=True) if keepdim or not gone
    )


def list_shape(options: Options, count: int) -> tuple[int, ...]:
    return (count,) if options.form == "each" else ()


def _grouped_shape(by: Grouping, tensor: Tensor, dim: int) -> tuple[int, ...]:
    check_labels(by)
    _check_device(by.name, by.labels, tensor.device)
    if by.size is not None and not must_hold(by.labels.shape[0] == tensor.shape[dim]):
        raise ValueError(
            f"index has {by.labels.shape[0]} elements, and the input {tensor.shape[dim]} rows along "
            f"dim {dim}; give one for each row, and -1 for a row of no group"
        )
    return *tensor.shape[:dim], by.groups, *tensor.shape[dim + 1 :]


def _hint(value: object, name: str) -> str:
    if name == "out" and isinstance(value, (int, tuple, list)):
        return f"the second argument is out, so give dimensions by name: dim={value!r}"
    if isinstance(value, torch.fx.Proxy):
        return "symbolic_trace cannot see inside a sum, so use torch.fx.Tracer(autowrap_modules=(cute_vsum,))"
    return "see torch.from_dlpack" if hasattr(value, "__dlpack__") else "see torch.as_tensor"


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(
            f"{name} is on {tensor.device} and the input on {device}; create {name} on the input's device"
        )


def resolve_dims(given: tuple[int, ...] | None, rank: int) -> tuple[int, ...] | None:
    dims: list[int] = []
    bound = max(rank, 1)  # as in torch, a 0-d tensor has a dimension 0
    for dim in given or ():
        if not -bound <= dim < bound:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], but got {dim})"
            )
        if dim % bound in dims:
            raise RuntimeError(f"dim {dim % bound} appears multiple times in the list of dims")
        dims.append(dim % bound)
    return tuple(sorted(dims)) if dims and rank else None  # as in torch, no dimensions means all


def with_parts(given: tuple[int, ...] | None, rank: int) -> tuple[int, ...] | None:
    """Return the dims to sum of a complex tensor's `view_as_real`, whose parts are one more."""
    dims = resolve_dims(given, rank)
    return None if dims is None else (*dims, rank)


def _resolve_result(options: Options, numbers: Sequence[Tensor], out: Tensor | None) -> str:
    dtype = options.dtype
    if out is not None:
        check_tensor(out, "out")
        if numbers:
            _check_device("out", out, numbers[0].device)
        if dtype not in (None, out.dtype):
            raise TypeError(f"dtype={dtype} disagrees with out, which is {out.dtype}; give only one of them")
        dtype = out.dtype
    if dtype is None:
        dtype = promoted_type(numbers)
        dtype = options.default_float if options.default_float is not None and dtype == torch.int64 else dtype
    if NAMES.get(dtype) not in dtypes.RESULT_TYPES:
        raise TypeError(f"{dtype} cannot hold a sum; choose one of {', '.join(dtypes.RESULT_TYPES)}")
    needs_float = options.default_float is not None or options.sink in ("mean", "root")
    if needs_float and dtypes.is_integer(NAMES[dtype]):
        raise TypeError(f"{dtype} cannot hold a mean or a norm; choose a float dtype")
    return NAMES[dtype]


def promoted_type(tensors: Sequence[Tensor]) -> torch.dtype:
    promoted = torch.int64 if tensors else torch.get_default_dtype()
    for tensor in tensors:
        promoted = torch.promote_types(promoted, DTYPES[dtypes.TYPES[NAMES[tensor.dtype]].default_result])
    return promoted


def _check_result_holds(name: str, element: str, result: str, options: Options) -> None:
    if dtypes.is_complex(element) and not dtypes.is_complex(result):
        raise TypeError(
            f"{name} is {element}, and a {result} result would drop its imaginary part; sum .real"
        )
    if dtypes.is_integer(result) and not dtypes.is_integer(element) and options.sink != "state":
        raise TypeError(
            f"{name} is {element}, and an {result} result would truncate it; choose a float dtype"
        )


def _check_term(name: str, options: Options, element: str, weight: str | None = None) -> None:
    if options.form == "groups" and options.transform and dtypes.is_complex(element):
        raise ValueError(
            f"{name} is {element}, and transforms and norms by groups take real types only; pass its .abs()"
        )
    if options.transform is not None and dtypes.is_complex(element):
        raise ValueError(
            f"{name} is {element}, and transform={options.transform!r} is allowed for real types only; "
            "use norm, or pass torch.view_as_real of it for the squared magnitudes, or its .abs()"
        )
    if options.precision == "exact" and not Term(element, options.transform, weight).can_be_exact:
        operands = f"{name} is {element}" + (f" and weights are {weight}" if weight else "")
        advice = "multiply first, and add the result" if options.sink == "state" else "use precision='high'"
        raise ValueError(
            f"{operands}, and exact squares and products are allowed for integers and for floats of up to "
            f"32 bits; {advice}"
        )
