"""Rounds a total to its result type, once. Plain arithmetic before sm_90, so the tests run it on the CPU."""

from typing import Any

from cutlass import Float16, Float32, Float64, Int64, Uint16, Uint32, Uint64, cute

from cute_vsum.ir import dtypes
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.kernels.primitives.memory import UNSIGNED, Words

# The NaNs that torch makes on a CPU, so that even these bits agree between devices.
NAN_BITS = {"float64": 0x7FF8 << 48, "float32": 0x7FC00000, "float16": 0x7E00, "bfloat16": 0x7FC0}
PTX_HALVES = {"float16": "f16", "bfloat16": "bf16"}


def result_bits(result: str, total: Any, arch: int) -> Any:
    """Return the bits of a float or Int64 total as a `result`."""
    unsigned = UNSIGNED[dtypes.TYPES[result].size]
    if dtypes.is_integer(result):
        return unsigned(total)
    if total.dtype is Float32 and result != "float64":
        return where(total == total, unsigned(packed(result, [total])[0]), NAN_BITS[result])
    if total.dtype is Int64:
        value = where(total < 0, Float64(-1), 1) * to_float64(result, Uint64(abs(total)))
    else:
        value = Float64(total)

    if result == "float64":
        bits = value.bitcast(Uint64)
    elif result == "float32":
        bits = Float32(value).bitcast(Uint32)
    elif arch >= 90:
        bits = cute.arch.inline_ptx(
            "{ .reg .f64 wide; mov.b64 wide, {$r0}; cvt.rn." + PTX_HALVES[result] + ".f64 {$w0}, wide; }",
            write_only_types=[Uint16],
            read_only_args=[value.bitcast(Int64)],
        )
    elif result == "float16":
        bits = Float16(_odd_float32_bits(value).bitcast(Float32)).bitcast(Uint16)
    else:
        odd = _odd_float32_bits(value)
        bits = Uint16((odd + 0x7FFF + ((odd >> 16) & 1)) >> 16)
    return where(value == value, bits, NAN_BITS[result])


def packed(result: str, values: list[Float32]) -> Words:
    """Round to a type of 32 or 16 bits, side by side in words. A lone half comes twice."""
    bits = [value.bitcast(Uint32) for value in values]
    if result == "float32":
        return tuple(bits)
    # The conversion of a pair runs at full rate, and that of one value does not.
    convert = "{ .reg .f32 low, high; mov.b32 low, {$r0}; mov.b32 high, {$r1}; "
    convert += f"cvt.rn.{PTX_HALVES[result]}x2.f32" + " {$w0}, high, low; }"
    pairs = zip(bits[::2], bits[1::2] or bits, strict=True)
    return tuple(
        cute.arch.inline_ptx(convert, write_only_types=[Uint32], read_only_args=[*own]) for own in pairs
    )


def on_the_way(result: str, value: Float64) -> Float32:
    """Return a float32 that rounds to `result` as the value does."""
    return Float32(value) if result == "float32" else _odd_float32_bits(value).bitcast(Float32)


def _odd_float32_bits(value: Float64) -> Uint32:
    """Round to odd: truncate, and set the last bit if any were lost. Rounding on from there is not double."""
    nearest = Float32(value)
    back = Float64(nearest)
    return (nearest.bitcast(Uint32) - Uint32(abs(back) > abs(value))) | Uint32(back != value)


def to_float64(result: str, magnitude: Uint64) -> Float64:
    """Round to nearest if float64 is the result, else to odd."""
    if result == "float64":
        return Float64(magnitude)
    odd = ((magnitude >> 11) | Uint64((magnitude & 0x7FF) != 0)) << 11
    return Float64(where((magnitude >> 53) != 0, odd, magnitude))
