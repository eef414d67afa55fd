"""Turns a packet's bits into numbers."""

from typing import Any

from cutlass import (
    Float16,
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint16,
    Uint32,
    Uint64,
    cute,
    select_,
)

from cute_vsum.kernels.memory import Packet
from cute_vsum.plan.spec import KernelSpec


def decode(spec: KernelSpec, packet: Packet) -> list[Any]:
    """Return a packet's scalars in memory order, each unchanged in a float or integer of 32 or 64 bits."""
    if spec.element_bytes == 8:
        dtype = Float64 if spec.element == "float64" else Int64
        return [((Uint64(packet[i + 1]) << 32) | Uint64(packet[i])).bitcast(dtype) for i in (0, 2)]
    return [scalar for word in packet for scalar in _decode_word(spec, word)]


def _decode_word(spec: KernelSpec, word: Uint32) -> list[Any]:
    match spec.element:
        case "float32":
            return [word.bitcast(Float32)]
        case "float16":
            return _two_halves(word)
        case "bfloat16":
            return [(word << 16).bitcast(Float32), (word & Uint32(0xFFFF0000)).bitcast(Float32)]
        case "float8_e5m2":  # the upper byte of a float16
            even, odd = _two_halves((word << 8) & Uint32(0xFF00FF00)), _two_halves(word & Uint32(0xFF00FF00))
            return [even[0], odd[0], even[1], odd[1]]
        case "float8_e4m3fn" if spec.arch >= 89:
            return [*_two_halves(_convert_e4m3_pair(word)), *_two_halves(_convert_e4m3_pair(word >> 16))]
        case "float8_e4m3fn":
            return [_decode_e4m3(word >> shift) for shift in (0, 8, 16, 24)]
        case "int32":
            return [word.bitcast(Int32)]
        case "int16":
            return [Int32(Int16(word >> shift)) for shift in (0, 16)]
        case "int8":
            return [Int32(Int8(word >> shift)) for shift in (0, 8, 16, 24)]
    return [Int32((counted_bytes(spec, word) >> shift) & 0xFF) for shift in (0, 8, 16, 24)]


def counted_bytes(spec: KernelSpec, word: Uint32) -> Uint32:
    """Return four one-byte integers. As in torch, any bool byte but zero counts as one."""
    if spec.element != "bool":
        return word
    return ((((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) >> 7) & 0x01010101


def _two_halves(word: Uint32) -> list[Float32]:
    return [Float32(Uint16(word >> shift).bitcast(Float16)) for shift in (0, 16)]


def _convert_e4m3_pair(word: Uint32) -> Uint32:
    # The operand must be an untyped register, which the DSL has no way to ask for.
    return cute.arch.inline_ptx(
        "{ .reg .b16 pair; cvt.u16.u32 pair, {$r0}; cvt.rn.f16x2.e4m3x2 {$w0}, pair; }",
        write_only_types=[Uint32],
        read_only_args=[word],
    )


def _decode_e4m3(byte: Uint32) -> Float32:
    magnitude = byte & 0x7F
    # With its fields in a float32's places it is too small by the difference of the biases.
    value = (((byte & 0x80) << 24) | (magnitude << 20)).bitcast(Float32) * Float32(2.0 ** (127 - 7))
    return Float32(select_(magnitude == 0x7F, Float32(float("nan")), value))


def absolute(value: Any) -> Any:
    if value.dtype.is_float:
        return cute.math.absf(value)
    return value.dtype(select_(value < 0, -value, value))
