"""The CPU path's `ir.functions.Math`: numpy's functions, and the few that it lacks."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from cute_vsum.cpu.arrays import Array
from cute_vsum.cpu.rounding import quotient, value_of

__all__ = ["convert", "or_zero", "quotient", "value_of"]


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def _through_float64(function: Callable[..., Any]) -> Callable[..., Array]:
    """numpy's own float32 functions round one way or another by the processor and the strides."""

    def call(*arguments: Array) -> Array:
        wide = (own.astype(np.float64) for own in arguments)
        return np.asarray(function(*wide)).astype(arguments[0].dtype, copy=False)

    return call


exp, exp2, expm1, power = map(_through_float64, (np.exp, np.exp2, np.expm1, np.power))
log, log2, log10, log1p = map(_through_float64, (np.log, np.log2, np.log10, np.log1p))
sin, cos, tanh, erf = map(_through_float64, (np.sin, np.cos, np.tanh, np.frompyfunc(math.erf, 1, 1)))
quick_exp = exp


def fma(left: Array, right: Array, added: Array) -> Array:
    """Its users need a fixed way of rounding, not a single one."""
    result: Array = left * right + added
    return result


def convert(values: Array, name: str) -> Array:
    """numpy is quick along memory, so the longer side goes there. No result depends on that."""
    order: Literal["F", "C"] = "F" if values.shape[0] > values.shape[-1] else "C"
    return values.astype(name, order)


def or_zero(condition: Any, values: Array) -> Array:
    return np.where(condition, values, values.dtype.type(0))
