"""Checks arguments and resolves their defaults. Reads no memory, so torch.compile can trace it."""

from collections.abc import Iterable, Sequence
from operator import index as as_index
from typing import Any, Final, Literal, NamedTuple, get_args

import torch

from cute_vsum.plan import dtypes
from cute_vsum.plan.planner import Request

Precision = Literal["high", "fast", "exact"]
Strategy = Literal["auto", "single_pass", "two_pass", "atomic"]
Transform = Literal["abs", "square"]
PRECISIONS: Final = get_args(Precision)
STRATEGIES: Final = get_args(Strategy)
TRANSFORMS: Final = (None, *get_args(Transform))

DTYPES: Final[dict[str, torch.dtype]] = {name: getattr(torch, name) for name in dtypes.TYPES}
NAMES: Final = {dtype: name for name, dtype in DTYPES.items()}


class Options(NamedTuple):
    """The keyword arguments of `reduce`, in the order that the registered op takes them."""

    dim: Any = None
    keepdim: bool = False
    dtype: torch.dtype | None = None
    precision: str = "high"
    strategy: str = "auto"
    transform: str | None = None


def check_tensor(tensor: object, name: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}; see torch.as_tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else f"in layout {tensor.layout}"
        raise TypeError(
            f"{name} is {kind}, and only dense tensors are supported; use .values() or .to_dense()"
        )
    if tensor.dtype not in NAMES:
        raise TypeError(
            f"{name} has unsupported dtype {tensor.dtype}; convert it to one of {', '.join(DTYPES)}"
        )
    if tensor.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{name} is on {tensor.device}; move it to a CUDA device or the CPU")


def check_reduce(
    tensor: torch.Tensor, out: torch.Tensor | None, options: Options
) -> tuple[Request, tuple[int, ...]]:
    """Return the request that `reduce`'s arguments make, and the shape of its result."""
    check_tensor(tensor, "tensor")
    check_options(options)
    dims = _resolve_dims(options.dim, tensor.dim())
    if dims is not None and options.strategy != "auto":
        raise ValueError(f"strategy={options.strategy!r} is for totals; with dim, only 'auto' is allowed")
    shape = result_shape(tensor.shape, dims, options.keepdim)
    if out is not None:
        _check_out(out, shape, tensor.device)
    element = NAMES[tensor.dtype]
    result = _resolve_result(options.dtype, out, dtypes.TYPES[element].default_result)
    _check_arithmetic("tensor", element, result, options)
    return Request(element, result, dims, options.precision, options.strategy, options.transform), shape


def check_reduce_all(
    tensors: Sequence[torch.Tensor], positions: Iterable[int], out: torch.Tensor | None, options: Options
) -> str:
    """Return `reduce_all`'s result type. `positions` has at least the first tensor of each kind."""
    check_options(options)
    positions = list(positions)
    promoted = torch.bool if tensors else torch.get_default_dtype()
    for position in positions:
        tensor = tensors[position]
        check_tensor(tensor, f"tensors[{position}]")
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"tensors[{position}] is on {tensor.device} and tensors[0] on {tensors[0].device}; "
                "sum each device's tensors in a call of their own"
            )
        promoted = torch.promote_types(promoted, DTYPES[dtypes.TYPES[NAMES[tensor.dtype]].default_result])
    if out is not None:
        _check_out(out, (), tensors[0].device if tensors else None)
    result = _resolve_result(options.dtype, out, NAMES[promoted])
    for position in positions:
        _check_arithmetic(f"tensors[{position}]", NAMES[tensors[position].dtype], result, options)
    return result


def check_modes(strategy: str, out: torch.Tensor | None) -> None:
    if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out was made in inference mode and cannot be written outside it; pass a clone")
    if strategy == "atomic" and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(
            "strategy='atomic' does not give the same bits on every run, and "
            "torch.use_deterministic_algorithms(True) is set; use strategy='auto'"
        )


def result_shape(shape: Sequence[int], dims: Sequence[int] | None, keepdim: bool) -> tuple[int, ...]:
    summed = [dims is None or dim in dims for dim in range(len(shape))]
    return tuple(
        1 if gone else extent for extent, gone in zip(shape, summed, strict=True) if keepdim or not gone
    )


def check_options(options: Options) -> None:
    for name, value, allowed in (
        ("precision", options.precision, PRECISIONS),
        ("strategy", options.strategy, STRATEGIES),
        ("transform", options.transform, TRANSFORMS),
    ):
        if not isinstance(value, str | None) or value not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    if not isinstance(options.keepdim, bool):
        raise TypeError(f"keepdim must be True or False, not {options.keepdim!r}")
    if not isinstance(options.dtype, torch.dtype | None):
        raise TypeError(f"dtype must be a torch.dtype, not {options.dtype!r}")


def _resolve_dims(dim: Any, rank: int) -> tuple[int, ...] | None:
    if dim is None:
        return None
    dims: list[int] = []
    bound = max(rank, 1)  # as in torch, a 0-d tensor has a dimension 0
    for given in dim if isinstance(dim, tuple | list) else (dim,):
        if isinstance(given, bool) or not (isinstance(given, int) or hasattr(given, "__index__")):
            raise TypeError(f"dim must be an int or a tuple of ints, not {dim!r}")
        position = as_index(given)
        if not -bound <= position < bound:
            raise IndexError(
                f"Dimension out of range "
                f"(expected to be in range of [{-bound}, {bound - 1}], but got {position})"
            )
        if position % bound in dims:
            raise RuntimeError(f"dim {position % bound} appears multiple times in the list of dims")
        dims.append(position % bound)
    return tuple(sorted(dims)) if dims and rank else None  # as in torch, no dimensions means all


def _check_out(out: torch.Tensor, shape: tuple[int, ...], device: torch.device | None) -> None:
    check_tensor(out, "out")
    if device is not None and out.device != device:
        raise ValueError(
            f"out is on {out.device} and the input on {device}; create out on the input's device"
        )
    if not (out.shape == shape if shape else out.numel() == 1):
        wanted = f"shape {shape}" if shape else "one element"
        raise ValueError(f"out must have {wanted}, and it has shape {tuple(out.shape)}; it is never resized")


def _resolve_result(dtype: torch.dtype | None, out: torch.Tensor | None, default: str) -> str:
    if out is not None:
        if dtype not in (None, out.dtype):
            raise TypeError(f"dtype={dtype} disagrees with out, which is {out.dtype}; give only one of them")
        dtype = out.dtype
    if dtype is None:
        return default
    if NAMES.get(dtype) not in dtypes.RESULT_TYPES:
        raise TypeError(f"{dtype} cannot hold a sum; choose one of {', '.join(dtypes.RESULT_TYPES)}")
    return NAMES[dtype]


def _check_arithmetic(name: str, element: str, result: str, options: Options) -> None:
    if dtypes.is_complex(element) and not dtypes.is_complex(result):
        raise TypeError(
            f"{name} is {element}, and a {result} result would drop its imaginary part; sum .real"
        )
    if dtypes.is_integer(result) and not dtypes.is_integer(element):
        raise TypeError(
            f"{name} is {element}, and an {result} result would truncate it; choose a float dtype"
        )
    if options.transform is not None and dtypes.is_complex(element):
        raise ValueError(
            f"{name} is {element}, and transform={options.transform!r} is allowed for real types only; "
            "pass torch.view_as_real of it for the squared magnitudes, or its .abs()"
        )
    wide_squares = options.transform == "square" and dtypes.TYPES[element].size == 8
    if wide_squares and options.precision == "exact" and not dtypes.is_integer(result):
        raise ValueError(
            f"{name} is {element}, and exact squares are allowed for types of up to 32 bits; "
            "use precision='high'"
        )
