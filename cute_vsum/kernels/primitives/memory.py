"""Typed access to global and shared memory.

Operands are raw addresses, not `cute.Tensor`s: strides and alignments are known only at run time, the
DSL cuts a layout's extents to 32 bits, and converting a tensor would cost the host on every call.
"""

from functools import reduce
from operator import or_
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint8, Uint16, Uint32, Uint64, cute

from cute_vsum.kernels.primitives.arithmetic import halves

Words = tuple[Uint32, ...]

# Older releases of the DSL have it in `utils`, which newer ones deprecate.
SmemAllocator = (getattr(cutlass, "memory", None) or cutlass.utils).SmemAllocator

UNSIGNED = {1: Uint8, 2: Uint16, 4: Uint32, 8: Uint64}
ACCESS_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def pointer(dtype: Any, address: Int64) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=dtype.width // 8)


def host_words(address: Int64) -> cute.Pointer:
    return cute.make_ptr(Int64, address, cutlass.AddressSpace.generic, assumed_align=8)


def shared_array(dtype: Any, count: int) -> cute.Pointer:
    return SmemAllocator().allocate_array(dtype, count)


def load_words(address: Int64, size: int, present: Boolean, streaming: bool) -> Words:
    """Load `size` aligned bytes, or give zeros. Streamed lines are evicted first, which spares dirty ones.

    The predicate is inside the PTX, because the compiler would move a value's uses into an `if`, and so
    wait for each load before it issues the next.
    """
    registers = [f"{{$w{index}}}" for index in range(max(size // 4, 1))]
    zeros = "".join(f"mov.b32 {register}, 0; " for register in registers)
    targets = registers[0] if size <= 4 else "{" + ", ".join(registers) + "}"
    load = f"ld.global{'.cs' * streaming}.{ACCESS_TYPES[size]} {targets}, [{{$r0}}];"
    words = cute.arch.inline_ptx(
        "{ .reg .pred present; setp.ne.b32 present, {$r1}, 0; " + zeros + "@present " + load + " }",
        write_only_types=[Uint32] * len(registers),
        read_only_args=[address, Int32(present)],
    )
    return (words,) if size <= 4 else tuple(words)


def store_packed(address: Int64, scalars: list[Any]) -> None:
    """Store unsigned scalars side by side, in stores of up to 16 bytes that `address` is aligned for."""
    width = scalars[0].dtype.width
    if width == 64:
        words = [half for scalar in scalars for half in halves(scalar)]
    else:
        groups = (scalars[first : first + 32 // width] for first in range(0, len(scalars), 32 // width))
        words = [
            reduce(or_, (Uint32(scalar) << width * place for place, scalar in enumerate(group)))
            for group in groups
        ]
    for first in range(0, len(words), 4):
        registers = [f"{{$r{index + 1}}}" for index in range(min(len(words), 4))]
        cute.arch.inline_ptx(
            f"st.global.{ACCESS_TYPES[4 * len(registers)]} [{{$r0}}], {{{', '.join(registers)}}};",
            read_only_args=[address + 4 * first, *words[first : first + 4]],
        )


@cute.jit
def store_if(wanted: Boolean, cell: cute.Pointer, value: Any) -> None:
    if wanted:
        cell[0] = value


def prefetch(address: Int64, present: Boolean) -> None:
    cute.arch.inline_ptx(
        "{ .reg .pred present; setp.ne.b32 present, {$r1}, 0; @present prefetch.global.L2 [{$r0}]; }",
        read_only_args=[address, Int32(present)],
    )


@cute.jit
def load_coherent(word: cute.Pointer, present: Boolean, default: Int64) -> Int64:
    """Load a word that another block of this launch may be writing."""
    value = default
    if present:
        value = cute.arch.load(word, Int64, sem="relaxed", scope="gpu")
    return value


def store_coherent(word: cute.Pointer, value: Any) -> None:
    cute.arch.store(word, value, sem="relaxed", scope="gpu")


def add_atomically(cell: cute.Pointer, value: Any) -> Any:
    """Return what the cell held before."""
    return cute.arch.atomic_add(cell, value, sem="relaxed", scope="gpu")


def add_in_block(cell: cute.Pointer, value: Int32) -> Int32:
    """`add_atomically`, in shared memory."""
    return cute.arch.atomic_add(cell, value, sem="relaxed", scope="cta")


def add_and_go_on(cell: cute.Pointer, value: Int64) -> None:
    """`add_atomically` with no reply, which takes a quarter less time."""
    cute.arch.red(cell, value, op="add", dtype="u64", sem="relaxed", scope="gpu")


def raise_atomically(cell: cute.Pointer, value: Int32, scope: str) -> None:
    cute.arch.atomic_max(cell, value, sem="relaxed", scope=scope)


@cute.jit
def take(cell: cute.Pointer) -> Any:
    """Read what other blocks left in a workspace cell, and leave it zero for the next call."""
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
