"""Properties of plans, with the grids that the compiled host functions make of them."""

from collections import Counter
from itertools import chain, product
from math import prod

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_vsum.bench.shapes import MODELS, random_shapes
from cute_vsum.ir.epilogues import MEAN, ROUND
from cute_vsum.plan import dense, grids, layout
from cute_vsum.plan.accumulators import BINS
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.spec import COUNTED_SPLITS, FIRST_PARTIAL_WORD, RELAY_SPLITS, WORKSPACE_WORDS
from tests.cards import CARDS
from tests.oracle import DTYPES, PRECISIONS, STRATEGIES
from tests.plans import meta, plan_of, planner_for

quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)
cards = st.sampled_from([*CARDS.values(), CARDS[90]._replace(name="H200")])
dtypes = st.sampled_from(DTYPES)
precisions = st.sampled_from(PRECISIONS)


def magnitudes(bits):
    def around(power):
        return st.sampled_from([2**power // 2 + 1, 2**power]) | st.integers(2**power // 2 + 1, 2**power)

    return st.integers(0, bits).flatmap(around)


@st.composite
def views(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 19]), min_size=1, max_size=3))
    strides = [
        draw(st.sampled_from([stride, stride, stride, 2 * stride, stride + 1, 0, 1]))
        for stride in meta(shape).stride()
    ]
    order = draw(st.permutations(range(len(shape))))
    return meta(2**15, draw(dtypes)).as_strided(shape, strides, draw(st.integers(0, 3))).permute(order)


@st.composite
def terms(draw, shape):
    """Return an input and the options for any kind of term and epilogue."""
    options = {"precision": draw(precisions), "epilogue": draw(st.sampled_from([ROUND, ROUND, MEAN]))}
    dtype = draw(dtypes)
    if dtype not in (torch.float64, torch.complex128) and draw(st.booleans()):
        options["weights"] = meta(shape, draw(st.sampled_from([torch.float32, torch.int64, torch.int8])))
    if draw(st.booleans()):
        options["where"] = meta(shape, torch.bool)
    return meta(shape, dtype), options | {"default_float": "float32" if options["epilogue"] is MEAN else None}


def offsets(shape, strides):
    return [sum(map(prod, zip(index, strides, strict=True))) for index in product(*map(range, shape))]


@quick
@given(views(), precisions, st.data())
def test_the_axes_lead_every_element_to_its_output_once(x, precision, data):
    dims = data.draw(st.sets(st.integers(0, x.dim() - 1)).map(lambda dims: tuple(dims) or None))
    targets = x.new_empty(x.shape, dtype=torch.float32).sum(dims, keepdim=True).expand(x.shape)
    expected = Counter(zip(offsets(x.shape, x.stride()), offsets(x.shape, targets.stride()), strict=True))
    planned = plan_of(x, dim=dims, precision=precision)
    if planned.steps[0].spec.mapping == "span":
        assert expected == Counter((element, 0) for element in range(*planned.sizes))
        return
    extents, strides, out_strides = zip(*chain(*planned.axes()), strict=True)
    assert Counter(zip(offsets(extents, strides), offsets(extents, out_strides), strict=True)) == expected
    for spec, _, _ in planned.steps:
        run, *others = chain(*planned.axes()[:: 1 if spec.mapping == "columns" else -1])
        assert spec.has_overlaps or run[0] % spec.items == 0
        if spec.readers == ("vector",) and spec.items > 1:
            assert run[1] == 1
            assert not any(step % spec.items for step in (x.storage_offset(), *(a[1] for a in others)))


def assert_within_limits(step, grid, vectors_per_thread, tiles=1):
    spec = step.spec
    assert step.workspace_words <= WORKSPACE_WORDS < 2**20 // 8
    assert 0 < grid.splits < 2**31
    assert grid.threads % 32 == 0
    assert grid.threads <= spec.max_threads
    if grid.splits > 1 or spec.finish == "two_pass":
        assert spec.finish != "alone"
        words = grids.tile_words(spec, grid.teams, grid.splits)
        assert FIRST_PARTIAL_WORD + tiles * words <= step.workspace_words
    if spec.fallback:
        assert grid.splits <= (RELAY_SPLITS if spec.fallback is BINS else 1)
    if spec.has_cells and spec.finish == "single_pass":
        assert grid.splits <= COUNTED_SPLITS
    if spec.has_cells or spec.fallback:
        capacity = (spec.fallback or spec.accumulator).most_terms(spec.problem)
        ends = ceil_div(2 * 128, grid.threads)
        assert vectors_per_thread * spec.items // spec.width + ends <= capacity


def assert_covers(planned):
    for step in planned.steps:
        spec, grid = step.spec, planned.grid(step)
        if spec.mapping == "span":
            assert 1 <= grid.share <= grid.splits
            chunks = ceil_div(*planned.sizes, grid.threads * spec.loads * spec.items)
            assert_within_limits(step, grid, spec.loads * ceil_div(chunks, grid.share))
            continue
        (kept, _), (outputs, vectors) = planned.axes(), map(prod, planned.extents(step))
        assert grid.tiles * grid.teams >= outputs
        assert (grid.splits - 1) * grid.share < max(vectors, 1) <= grid.splits * grid.share
        assert grid.teams * step.tile.members <= grid.threads
        assert not spec.has_overlaps or kept[0][0] >= spec.items
        assert spec.wide or max(grid.tiles * grid.teams + grid.threads, grid.splits * grid.share) < 2**31
        assert spec.finish != "alone" or step.tile.members == 1
        tiles = min(grid.tiles, grid.tiles_per_launch)
        assert tiles * grid.splits < 2**31
        assert_within_limits(step, grid, grid.share // step.tile.members, tiles)


@quick
@given(st.just(0) | magnitudes(37), st.sampled_from(STRATEGIES), st.sampled_from([1, 1, 2]), cards, st.data())
def test_vectors_fit_their_limits(length, strategy, step, card, data):
    x, options = data.draw(terms((length,)))
    assert_covers(plan_of(meta(length * step, x.dtype)[::step], card, strategy=strategy, **options))


@settings(quick, max_examples=1500)
@given(magnitudes(26), magnitudes(26), magnitudes(6), st.sampled_from([0, 1, 2, (0, 2)]), cards, st.data())
def test_tensors_fit_their_limits(rows, columns, batch, dim, card, data):
    x, options = data.draw(terms((batch, max(min(rows, 2**36 // columns // batch), 1), columns)))
    assert_covers(plan_of(x, card, dim, **options))


@quick
@given(st.integers(1, dense.MAX_LIST_ENTRIES), magnitudes(37), dtypes, precisions, st.booleans(), cards)
def test_lists_fit_their_limits(entries, count, dtype, precision, each, card):
    planner = planner_for([meta(1, dtype)], count, card, precision=precision)
    entries = min(entries, dense.most_list_entries(planner.spec, each))
    kind, sizes = planner.classify_list(each, entries, count)
    for step in planner.plan(kind):
        grid = grids.list_grid(step.spec, step.tile, *sizes)
        vectors = (1 << step.tile.log_block_items) // (grid.threads * step.spec.items)
        assert_within_limits(step, grid, vectors, entries if each and step.spec.has_cells else 1)


@quick
@given(magnitudes(28), magnitudes(20), dtypes, cards, st.integers(0, 3))
def test_the_order_in_a_row_depends_on_its_length_alone(length, rows, dtype, card, offset):
    def order(planned):
        (step,) = planned.steps
        grid = planned.grid(step)
        return step.spec.items, step.spec.loads, step.tile.members, grid.share, grid.splits

    if dtype.is_floating_point or dtype.is_complex:
        batch = meta(rows * (length + 1) + offset, dtype)[offset:].view(rows, length + 1)
        planned, alone = plan_of(batch, card, 1), plan_of(meta(length + 1, dtype), dim=0)
        if planned.steps[0].spec.accumulator.avoids_float64:  # then it is exact, in any order
            assert planned == plan_of(batch, card, 1, precision="exact")
        else:
            assert order(planned) == order(alone)


@quick
@given(magnitudes(20), magnitudes(28), st.integers(0, 15), dtypes, precisions, st.booleans())
def test_the_shortcut_for_rows_gives_the_same_plan(rows, length, offset, dtype, precision, is_total):
    rows = 1 if is_total else rows
    x = meta(rows * length + offset, dtype)[offset:].view(rows, length)
    planner = planner_for([x], length, precision=precision)
    kind, sizes = planner.classify_rows(rows, length, [offset * dtype.itemsize], is_total)
    planned = plan_of(x, dim=None if is_total else 1, precision=precision)
    assert planner.plan(kind) == planned.steps
    skipped = 3 * (rows == 1 and len(sizes) > 1)  # the strides of a lone row mean nothing
    assert sizes[skipped:] == planned.sizes[skipped:]


@quick
@given(magnitudes(37), st.integers(0, 3), st.sampled_from(["high", "fast"]))
def test_one_binary_serves_every_length(length, offset, precision):
    lengths = (meta(length + offset)[offset:], meta(0))
    assert len({plan_of(x, precision=precision).steps[0].spec for x in lengths}) == 1


def test_mixed_workloads_compile_few_kernels():
    """docs/performance.md states these counts."""

    def kernels(shapes, **options):
        plans = (plan_of(meta(extents), dim=dims, **options) for extents, dims in shapes)
        return len({step.spec for planned in plans for step in planned.steps})

    assert kernels(((rows, length), 1) for rows in range(1, 65, 3) for length in range(1, 2049, 7)) <= 5
    models, random = ([case[1:] for case in cases] for cases in (MODELS, random_shapes(0, 2000)))
    assert (kernels(models), kernels(models, precision="exact")) == (11, 19)
    assert kernels(random) <= 25


@quick
@given(st.permutations(range(4)))
def test_every_dense_view_is_one_span(order):
    assert plan_of(meta((3, 1, 5, 7)).permute(order)).steps[0].spec.mapping == "span"


@quick
@given(views())
def test_layout_predicates(x):
    view = x.shape, x.stride()
    seen = offsets(*view)
    assert layout.is_dense(*view) == (sorted(seen) == list(range(len(seen))))
    assert layout.footprint(*view) == max(seen) + 1
    assert layout.may_repeat(*view) or len(set(seen)) == len(seen)
