"""What the predicates of several operators share.

A predicate takes the precision and then its operator's arguments, changes nothing, and returns why the call
is not for us: a reason, `NO_SUM`, or None to take it. It need not tell a bad call from one that is only
beyond us: torch's kernel does that.
"""

from collections.abc import Sequence
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor

from cute_vsum.plan.superaccumulator import LOG_MAX_TERMS
from cute_vsum.runtime import memory
from cute_vsum.runtime.torch_types import FLOATS, LABEL_TYPES
from cute_vsum.support.torch_private import storage_address

Reason: TypeAlias = str | None

NO_SUM: Final = "the call rounds no sum"  # and so is neither counted nor refused under `strict`

INEXACT: Final = FLOATS | {torch.complex64, torch.complex128}
INTEGERS: Final = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
MOST_DIMS: Final = 64  # that torch reduces
MOST_TERMS: Final = 2**LOG_MAX_TERMS

_has_names = getattr(Tensor, "has_names", lambda tensor: False)  # newer releases of torch have no names


class Attempt:
    """An implementation's first argument. Until it commits, torch's kernel could still serve the call."""

    __slots__ = ("is_committed", "precision")

    def __init__(self, precision: str) -> None:
        self.precision, self.is_committed = precision, False

    def commit(self) -> None:
        """Call this just before the first write to a tensor of the caller's."""
        self.is_committed = True


def is_inexact(tensor: Tensor) -> bool:
    """Integers add up exactly in any order, so torch's atomics leave nothing to improve."""
    return tensor.is_floating_point() or tensor.is_complex()


def why_not_terms(terms: Tensor, allowed: frozenset[torch.dtype]) -> Reason:
    if terms.dtype not in allowed:
        return f"the type is {terms.dtype}"
    return "there are too many elements" if terms.numel() > MOST_TERMS else None


def why_not_products(precision: str, factor: Tensor) -> Reason:
    is_beyond = precision == "exact" and factor.dtype.to_real() is torch.float64
    return "exact squares and products are not allowed for float64" if is_beyond else None


def why_not_alike(tensor: Tensor, other: Tensor) -> Reason:
    is_alike = other.dtype is tensor.dtype and other.get_device() == tensor.get_device()
    return None if is_alike else "the types or devices differ"


def why_not_index(index: Tensor, tensor: Tensor) -> Reason:
    if index.dtype not in LABEL_TYPES:
        return "the index is neither int32 nor int64"
    return None if index.get_device() == tensor.get_device() else "the index is on another device"


def why_not_scalar(value: complex, dtype: torch.dtype) -> Reason:
    fits = abs(value) <= torch.finfo(dtype).max and (dtype.is_complex or not isinstance(value, complex))
    return None if fits else "a scalar is not a finite number of the tensor's type"


def why_not_dims(tensor: Tensor, dims: Sequence[int] | None) -> Reason:
    ndim = tensor.dim() or 1
    if ndim > MOST_DIMS:
        return "there are too many dimensions"
    if dims and len({dim % ndim for dim in dims if -ndim <= dim < ndim}) < len(dims):
        return "a dimension is out of range or comes twice"
    return "the dimensions have names" if _has_names(tensor) else None  # no kernel in Python can return those


def why_not_target(target: Tensor, arguments: Sequence[Any]) -> Reason:
    """Torch raises for some overlaps, warns of others, and lets the rest race."""
    if memory.overlaps_itself(target):
        return "elements of the written tensor share memory"
    begin = storage_address(target)
    end = begin + len(target.untyped_storage())
    for argument in arguments:
        for tensor in argument if type(argument) is list else (argument,):
            if not isinstance(tensor, Tensor):
                continue
            is_near = begin - len(tensor.untyped_storage()) < storage_address(tensor) < end
            if is_near and memory.overlap(tensor, target):
                return "the written tensor overlaps an input"
    return None
