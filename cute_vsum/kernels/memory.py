"""Typed access to global and shared memory."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint8, Uint16, Uint32, Uint64, cute

# 128 bits of input. Scalars that are not there are zero, which no transform or sum can see.
Packet = tuple[Uint32, Uint32, Uint32, Uint32]

UNSIGNED = {1: Uint8, 2: Uint16, 4: Uint32, 8: Uint64}


def pointer(dtype: Any, address: Int64) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=dtype.width // 8)


def shared_array(dtype: Any, count: int) -> cute.Pointer:
    return cutlass.memory.SmemAllocator().allocate_array(dtype, count)


def empty_packet() -> Packet:
    return Uint32(0), Uint32(0), Uint32(0), Uint32(0)


@cute.jit
def load_packet(address: Int64, present: Boolean, streaming: cutlass.Constexpr[bool]) -> Packet:
    """Load 16 aligned bytes. Streamed lines are evicted first, which spares dirty lines a write-back."""
    packet = empty_packet()
    if present:
        packet = cute.arch.inline_ptx(
            "ld.global" + ".cs" * streaming + ".v4.b32 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];",
            write_only_types=[Uint32] * 4,
            read_only_args=[address],
        )
    return packet


def store_packet(address: Int64, packet: Packet) -> None:
    cute.arch.inline_ptx(
        "st.global.v4.b32 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};", read_only_args=[address, *packet]
    )


@cute.jit
def load_scalar(size: cutlass.Constexpr[int], address: Int64, present: Boolean) -> Uint32 | Uint64:
    """Load `size` bytes, extended with zeros to at least a word."""
    register = UNSIGNED[max(size, 4)]
    bits = register(0)
    if present:
        bits = register(pointer(UNSIGNED[size], address)[0])
    return bits


def pack(size: int, scalars: list[Uint32 | Uint64]) -> Packet:
    """Lay scalars of `size` bytes side by side, as they would lie in memory."""
    words = list(empty_packet())
    for index, bits in enumerate(scalars):
        word, byte = divmod(index * size, 4)
        if size == 8:
            words[word : word + 2] = Uint32(bits), Uint32(bits >> 32)
        else:
            words[word] |= Uint32(bits) << (8 * byte)
    return words[0], words[1], words[2], words[3]


@cute.jit
def load_coherent(word: cute.Pointer, present: Boolean, default: Int64) -> Int64:
    """Load a word that another block of this launch may be writing."""
    value = default
    if present:
        value = cute.arch.load(word, Int64, sem="relaxed", scope="gpu")
    return value


def store_coherent(word: cute.Pointer, value: Int64) -> None:
    cute.arch.store(word, value, sem="relaxed", scope="gpu")


def add_atomically(cell: cute.Pointer, value: Any) -> None:
    cute.arch.atomic_add(cell, value, sem="relaxed", scope="gpu")


@cute.jit
def take(cell: cute.Pointer) -> Any:
    """Read what other blocks left in a scratch cell, and leave it zero for the next call."""
    value = cute.arch.load(cell, cell.dtype, sem="relaxed", scope="gpu")
    cell[0] = cell.dtype(0)
    return value


@cute.jit
def arrive_last(ticket: cute.Pointer, blocks: Int32) -> Boolean:
    """Release this block's writes. The last of `blocks` acquires them all and resets the ticket."""
    last = cute.arch.atomic_add(ticket, Int64(1), sem="acq_rel", scope="gpu") == Int64(blocks - 1)
    if last:
        ticket[0] = Int64(0)
    return last
