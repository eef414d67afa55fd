"""Plans for any view and any set of summed axes."""

from math import prod

from cute_vsum.plan import budget, tuning
from cute_vsum.plan.budget import ceil_div, ceil_log2
from cute_vsum.plan.layout import Axis
from cute_vsum.plan.spec import (
    PACKET_BYTES,
    SCRATCH_WORDS,
    WARP_THREADS,
    Grid,
    KernelSpec,
    Plan,
    StridedShape,
)
from cute_vsum.plan.tuning import Card

MAX_BLOCKS = 2**31 - 1
MAX_SHARE = 2**30  # a block counts its packets in 32 bits


def plan_strided(spec: KernelSpec, kept: list[Axis], summed: list[Axis], aligned: bool, card: Card) -> Plan:
    """Plan a sum over the coalesced axes `summed`. `aligned` says that the input starts on a packet."""
    size = spec.element_bytes
    footprint = size + sum((axis.extent - 1) * axis.stride for axis in kept + summed if axis.extent)
    spec, kept, summed, run, scalar_stride = _cut_into_packets(spec, kept, summed)
    if spec.source == "window":
        steps = [run * size, *(axis.stride for axis in kept + summed)]
        if aligned and all(step % PACKET_BYTES == 0 for step in steps):
            spec = spec._replace(source="vector")

    outputs = prod(axis.extent for axis in kept)
    packets = prod(axis.extent for axis in summed)
    threads = tuning.COLUMN_THREADS if spec.columns else tuning.ROW_THREADS
    if spec.is_exact:
        threads = tuning.EXACT_TILES[spec.accumulator].max_threads
    spec = spec._replace(kept_rank=len(kept), summed_rank=len(summed), max_threads=threads)
    if spec.columns:
        lanes, splits = _share_columns(spec, outputs, packets, card)
    else:
        lanes, splits = _share_row(spec, packets)
    groups = threads // lanes
    spec = _with_loads(spec, ceil_div(packets, lanes))

    stripe = lanes * tuning.ROW_PACKETS_PER_LANE
    even_share = ceil_div(packets, splits * stripe) * stripe
    share = min(even_share, lanes * budget.max_packets_per_thread(spec), MAX_SHARE)
    splits = ceil_div(packets, share) if packets else 1

    shape = StridedShape(tuple(kept), tuple(summed), run, packets, share, footprint)
    words = budget.scratch_words(spec, splits, groups)
    tiles = ceil_div(outputs, groups)
    grid = Grid(threads, splits, tiles, ceil_log2(groups), ceil_log2(lanes), 0, outputs, scalar_stride)
    grids = _batches(grid, words)
    return Plan(spec, shape, grids, grids[0].tiles * words)


def _batches(grid: Grid, words_per_tile: int) -> tuple[Grid, ...]:
    """Cut a grid into launches that each fit the scratch and the limit on blocks."""
    most = min(SCRATCH_WORDS // words_per_tile if words_per_tile else MAX_BLOCKS, MAX_BLOCKS // grid.splits)
    return tuple(
        grid._replace(first_output=first << grid.log_groups, tiles=min(most, grid.tiles - first))
        for first in range(0, grid.tiles, most)
    )


def interleave(spec: KernelSpec, kept: list[Axis], summed: list[Axis]) -> bool:
    """Tell whether a few outputs alternate along a contiguous run, as a complex number's parts do."""
    return (
        _can_pack_outputs(spec, kept)
        and spec.packet_items % kept[0].extent == 0
        and summed[0].stride == kept[0].extent * spec.element_bytes
    )


def _can_pack_outputs(spec: KernelSpec, kept: list[Axis]) -> bool:
    # An exact accumulator is too large for a thread to hold several.
    return bool(kept) and kept[0].stride == spec.element_bytes and not spec.is_exact


def _cut_into_packets(
    spec: KernelSpec, kept: list[Axis], summed: list[Axis]
) -> tuple[KernelSpec, list[Axis], list[Axis], int, int]:
    """Choose the axis that packets lie along. Return the new spec and axes, the run and the scalar stride."""
    items = spec.packet_items
    inner, *outer = summed

    def along_summed(run: int, stride: int) -> list[Axis]:
        return [Axis(ceil_div(run, items), stride), *outer]

    if interleave(spec, kept, summed):
        run = inner.extent * kept[0].extent
        spec = spec._replace(source="window", width=kept[0].extent)
        return spec, kept[1:], along_summed(run, PACKET_BYTES), run, kept[0].out_stride
    if inner.stride == spec.element_bytes:
        return spec._replace(source="window"), kept, along_summed(inner.extent, PACKET_BYTES), inner.extent, 0
    if _can_pack_outputs(spec, kept):
        run, _, scalar_stride = kept[0]
        packed = Axis(ceil_div(run, items), PACKET_BYTES, items * scalar_stride)
        spec = spec._replace(source="window", columns=True, width=items)
        return spec, [packed, *kept[1:]], summed, run, scalar_stride
    columns = bool(kept) and 0 < kept[0].stride < inner.stride
    spec = spec._replace(source="gather", columns=columns)
    return spec, kept, along_summed(inner.extent, inner.stride), inner.extent, 0


def _share_row(spec: KernelSpec, packets: int) -> tuple[int, int]:
    """Return the lanes and splits of one output. For batch invariance they follow from `packets` alone."""
    if packets <= tuning.ROW_PACKETS_PER_WARP:
        # Two lanes read a whole 32-byte sector between them.
        lanes = max(1 << ceil_log2(ceil_div(packets, tuning.ROW_PACKETS_PER_LANE)), 2 if packets > 2 else 1)
        return min(lanes, WARP_THREADS), 1
    lanes = min(1 << ceil_log2(packets // (2 * tuning.ROW_PACKETS_PER_LANE)), spec.max_threads)
    gathers = spec.source == "gather" and not spec.is_exact
    splits = ceil_div(packets, tuning.GATHER_PACKETS_PER_BLOCK if gathers else tuning.ROW_PACKETS_PER_BLOCK)
    return lanes, min(splits, tuning.ROW_MAX_SPLITS, SCRATCH_WORDS // spec.partial_words)


def _share_columns(spec: KernelSpec, outputs: int, packets: int, card: Card) -> tuple[int, int]:
    """Return the lanes and splits of one output packet: as few as fill the card."""
    blocks = tuning.COLUMN_THREADS_PER_MULTIPROCESSOR * card.multiprocessors // spec.max_threads
    wide, narrow = tuning.COLUMN_TILE_PACKETS
    across = narrow if spec.packs_outputs and 2 * ceil_div(outputs, wide) <= blocks else wide
    most_lanes = spec.max_threads // min(1 << ceil_log2(outputs), across)
    lanes = min(most_lanes, 1 << ceil_log2(ceil_div(packets, tuning.COLUMN_PACKETS_PER_LANE)))
    groups = spec.max_threads // lanes
    tiles = ceil_div(outputs, groups)
    splits = min(blocks // tiles, 2 * packets // (lanes * tuning.COLUMN_PACKETS_PER_LANE))
    if not spec.is_exact:
        splits = min(splits, SCRATCH_WORDS // (tiles * groups * spec.partial_words))
    return lanes, max(splits, 1)


def _with_loads(spec: KernelSpec, packets_per_lane: int) -> KernelSpec:
    """Choose what does not change the order of additions: the loads in flight and the register cap."""
    loads = tuning.STRIDED_LOADS["vector" if spec.is_exact and spec.source == "gather" else spec.source]
    spec = spec._replace(loads=min(loads, 1 << ceil_log2(packets_per_lane)))
    # Only aligned loads fit in 64 registers without spills.
    if spec.source == "vector" and spec.width <= 8 and not spec.is_exact:
        return spec._replace(min_blocks=tuning.COLUMN_THREADS_PER_MULTIPROCESSOR // spec.max_threads)
    return spec
