"""What torch's rules for several operators share.

These checks need not tell a bad call from one that is only beyond us: torch's kernel does that.
"""

from functools import lru_cache
from typing import Final

import torch
from torch import Tensor

from cute_vsum.ir import describe
from cute_vsum.runtime.checks import LABEL_TYPES

FLOATS: Final = frozenset((torch.float64, torch.float32, torch.float16, torch.bfloat16))
INEXACT: Final = FLOATS | {torch.complex64, torch.complex128}
INTEGERS: Final = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
MOST_DIMS: Final = 64  # that torch reduces

described = lru_cache(1024)(describe)
_has_names = getattr(Tensor, "has_names", lambda tensor: False)  # newer releases of torch have no names


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def require_type(dtype: torch.dtype, allowed: frozenset[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"the type is {dtype}")


def require_alike(tensor: Tensor, other: Tensor) -> None:
    require(other.dtype == tensor.dtype and other.device == tensor.device, "the types or devices differ")


def require_index(index: Tensor, tensor: Tensor) -> None:
    require(index.dtype in LABEL_TYPES, "the index is neither int32 nor int64")
    require(index.device == tensor.device, "the index is on another device")


def require_scalar(value: complex, dtype: torch.dtype) -> None:
    fits = abs(value) <= torch.finfo(dtype).max and (dtype.is_complex or not isinstance(value, complex))
    require(fits, "a scalar is not a finite number of the tensor's type")


def is_inexact(tensor: Tensor) -> bool:
    """Integers add up exactly in any order, so torch's atomics leave nothing to improve."""
    return tensor.is_floating_point() or tensor.is_complex()


def dims_of(tensor: Tensor, dim: list[int] | None) -> tuple[int, ...] | None:
    require(tensor.dim() <= MOST_DIMS, "there are too many dimensions")
    require(not _has_names(tensor), "the dimensions have names")  # which no kernel in Python can return
    return tuple(dim) if dim else None
