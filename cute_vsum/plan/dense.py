"""Plans for dense memory: one stretch of it, or many."""

from collections.abc import Callable

from cute_vsum.plan import grids, tuning
from cute_vsum.plan.grids import ListTile, SpanTile
from cute_vsum.plan.spec import (
    COUNTED_SPLITS,
    FIRST_PARTIAL_WORD,
    PARTIAL_WORDS,
    WORKSPACE_WORDS,
    KernelSpec,
    Plan,
    Step,
)
from cute_vsum.plan.tuning import Card, DenseRow, DenseTile

MAX_LIST_ENTRIES = 16384  # keeps a launch's partials within the workspace


def with_bounds(spec: KernelSpec, most_count: int, step_of: Callable[[KernelSpec], Step]) -> Plan:
    """Bins of integers take twice the instructions that bounds do, which outweighs a repair's launch."""
    is_long = most_count > tuning.MOST_UNBOUNDED_TERMS and spec.finish == "single_pass"
    if is_long and spec.accumulator.avoids_float64 and (bounds := spec.accumulator.bounds(spec.problem)):
        first = step_of(spec._replace(accumulator=bounds))
        if first.workspace_words <= WORKSPACE_WORDS:
            return [first, step_of(spec._replace(program="repair", finish="atomic"))]
    return [step_of(spec)]


def span_spec(spec: KernelSpec, card: Card) -> KernelSpec:
    spec = _with_tile(spec._replace(mapping="span"), tuning.dense_tile(spec))
    return spec if spec.has_cells else spec._replace(min_blocks=tuning.dense_blocks(spec, card))


def plan_span(spec: KernelSpec, row: DenseRow, most_count: int, card: Card) -> Step:
    """Plan a total over operands that each fill a stretch of memory, in the same order."""
    workers = min(row.blocks_per_multiprocessor * card.multiprocessors, grids.most_splits(spec, 1) - 1)
    tile = SpanTile(row.threads, workers, row.streaming, row.claiming and not spec.is_repair)
    splits = grids.span_grid(spec, tile, most_count).splits
    meets = splits > 1 or spec.finish == "two_pass"
    words = FIRST_PARTIAL_WORD + grids.tile_words(spec, 1, splits) if meets else 0
    return Step(with_countable_splits(spec, splits), tile, words)


def most_list_entries(spec: KernelSpec, each: bool) -> int:
    return PARTIAL_WORDS // grids.tile_words(spec, 1, 1) if each and spec.has_cells else MAX_LIST_ENTRIES


def plan_list(spec: KernelSpec, each: bool, most_entries: int, most_count: int, card: Card) -> Step:
    """Plan one total, or one for each, over stretches of up to `most_count` elements in all."""
    spec = _with_tile(spec._replace(mapping="each" if each else "list"), tuning.LIST_TILE)
    stripe = spec.max_threads * spec.items
    for_each = tuning.resident_blocks(spec, card) if spec.is_repair else tuning.LIST_BLOCKS_PER_MULTIPROCESSOR
    wanted_blocks = for_each * card.multiprocessors
    even_share = max(most_count // wanted_blocks, stripe * spec.loads)
    tile = ListTile(min(even_share, stripe * spec.most_vectors).bit_length() - 1)
    entries = min(most_entries, most_list_entries(spec, each))
    blocks = grids.list_grid(spec, tile, entries, most_count).splits
    words = grids.tile_words(spec, 1, blocks) * (entries if each and spec.has_cells else 1)
    return Step(with_countable_splits(spec, blocks), tile, FIRST_PARTIAL_WORD + words)


def with_countable_splits(spec: KernelSpec, splits: int) -> KernelSpec:
    """Fixed-point splits that are too many to count in each word take tickets instead."""
    too_many = spec.has_cells and spec.finish == "single_pass" and splits > COUNTED_SPLITS
    return spec._replace(finish="atomic") if too_many else spec


def _with_tile(spec: KernelSpec, tile: DenseTile) -> KernelSpec:
    spec = spec._replace(items=spec.most_items)
    if spec.has_cells:
        tile = DenseTile(tuning.cell_threads(spec), tuning.cell_loads(spec))
    return spec._replace(max_threads=tile.max_threads, loads=tile.loads)
