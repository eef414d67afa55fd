"""The CPU path's `ir.terms.Math`: numpy's functions, and the few that it lacks."""

from typing import Any, Literal

import numpy as np

from cute_vsum.cpu.arrays import Array
from cute_vsum.cpu.rounding import quotient, value_of

__all__ = ["convert", "or_zero", "quotient", "value_of"]


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def convert(values: Array, name: str) -> Array:
    """numpy is quick along memory, so the longer side goes there. No result depends on that."""
    order: Literal["F", "C"] = "F" if values.shape[0] > values.shape[-1] else "C"
    return values.astype(name, order)


def or_zero(condition: Any, values: Array) -> Array:
    return np.where(condition, values, values.dtype.type(0))
