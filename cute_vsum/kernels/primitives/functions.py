"""The kernels' `ir.terms.Math`: the functions of `cute.math`, and the few that it lacks."""

from typing import Any

from cutlass import Boolean, Float32, Float64, Int32, Uint32, Uint64, cute

from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.kernels.primitives.limbs import quotient, value_of

__all__ = ["convert", "or_zero", "quotient", "value_of", "where"]


def __getattr__(name: str) -> Any:
    return getattr(cute.math, name)


def convert(value: Any, name: str) -> Any:
    return {"float32": Float32, "float64": Float64}[name](value)


def or_zero(condition: Boolean, value: Any) -> Any:
    """Select in the value's own width. The compiler would widen first, and delay loads to do it."""
    bits = Uint32 if value.dtype.width == 32 else Uint64
    return cute.arch.inline_ptx(
        f"{{ .reg .pred kept; setp.ne.b32 kept, {{$r0}}, 0; selp.b{bits.width} {{$w0}}, {{$r1}}, 0, kept; }}",
        write_only_types=[bits],
        read_only_args=[Int32(condition), value.bitcast(bits)],
    ).bitcast(value.dtype)
