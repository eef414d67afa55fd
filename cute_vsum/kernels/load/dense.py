"""The mappings over dense memory. The input's loads are aligned, whatever its length and address.

A stretch's body is read in *chunks*, each a batch of loads for a whole block. Chunks count down from
the end, which is the part that a producer has left in L2.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from cute_vsum.kernels.load import vectors
from cute_vsum.kernels.load.place import Place, whole_block
from cute_vsum.kernels.load.vectors import Add, Addresses, Vector
from cute_vsum.kernels.primitives import memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan import grids
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.grids import Grid
from cute_vsum.plan.spec import LINE_BYTES, NEXT_CLAIM_WORD, KernelSpec


class Stretch(NamedTuple):
    """A ragged head, a body of whole cache lines of the input and a ragged tail, in elements."""

    addresses: Addresses  # of the body
    body: Int64
    head: Int32
    tail: Int32


class Share(NamedTuple):
    """A block's part in reading a stretch."""

    stretch: Stretch
    worker: Int32
    workers: Int32
    streaming: Boolean
    claiming: Boolean
    has_ends: Boolean


class Span(NamedTuple):
    stretch: Stretch
    threads: Int32
    splits: Int32
    workers: Int32
    streaming: Int32
    claiming: Int32


class Directory(NamedTuple):
    address: Int64
    blocks: Int32
    entries: Int32
    log_block_items: Int32


def peel(spec: KernelSpec, addresses: Addresses, count: Int64) -> Stretch:
    size = spec.operand_bytes[0]
    head = cutlass.min((-addresses[0] & (LINE_BYTES - 1)) >> (size.bit_length() - 1), count)
    tail = (count - head) & (LINE_BYTES // size - 1)
    return Stretch(_advanced(spec, addresses, head), count - head - tail, Int32(head), Int32(tail))


def describe_span(spec: KernelSpec, given: Arguments) -> tuple[Grid, Span, Int64]:
    """The host peels a lone stretch, so that no thread does it ahead of its first load."""
    tile, count = given.tile, given.sizes.elements
    grid = grids.span_grid(spec, tile, count, cutlass.min, cutlass.max)
    numbers = map(Int32, (grid.threads, grid.splits, grid.share, tile.streaming, tile.claiming))
    return grid, Span(peel(spec, given.data.operands, count), *numbers), count


def locate_in_span(spec: KernelSpec, span: Span, block: Int32) -> tuple[Place, Share]:
    is_last = block == span.splits - 1
    share = Share(span.stretch, block, span.workers, span.streaming != 0, span.claiming != 0, is_last)
    threads = Int32(spec.max_threads) if spec.has_cells else span.threads
    return whole_block(threads, block, span.splits), share


def describe_list(spec: KernelSpec, given: Arguments) -> tuple[Grid, Directory, Int64]:
    tile, sizes = given.tile, given.sizes
    grid = grids.list_grid(spec, tile, sizes.entries, sizes.elements)
    numbers = map(Int32, (grid.splits, sizes.entries, tile.log_block_items))
    return grid, Directory(given.data.operands[0], *numbers), sizes.elements


def locate_in_list(spec: KernelSpec, directory: Directory, block: Int32) -> tuple[Place, Share]:
    entry = _find_entry(directory, block)
    first = _first_block(directory, entry)
    worker, workers = block - first, _first_block(directory, entry + 1) - first
    starts = _column(directory, 1)
    stretch = peel(spec, (_column(directory, 0)[entry],), starts[entry + 1] - starts[entry])
    if spec.mapping == "each":
        place = whole_block(Int32(spec.max_threads), worker, workers)
        place = place._replace(tile=entry, earlier_splits=first, output=_column(directory, 2)[entry])
    else:
        place = whole_block(Int32(spec.max_threads), block, directory.blocks)
    return place, Share(stretch, worker, workers, Boolean(True), Boolean(False), worker == workers - 1)


@cute.jit
def add_share(spec: KernelSpec, add: Add, state: Any, share: Share, place: Place, workspace: Int64) -> Any:
    if share.worker < share.workers:
        if cutlass.const_expr(may_claim(spec)):
            if share.claiming:
                state = _add_claimed_chunks(spec, add, state, share, place, workspace)
            else:
                state = _add_dealt_chunks(spec, add, state, share, place, True)
        elif share.streaming:
            state = _add_dealt_chunks(spec, add, state, share, place, True)
        else:
            state = _add_dealt_chunks(spec, add, state, share, place, False)
    if share.has_ends:
        state = _add_ends(spec, add, state, share.stretch, place)
    return state


def may_claim(spec: KernelSpec) -> bool:
    """Fixed-point blocks live long and may add in any order, so each can take the next chunk when it is free.

    That keeps the loads in flight adjacent and the SMs even, as one chunk to a block does for the others.
    """
    return spec.mapping == "span" and spec.has_cells


def _column(directory: Directory, index: int) -> cute.Pointer:
    return memory.pointer(Int64, directory.address) + index * (directory.entries + 1)


def _first_block(directory: Directory, entry: Int32) -> Int32:
    return Int32(_column(directory, 1)[entry] >> Int64(directory.log_block_items)) + entry


@cute.jit
def _find_entry(directory: Directory, block: Int32) -> Int32:
    low, high = Int32(0), directory.entries
    while high - low > 1:
        middle = (low + high) >> 1
        reached = _first_block(directory, middle) <= block
        low, high = where(reached, middle, low), where(reached, high, middle)
    return low


def _advanced(spec: KernelSpec, addresses: Addresses, elements: Int64) -> Addresses:
    return tuple(own + elements * size for own, size in zip(addresses, spec.operand_bytes, strict=True))


def _chunk_items(spec: KernelSpec, place: Place) -> Int64:
    return Int64(Uint32(place.members) * (spec.items * spec.loads))


def _read_chunk(
    spec: KernelSpec, stretch: Stretch, place: Place, end: Int64, streaming: bool
) -> list[Vector]:
    first = end - _chunk_items(spec, place) + Int64(Uint32(place.member) * spec.items)
    indices = [first + Int64(Uint32(place.members) * (load * spec.items)) for load in range(spec.loads)]
    return [
        vectors.read(spec, _advanced(spec, stretch.addresses, at), spec.operand_bytes, at >= 0, streaming)
        for at in indices
    ]


@cute.jit
def _add_dealt_chunks(
    spec: KernelSpec, add: Add, state: Any, share: Share, place: Place, streaming: bool
) -> Any:
    end = share.stretch.body - Int64(Uint32(share.worker)) * _chunk_items(spec, place)
    while end > 0:
        state = vectors.add_batch(spec, add, state, _read_chunk(spec, share.stretch, place, end, streaming))
        end -= Int64(Uint32(share.workers)) * _chunk_items(spec, place)
    return state


@cute.jit
def _add_claimed_chunks(
    spec: KernelSpec, add: Add, state: Any, share: Share, place: Place, workspace: Int64
) -> Any:
    """Thread 0 claims one chunk ahead. A block stops when none is left, or when its cells are full."""
    announced = memory.shared_array(Int64, 2)
    chunk_items = _chunk_items(spec, place)
    unclaimed = share.stretch.body - Int64(share.workers) * chunk_items
    end = share.stretch.body - Int64(share.worker) * chunk_items
    room = Int32(spec.most_vectors // spec.loads)
    ahead = _claim(workspace, unclaimed, chunk_items, (place.thread == 0) & (unclaimed > 0) & (room > 1))
    while end > 0:
        batch = _read_chunk(spec, share.stretch, place, end, True)
        room -= 1
        if place.thread == 0:
            announced[room & 1] = ahead
            ahead = _claim(workspace, unclaimed, chunk_items, (ahead > 0) & (room > 1))
        cute.arch.sync_threads()
        end = announced[room & 1]
        state = vectors.add_batch(spec, add, state, batch)
    return state


@cute.jit
def _claim(workspace: Int64, unclaimed: Int64, chunk_items: Int64, wanted: Boolean) -> Int64:
    """Return the end of the next chunk, which is not positive if there is none."""
    claimed = unclaimed
    if wanted:
        claimed = memory.add_atomically(memory.pointer(Int64, workspace) + NEXT_CLAIM_WORD, chunk_items)
    return unclaimed - claimed


@cute.jit
def _add_ends(spec: KernelSpec, add: Add, state: Any, stretch: Stretch, place: Place) -> Any:
    """Add the head and the tail, one element to a thread."""
    index = place.member
    while index < stretch.head + stretch.tail:
        skipped = where(index < stretch.head, 0, stretch.body)
        addresses = _advanced(spec, stretch.addresses, Int64(index - stretch.head) + skipped)
        state = _add_one(spec, add, state, addresses)
        index += place.members
    return state


def _add_one(spec: KernelSpec, add: Add, state: Any, addresses: Addresses) -> Any:
    spec = spec._replace(items=1)
    return add(spec, state, [vectors.read(spec, addresses, spec.operand_bytes, Boolean(True), False)])
