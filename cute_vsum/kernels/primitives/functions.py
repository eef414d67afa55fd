"""The kernels' `ir.functions.Math`: the functions of `cute.math`, and the few that it lacks."""

from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Float64, Int32, Uint32, Uint64, cute

from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.kernels.primitives.limbs import quotient, value_of

__all__ = ["convert", "or_zero", "quotient", "value_of", "where"]

power, fmod, fmax = cute.math.pow, cute.math.rem, cute.math.max
# The assembler never fuses an instruction that names its rounding.
add = partial(cute.math.add, rounding=cute.math.RoundingMode.NEAREST_EVEN)
multiply = partial(cute.math.mul, rounding=cute.math.RoundingMode.NEAREST_EVEN)
add_upward, multiply_upward, fma_upward = (
    partial(function, rounding=cute.math.RoundingMode.UP)
    for function in (cute.math.add, cute.math.mul, cute.math.fma)
)
# It never overflows, so what it gives is finite unless an operand is not.
fma_inward = partial(cute.math.fma, rounding=cute.math.RoundingMode.ZERO)
rough_inverse, rough_inverse_root = (partial(own, approx=True) for own in (cute.math.rcp, cute.math.rsqrt))


def __getattr__(name: str) -> Any:
    return getattr(cute.math, name)


def subtract(left: Any, right: Any) -> Any:
    return add(left, -right)


def convert(value: Any, name: str) -> Any:
    dtype = {"float32": Float32, "float64": Float64}[name]
    return where(value, dtype(1), 0) if isinstance(value, Boolean) else dtype(value)


def full_like(value: Any, number: Any) -> Any:
    return value.dtype(number)


def is_odd(value: Float32) -> Boolean:
    return value.bitcast(Uint32) & 1 != 0


def quick_exp(value: Any) -> Any:
    """In float32 its error grows with the argument, and it gives no subnormals."""
    return cute.math.exp(value, fastmath=value.dtype is Float32)


def or_zero(condition: Boolean, value: Any) -> Any:
    """Select in the value's own width. The compiler would widen first, and delay loads to do it."""
    bits = Uint32 if value.dtype.width == 32 else Uint64
    return cute.arch.inline_ptx(
        f"{{ .reg .pred kept; setp.ne.b32 kept, {{$r0}}, 0; selp.b{bits.width} {{$w0}}, {{$r1}}, 0, kept; }}",
        write_only_types=[bits],
        read_only_args=[Int32(condition), value.bitcast(bits)],
    ).bitcast(value.dtype)
