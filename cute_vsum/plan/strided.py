"""Plans for any views and any set of summed axes."""

from typing import NamedTuple

from cute_vsum.plan import grids, tiles, tuning
from cute_vsum.plan.dense import with_countable_splits
from cute_vsum.plan.grids import StridedTile
from cute_vsum.plan.spec import (
    FIRST_PARTIAL_WORD,
    PARTIAL_WORDS,
    RELAY_SPLITS,
    WARP_THREADS,
    KernelSpec,
    Plan,
    Step,
)
from cute_vsum.plan.tiles import Magnitudes
from cute_vsum.plan.tuning import Card

NARROW_INDEX_BITS = 30  # more outputs or terms than this are counted in 64 bits


class StridedClass(NamedTuple):
    """All that a plan depends on. `tiles.Magnitudes` explains the fields."""

    is_columns: bool
    items: int
    readers: tuple[str, ...]  # for vectors of that many items
    kept_ndim: int
    summed_ndim: int
    has_one_run: bool
    log_run: int
    log_outputs: int
    log_count: int

    @property
    def sizes(self) -> Magnitudes:
        run, outputs, length = 2**self.log_run, 2**self.log_outputs, 2**self.log_count
        return Magnitudes(self.is_columns, self.items, run, outputs, length, self.has_one_run)


def plan_strided(spec: KernelSpec, kind: StridedClass, card: Card) -> Plan:
    """An exact sum decides what it can by bounds in registers, and sums only the rest in fixed point."""
    if kind.log_count == 0:
        spec = spec._replace(accumulator=spec.accumulator.for_one_term(spec.problem))
    if plan := _plan_with_fallback(spec, kind, card):
        return plan
    bounds = spec.accumulator.bounds(spec.problem)
    if bounds is None or kind.log_outputs == 0:  # a lone hard output would be read twice for certain
        return [_step(spec, kind, card)]
    # A repair's blocks take the tiles in turn, so none may wait for another.
    repair = spec._replace(program="repair", finish="atomic")
    return [_step(spec._replace(accumulator=bounds), kind, card), _step(repair, kind, card)]


def most_terms_with_split_fallback(spec: KernelSpec) -> int:
    """Return up to how many terms in all a block of a split output may start over within its own launch.

    It must whenever its own sum has lost a bit. Products lose one at once, and long sums now and then.
    """
    bounds = spec.accumulator.bounds(spec.problem)
    is_eligible = spec.accumulator.joins_lossless and bounds is not None and bounds.can_be_lossless
    return tuning.most_lossless_terms(spec) if is_eligible and spec.finish == "single_pass" else 0


def _step(spec: KernelSpec, kind: StridedClass, card: Card) -> Step:
    deal = tiles.deal(spec, kind.sizes, _threads(spec), card)
    spec = spec._replace(
        mapping="columns" if deal.is_columns else "rows",
        items=deal.items,
        readers=_readers(kind, deal.items),
        loads=deal.loads,
        max_threads=_threads(spec),
        kept_ndim=kind.kept_ndim,
        summed_ndim=kind.summed_ndim,
        wide=max(kind.log_outputs, kind.log_count) > NARROW_INDEX_BITS,
    )
    # The last vector of a run may overlap the one before it.
    outputs = max(kind.sizes.outputs // spec.width, 1) * (2 if spec.has_overlaps else 1)
    vectors = max(kind.sizes.length * spec.width // spec.items, 1)
    teams, is_repair = min(deal.teams, outputs), spec.is_repair
    # A repair seldom has work, so it must not take several launches for want of workspace.
    most_tiles = grids.ceil_div(outputs, teams)
    is_crowded = is_repair and grids.tile_words(spec, teams, 2) * most_tiles > PARTIAL_WORDS
    tile = StridedTile(
        most_teams=teams,
        members=deal.members,
        least_share=deal.batches * deal.members * deal.loads,
        most_splits=min(
            1 if is_crowded else deal.splits,
            grids.most_splits(spec, teams if deal.is_columns else deal.teams),
            RELAY_SPLITS if spec.fallback else deal.splits,
        ),
        most_blocks=deal.blocks,
        log_adders=min(max(deal.members // spec.width, 1), WARP_THREADS).bit_length() - 1,
        partial_words=0,
        repairers=tuning.resident_blocks(spec, card) * card.multiprocessors if is_repair else 0,
    )
    splits = _most_splits(spec, tile, outputs // 2 + 1, vectors)  # the class's fewest outputs have the most
    words = 0
    if splits > 1 or spec.finish == "two_pass":
        words = min(grids.tile_words(spec, teams, splits) * most_tiles, PARTIAL_WORDS)
    elif deal.members == 1 and spec.problem.epilogue.rounds:
        spec = spec._replace(finish="alone")
    spec = with_countable_splits(spec, splits)._replace(min_blocks=tiles.min_blocks(spec))
    needs_header = words or spec.has_dependent or is_repair
    return Step(spec, tile._replace(partial_words=words), FIRST_PARTIAL_WORD + words if needs_header else 0)


def _readers(kind: StridedClass, items: int) -> tuple[str, ...]:
    if items == 1:
        return ("vector",) * len(kind.readers)
    return kind.readers if items <= kind.items else ("scalars",) * len(kind.readers)


def _most_splits(spec: KernelSpec, tile: StridedTile, outputs: int, vectors: int) -> int:
    """Return a bound on `grids.strided_grid`'s splits, for at least `outputs` and at most `vectors`."""
    blocks_for_each = tile.most_blocks // grids.ceil_div(outputs, tile.most_teams)
    wanted = min(grids.ceil_div(vectors, tile.least_share), tile.most_splits, blocks_for_each)
    return int(max(wanted, grids.ceil_div(vectors, tile.members * spec.most_vectors)))


def _plan_with_fallback(spec: KernelSpec, kind: StridedClass, card: Card) -> Plan | None:
    """Return one launch that holds both accumulators, where a second launch would cost more than that."""
    bounds = spec.accumulator.bounds(spec.problem) if spec.finish == "single_pass" else None
    if bounds is None or _threads(spec) < tiles.THREADS:
        return None
    step = _step(spec._replace(accumulator=bounds, fallback=spec.accumulator), kind, card)
    both, terms = step.spec, kind.sizes.terms
    if step.workspace_words and terms > most_terms_with_split_fallback(spec):
        return None
    # The cells leave room for few threads, which is slow where each has few bytes in flight.
    if both.finish == "alone" and both.loads * both.items * both.operand_bytes[0] < 64:
        return [step] if terms <= tiles.SMALL_TERMS else None
    is_narrowed = both.mapping == "columns" and both.finish != "alone"
    return None if is_narrowed and terms > tuning.MOST_SCALAR_COLUMN_TERMS else [step]


def _threads(spec: KernelSpec) -> int:
    return tuning.cell_threads(spec) if spec.has_cells else tiles.THREADS
