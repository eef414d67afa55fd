"""Turns loaded bits into numbers."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from cutlass import Float16, Float32, Float64, Int8, Int16, Int32, Int64, Uint16, Uint32, Uint64, cute

from cute_vsum.kernels.primitives.arithmetic import joined, where
from cute_vsum.kernels.primitives.memory import Words

WIDE_TYPES = {"float64": Float64, "int64": Int64, "uint64": Uint64}


def decode(scalar: str, words: Words, count: int, arch: int) -> list[Any]:
    """Return the first scalars in memory order, each unchanged in a float or integer of 32 or 64 bits."""
    if scalar in WIDE_TYPES:
        pairs = zip(words[::2], words[1::2], strict=True)
        return [joined(low, high).bitcast(WIDE_TYPES[scalar]) for low, high in pairs]
    return list(islice((value for word in words for value in _decode_word(scalar, word, arch)), count))


def _decode_word(scalar: str, word: Uint32, arch: int) -> Iterator[Any]:
    match scalar:
        case "float32":
            yield word.bitcast(Float32)
        case "float16":
            yield from _two_halves(word)
        case "bfloat16":
            yield (word << 16).bitcast(Float32)
            yield (word & Uint32(0xFFFF0000)).bitcast(Float32)
        case "float8_e5m2":  # the upper byte of a float16
            even, odd = _two_halves((word << 8) & Uint32(0xFF00FF00)), _two_halves(word & Uint32(0xFF00FF00))
            yield from (next(half) for half in (even, odd, even, odd))
        case "float8_e4m3fn" if arch >= 89:
            yield from (half for shift in (0, 16) for half in _two_halves(_convert_e4m3_pair(word >> shift)))
        case "float8_e4m3fn":
            yield from (_decode_e4m3(word >> shift) for shift in (0, 8, 16, 24))
        case "int32":
            yield word.bitcast(Int32)
        case "uint32":
            yield word
        case "int16":
            yield from (Int32(Int16(word >> shift)) for shift in (0, 16))
        case "uint16":
            yield from (Int32((word >> shift) & 0xFFFF) for shift in (0, 16))
        case "int8":
            yield from (Int32(Int8(word >> shift)) for shift in (0, 8, 16, 24))
        case "uint8":
            yield from (Int32((word >> shift) & 0xFF) for shift in (0, 8, 16, 24))
        case "bool":  # as in torch, any byte but zero counts as one
            yield from (Int32((word & Uint32(0xFF << shift)) != 0) for shift in (0, 8, 16, 24))
        case _:
            raise NotImplementedError(f"no way to decode {scalar}")


def sum_bytes(scalar: str, words: Words) -> Int32:
    """Add one-byte integers, four to an instruction."""
    sign = "s32" if scalar == "int8" else "u32"
    total = Int32(0)
    for word in words:
        if scalar == "bool":
            word = ((((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) >> 7) & 0x01010101
        total = cute.arch.inline_ptx(
            f"dp4a.{sign}.{sign}" + " {$w0}, {$r0}, 0x01010101, {$r1};",
            write_only_types=[Int32],
            read_only_args=[word, total],
        )
    return total


def _two_halves(word: Uint32) -> Iterator[Float32]:
    return (Float32(Uint16(word >> shift).bitcast(Float16)) for shift in (0, 16))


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
    return where(magnitude == 0x7F, float("nan"), value)
