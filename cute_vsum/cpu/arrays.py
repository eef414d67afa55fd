"""Sees memory as numpy arrays, and turns its bits into numbers."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cute_vsum.ir.dtypes import TYPES

Array = NDArray[Any]

# What holds the bits of the types that numpy lacks, or reads otherwise than torch.
CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "bool": "uint8"}


def view_of(address: int, name: str, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Return an array over memory that the caller keeps alive. Strides are in elements."""
    size = TYPES[name].size
    interface = {
        "version": 3,
        "data": (address or size, False),  # numpy refuses the null address of an empty tensor
        "typestr": np.dtype(CARRIERS.get(name, name)).str,
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def decode(bits: Array, name: str) -> Array:
    """Return the values, unchanged, in a type that numpy can compute with."""
    if name == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if name.startswith("float8"):
        values: Array = _float8_values(name)[bits]
        return values
    return (bits != 0).view(np.uint8) if name == "bool" else bits


@cache
def _float8_values(name: str) -> Array:
    bits = np.arange(256, dtype=np.uint16)
    if name == "float8_e5m2":  # the upper byte of a float16
        return (bits << 8).view(np.float16).astype(np.float32)
    # With its fields in a float16's places it is too small by the difference of the biases.
    values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).view(np.float16).astype(np.float32) * 2 ** (15 - 7)
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), values)
