"""Plans for one total over dense memory: one stretch of it, or many."""

from cute_vsum.plan import budget, tuning
from cute_vsum.plan.budget import ceil_div, ceil_log2
from cute_vsum.plan.spec import PACKET_BYTES, SCRATCH_WORDS, Grid, KernelSpec, Plan, SpanShape, TableShape
from cute_vsum.plan.tuning import Card, DenseRow, Tile

MAX_TABLE_ENTRIES = 16384  # keeps a launch's partials within the scratch


def plan_span(spec: KernelSpec, size: int, card: Card, row: DenseRow | None = None) -> Plan:
    """Plan the sum of `size` bytes. `row` overrides the tuning table."""
    spec = _with_tile(spec._replace(source="span"), tuning.DENSE_TILE)
    row = row or tuning.dense_row(card, spec.element, size)
    if spec.is_exact:
        wanted = tuning.EXACT_BLOCKS_PER_MULTIPROCESSOR[size > tuning.EXACT_SMALL_BYTES]
        threads, blocks_per_multiprocessor = spec.max_threads, min(wanted, _resident_exact_blocks(spec, card))
    else:
        threads, blocks_per_multiprocessor = row.threads, row.blocks_per_multiprocessor
        spec = spec._replace(min_blocks=card.threads_per_multiprocessor // spec.max_threads)

    packets_per_lane = ceil_div(size, threads * PACKET_BYTES)
    workers = min(ceil_div(packets_per_lane, spec.loads), blocks_per_multiprocessor * card.multiprocessors)
    if not spec.is_exact:
        workers = min(workers, SCRATCH_WORDS // spec.partial_words - 1)
    workers = max(workers, ceil_div(packets_per_lane, budget.max_packets_per_thread(spec)), 1)
    # A collector with no tile of its own is already waiting when the last partial arrives.
    has_collector = workers > 1 and spec.finish == "single_pass" and not spec.is_exact
    return _plan(spec, SpanShape(size, workers, int(row.streaming)), threads, workers + has_collector)


def plan_table(spec: KernelSpec, count: int, size: int, card: Card) -> Plan:
    """Plan the sum of `count` stretches of `size` bytes in all."""
    spec = _with_tile(spec._replace(source="table"), tuning.TABLE_TILE)
    stripe = spec.max_threads * PACKET_BYTES
    even_share = size // (tuning.TABLE_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors)
    log_block_bytes = min(
        ceil_log2(max(even_share, stripe * spec.loads)),
        (stripe * budget.max_packets_per_thread(spec)).bit_length() - 1,
    )
    return _plan(
        spec, TableShape(count, log_block_bytes), spec.max_threads, (size >> log_block_bytes) + count
    )


def _with_tile(spec: KernelSpec, tile: Tile) -> KernelSpec:
    tile = tuning.EXACT_TILES.get(spec.accumulator, tile)
    return spec._replace(max_threads=tile.max_threads, loads=tile.loads)


def _resident_exact_blocks(spec: KernelSpec, card: Card) -> int:
    reserved = 2 * tuning.KIB  # by the driver and the finish
    shared_bytes = 8 * budget.exact_table_rows(spec) * spec.max_threads + reserved
    return card.shared_bytes_per_multiprocessor // shared_bytes


def _plan(spec: KernelSpec, shape: SpanShape | TableShape, threads: int, splits: int) -> Plan:
    grid = Grid(threads, splits, scalar_stride=spec.result_bytes)
    return Plan(spec, shape, (grid,), budget.scratch_words(spec, splits))
