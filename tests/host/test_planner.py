"""Properties of plans, against a model of what the kernels do with them."""

from collections import Counter
from itertools import product
from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_vsum.plan import budget, fixed_point, layout, planner
from cute_vsum.plan.dense import MAX_TABLE_ENTRIES
from cute_vsum.plan.dtypes import TYPES
from cute_vsum.plan.planner import Request, View
from cute_vsum.plan.spec import PACKET_BYTES, RELAY_SPLITS, SCRATCH_WORDS
from tests.cards import CARDS
from tests.oracle import PRECISIONS, STRATEGIES

quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)
cards = st.sampled_from([*CARDS.values(), CARDS[90]._replace(name="H200")])
elements = st.sampled_from(list(TYPES))
precisions = st.sampled_from(PRECISIONS)


def magnitudes(bits):
    return st.integers(0, bits).flatmap(lambda power: st.integers(2**power // 2 + 1, 2**power))


def contiguous(shape):
    return View(tuple(shape), tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))))


def plan(element, view, dims=None, card=CARDS[90], aligned=True, **options):
    target = contiguous([extent for dim, extent in enumerate(view.shape) if dims and dim not in dims])
    request = Request(element, TYPES[element].default_result, dims, **options)
    return planner.plan_sum(request, view, target, aligned, card)


def offsets(view):
    return [
        sum(map(prod, zip(index, view.strides, strict=True))) for index in product(*map(range, view.shape))
    ]


def unravel(index, axes):
    coordinates = []
    for axis in axes:
        index, coordinate = divmod(index, axis.extent)
        coordinates.append(coordinate)
    pairs = list(zip(coordinates, axes, strict=True))
    return (
        next(iter(coordinates), 0),
        sum(c * a.stride for c, a in pairs),
        sum(c * a.out_stride for c, a in pairs),
    )


def additions(spec, shape, grids, _):
    """Yield (input byte, output byte) for each scalar that a plan adds."""
    size, items = spec.element_bytes, spec.packet_items
    if not spec.is_strided:
        yield from (
            (byte, byte // size % spec.width * grids[0].scalar_stride) for byte in range(0, shape.size, size)
        )
        return
    for grid in grids:
        outputs = range(
            grid.first_output, min(grid.first_output + (grid.tiles << grid.log_groups), grid.end_output)
        )
        for output, packet in product(outputs, range(min(shape.packets, grid.splits * shape.share))):
            across, base, out = unravel(output, shape.kept)
            along, offset, _ = unravel(packet, shape.summed)
            for item in range(items):
                if spec.source == "gather":
                    sweep, stride, _ = shape.summed[0]
                    position, byte = along + item * sweep, item * sweep * stride
                else:
                    position, byte = (across if spec.packs_outputs else along) * items + item, item * size
                if position < shape.run:
                    assert spec.source != "vector" or (base + offset) % PACKET_BYTES == 0
                    yield base + offset + byte, out + item % spec.width * grid.scalar_stride


@st.composite
def views(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 19]), min_size=1, max_size=3))
    tight = contiguous(shape).strides
    strides = [
        draw(st.sampled_from([stride, stride, stride, 2 * stride, stride + 1, 0, 1])) for stride in tight
    ]
    order = draw(st.permutations(range(len(shape))))
    return View(tuple(shape[dim] for dim in order), tuple(strides[dim] for dim in order))


@quick
@given(views(), elements, precisions, st.data())
def test_every_element_reaches_its_output_once(view, element, precision, data):
    dims = data.draw(
        st.sets(st.integers(0, len(view.shape) - 1)).map(lambda dims: tuple(sorted(dims)) or None)
    )
    kept_shape = [extent if dims and dim not in dims else 1 for dim, extent in enumerate(view.shape)]
    out_strides = [stride * (extent > 1) for extent, stride in zip(*contiguous(kept_shape)[:2], strict=True)]
    size, out_size = TYPES[element].size, TYPES[TYPES[element].default_result].size
    parts = (0, size // 2) if TYPES[element].kind == "complex" else (0,)
    expected = Counter(
        (source * size + part, target * out_size + part)
        for source, target in zip(offsets(view), offsets(View(view.shape, out_strides)), strict=True)
        for part in parts
    )
    assert Counter(additions(*plan(element, view, dims, precision=precision))) == expected


def assert_within_limits(spec, shape, grids, scratch_words):
    assert scratch_words <= SCRATCH_WORDS < 2**20 // 8
    for grid in grids:
        assert 0 < grid.tiles * grid.splits < 2**31
        assert grid.threads % 32 == 0
        assert grid.threads <= spec.max_threads
        if grid.splits > 1 or spec.finish == "two_pass":
            slots = 1 if spec.is_exact or spec.finish == "atomic" else grid.splits
            assert (grid.tiles << grid.log_groups) * slots * spec.partial_words <= scratch_words
    if spec.is_strided:
        groups = [grid.tiles << grid.log_groups for grid in grids]
        assert [grid.first_output for grid in grids] == [sum(groups[:index]) for index in range(len(grids))]
        assert sum(groups) >= grid.end_output
        assert grid.splits * shape.share >= shape.packets
        assert shape.share < 2**31


def assert_exact_capacity(spec, packets_per_thread):
    if spec.is_exact:
        additions_per_thread = packets_per_thread * spec.packet_items + 2 * (not spec.is_strided)
        assert additions_per_thread <= fixed_point.ADDITIONS_PER_THREAD[spec.accumulator]


@quick
@given(magnitudes(37), elements, precisions, st.sampled_from(STRATEGIES), cards)
def test_vectors_fit_their_limits(length, element, precision, strategy, card):
    spec, shape, (grid,), _ = whole = plan(
        element, contiguous([length]), None, card, precision=precision, strategy=strategy
    )
    assert_within_limits(*whole)
    if spec.is_strided:
        return
    assert 1 <= shape.workers <= grid.splits
    packets = spec.loads * budget.ceil_div(
        shape.size, shape.workers * grid.threads * spec.loads * PACKET_BYTES
    )
    assert_exact_capacity(spec, packets)
    if strategy != "atomic" and not spec.is_exact:
        # The longest chain of roundings, which docs/guarantees.md bounds: a packet, a thread, the ragged
        # ends, then each collector and block that the partial passes through.
        collected = min(grid.splits, RELAY_SPLITS) if strategy != "two_pass" else grid.splits
        relays = budget.ceil_div(grid.splits, collected)
        depth = 16 + packets + 2 + 16 + relays * (budget.ceil_div(collected, grid.threads) + 16)
        assert depth <= 128 + length / 2**14


@quick
@given(magnitudes(24), magnitudes(24), st.sampled_from([0, 1]), elements, precisions, cards)
def test_matrices_fit_their_limits(rows, columns, dim, element, precision, card):
    rows = min(rows, 2**36 // columns)
    spec, shape, grids, _ = whole = plan(
        element, contiguous([rows, columns]), (dim,), card, precision=precision
    )
    assert_within_limits(*whole)
    if spec.is_strided:
        assert_exact_capacity(spec, budget.ceil_div(shape.share, 1 << grids[0].log_lanes))


@quick
@given(
    st.integers(2, MAX_TABLE_ENTRIES),
    magnitudes(37),
    st.sampled_from(["float32", "float64", "int8"]),
    precisions,
    cards,
)
def test_tables_fit_their_limits(count, size, element, precision, card):
    request = Request(element, TYPES[element].default_result, precision=precision)
    spec, shape, (grid,), _ = whole = planner.plan_many(request, count, size, View((), ()), card)
    assert_within_limits(*whole)
    assert_exact_capacity(spec, (1 << shape.log_block_bytes) // (grid.threads * PACKET_BYTES))


@quick
@given(magnitudes(28), magnitudes(8), elements, cards, st.booleans())
def test_the_order_in_a_row_depends_on_its_length_alone(length, rows, element, card, aligned):
    def order(spec, shape, grids, _):
        return spec.width, spec.max_threads, shape.share, grids[0].log_lanes, grids[0].splits

    length += 1
    alone = plan(element, contiguous([length]), (0,))
    assert order(*plan(element, contiguous([rows, length]), (1,), card, aligned)) == order(*alone)


@quick
@given(magnitudes(37), st.booleans(), precisions)
def test_one_binary_serves_every_length(length, aligned, precision):
    spec = plan("float32", contiguous([length]), aligned=aligned, precision=precision).spec
    assert spec == plan("float32", contiguous([0]), precision=precision).spec


@quick
@given(st.permutations(range(4)))
def test_every_dense_view_is_one_span(order):
    shape, strides, *_ = contiguous([3, 1, 5, 7])
    view = View(tuple(shape[dim] for dim in order), tuple(strides[dim] for dim in order))
    assert plan("float32", view).spec.source == "span"


@quick
@given(views())
def test_layout_predicates(view):
    seen = offsets(view)
    assert layout.is_dense(*view[:2]) == (sorted(seen) == list(range(len(seen))))
    assert layout.footprint(*view[:2], 4) == 4 * (max(seen) + 1)
    assert layout.may_repeat(*view[:2]) or len(set(seen)) == len(seen)


def test_an_exact_sum_beyond_the_capacity_is_refused():
    with pytest.raises(ValueError, match="in pieces"):
        plan("float32", View((2**41,), (0,)), precision="exact")
