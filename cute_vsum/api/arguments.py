"""From the public functions' arguments to a reduction."""

from collections.abc import Iterable, Sequence
from operator import index as as_index
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cute_vsum.ir import Listed, Mapping, Reduction, describe
from cute_vsum.runtime import checks
from cute_vsum.runtime.torch_types import NAMES, result_name

Dims: TypeAlias = int | Sequence[int] | None


def reduction_of(mapping: Mapping, dtype: Any = None, default_float: Any = None, **options: Any) -> Reduction:
    """`describe`, with torch's types in the place of their names."""
    result = None if dtype is None else result_name(dtype)
    return describe(mapping, result=result, default_float=NAMES.get(default_float), **options)


def listed(each: bool) -> Listed:
    checks.check_flag("each", each)
    return Listed(each)


def key_of(dim: Any, keepdim: object, ignore_nan: object = False) -> Any:
    """Return a `dim` that is safe as a key, and check the flags: True equals 1, and a list can change."""
    if type(keepdim) is not bool or type(ignore_nan) is not bool:
        checks.check_flag("keepdim", keepdim)
        checks.check_flag("ignore_nan", ignore_nan)
    if dim is None or type(dim) is int:
        return dim
    dims = []
    for given in dim if isinstance(dim, (tuple, list)) else (dim,):
        if type(given) is not int and not _is_index(given):
            raise TypeError(f"dim must be an int or a tuple of ints, not {dim!r}")
        dims.append(as_index(given))
    return tuple(dims)


def as_list(tensors: Tensor | Iterable[Tensor], name: str = "tensors") -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    is_foreign = not torch.compiler.is_dynamo_compiling() and hasattr(tensors, "__dlpack__")
    if is_foreign:  # another library's array, or an FX proxy: iterable, but not over tensors
        checks.check_tensor(tensors, name)
    if not isinstance(tensors, Iterable):
        raise TypeError(f"{name} must be an iterable of tensors, not {type(tensors).__name__}")
    return list(tensors)


def _is_index(value: object) -> bool:
    if isinstance(value, Tensor):
        is_integer = not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
        return is_integer and value.numel() == 1
    return not isinstance(value, bool) and (isinstance(value, int) or hasattr(value, "__index__"))
