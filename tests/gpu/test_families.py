"""Small runs of every kernel family. `make sanitize` runs this file under compute-sanitizer."""

import math
from functools import partial

import pytest
import torch

from cute_vsum import ExactSum, Groups, launcher, logsumexp, mean, norm, reduce, reduce_all, var
from cute_vsum.device.card import card_of
from cute_vsum.ir import Along, Reduction
from cute_vsum.ir.epilogues import MEAN, ROOT, ROUND
from cute_vsum.ops import exact_states
from cute_vsum.plan.grids import span_grid
from cute_vsum.plan.spec import RELAY_SPLITS
from cute_vsum.runtime import states
from cute_vsum.runtime.ordered import add_in_order
from cute_vsum.sharding import subtotals
from tests import caches
from tests.families import FAMILIES, GROUP_FAMILIES, HEAVY, HEAVY_FAMILIES, GroupFamily
from tests.oracle import small_integers
from tests.plans import grouped_job, two_rounds

pytestmark = pytest.mark.gpu

# A compensated sum sees through a pair that cancels, but cannot tell which way this sum rounds.
NEAR_TIE, NEAR_TIE_SUM = torch.tensor([2.0**53, 1, 2.0**-90], dtype=torch.float64), 2.0**53 + 2


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, launched):
    family = FAMILIES[name]
    options, storage = dict(family.options), small_integers(*family.shape)
    epilogue, dim, values = options.pop("epilogue", ROUND), options.get("dim"), storage[family.view]
    if options.get("precision") == "exact":  # a pair that cancels makes the last output start over
        last = values if dim is None else values.select(1 - dim, -1)
        last[0], last[-1] = 2.0**90, -(2.0**90)
    x, counted = storage.to(family.dtype).cuda()[family.view], torch.ones(values.shape, dtype=torch.float64)
    if family.weights:
        options["weights"] = torch.full(family.weights, 2.0).cuda()
        counted *= 2
    if family.where:
        where = torch.rand(family.where) < 0.8
        where[..., 0] = where[..., -1] = True
        options["where"] = where.cuda()
        counted *= where

    expected = (values.where(values.abs() < 2.0**90, 0) * counted).sum(dim)
    if epilogue is MEAN:
        expected /= counted.sum(dim)
    if epilogue is ROOT:
        expected = values.double().square().sum(dim).sqrt()
        del options["transform"]
    if "compensated" in family.planned:
        some = x.movedim(dim, -1)[::7].zero_()
        some[:, :3], expected[::7] = NEAR_TIE.cuda(), NEAR_TIE_SUM
    for _ in range(2):  # the second call needs the workspace that the first left
        result = {ROUND: reduce, MEAN: mean, ROOT: norm}[epilogue](x, **options).cpu()
        assert torch.equal(result, expected.to(result.dtype))
    assert launched == [family.plan(card_of(0)).steps] * 2


@pytest.mark.parametrize("name", GROUP_FAMILIES)
def test_group_family(name, launched):
    family = GROUP_FAMILIES[name]
    options, values = dict(family.options), small_integers(*family.shape).double()
    function = mean if options.pop("epilogue", None) else reduce
    index = torch.randint(family.size, family.shape[:1])
    index[::3] = index[-1] = 1  # a hub
    index = index.sort().values if family.by == "offsets" else index
    counts, hub = torch.bincount(index, minlength=family.size), (index == 1).nonzero().flatten()
    values[hub[[0, -1]]] = 0
    expected = values.new_zeros(family.size, *family.shape[1:]).index_add_(0, index, values)
    if function is mean:
        expected, options["empty"] = (expected.t() / counts.clamp(min=1)).t(), 0
    if "compensated" in family.planned:
        values[hub] = 0
        values[hub[[0, 1, -1]]], expected[1] = NEAR_TIE[:, None], NEAR_TIE_SUM
    elif options.get("precision") == "exact":  # pairs that cancel call for a repair
        values[hub[0]], values[hub[-1]] = 2.0**90, -(2.0**90)
    offsets = torch.cat([counts[:1] * 0, counts.cumsum(0)])
    by = (
        Groups.from_offsets(offsets.cuda())
        if family.by == "offsets"
        else Groups.from_index(index.cuda(), family.size)
    )
    for _ in range(2):
        result = function(values.to(family.dtype).cuda(), by=by, **options).cpu()
        assert torch.equal(result, expected.to(result.dtype))
    assert launched[-1] == family.plan(card_of(0))


@pytest.mark.parametrize("family", HEAVY_FAMILIES, ids=lambda family: f"{family.planned} {family.shape}")
@pytest.mark.parametrize("name", HEAVY)
def test_formulas_and_statistics(name, family):
    term = HEAVY["formula"]["transform"]
    function, plain = {
        "formula": (partial(reduce, transform=term), lambda x, dim: term(x).sum(dim)),
        "variance": (partial(var, correction=0), partial(torch.var, correction=0)),
        "logsumexp": (logsumexp, torch.logsumexp),
    }[name]
    x = small_integers(*family.shape).to(family.dtype).cuda()
    if isinstance(family, GroupFamily):  # all rows are in two groups, and the others are empty
        index = (torch.arange(len(x)).cuda() > 4).long()
        ends = torch.tensor([0, 5] + [len(x)] * (family.size - 1)).cuda()
        by = Groups.from_offsets(ends) if family.by == "offsets" else Groups.from_index(index, family.size)
        options, expected = {"by": by}, torch.stack([plain(rows.double(), 0) for rows in (x[:5], x[5:])])
    else:
        x, dim = x[family.view], family.options.get("dim", 0)
        options, expected = {"dim": dim}, plain(x.double(), dim)
    for _ in range(2):
        found = function(x.requires_grad_(), dtype=torch.float64, **options)
        found = found[:2] if "by" in options else found
        torch.testing.assert_close(found.detach(), expected, rtol=1e-12, atol=2**-20 * (name == "logsumexp"))
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "powers", [[0], [-140], [100], [-128, -127, 32, 33], [-140, 0, 100], [-1000], [-9999]], ids=str
)
@pytest.mark.parametrize("has_infinity", [False, True])
def test_a_table_in_two_rounds(dtype, powers, has_infinity, monkeypatch, request):
    """The terms of one group have one magnitude, inside the first round's window or outside it."""
    size, index = 6000, torch.randint(6000, (20_000,))
    scales = torch.tensor([2.0**power for power in powers], dtype=dtype)
    scales, values = scales.repeat(size // len(powers)), small_integers(len(index)).to(dtype)
    expected = torch.zeros(size, dtype=dtype).index_add_(0, index, values) * scales
    values *= scales[index]
    if has_infinity:
        values[0] = expected[index[0]] = math.inf
    x, by = values.cuda(), Groups.from_index(index.cuda(), size)
    monkeypatch.setattr(
        launcher, "allocator_for", lambda _: lambda shape, *_: torch.full(shape, -7, device=x.device)
    )
    caches.forget()
    request.addfinalizer(caches.forget)  # what it prepares holds the allocator
    with two_rounds():
        assert torch.equal(reduce(x, by=by).cpu(), expected)
        planner, job = grouped_job(values, size)
        assert planner.passes(job)[0].rounds == 2


@pytest.mark.parametrize("columns", [(3,), (2, 32), (132,)], ids=str)
def test_gathered_groups_and_their_gradients(columns):
    x = small_integers(300, *columns).float().cuda().requires_grad_()
    weights = small_integers(5000, *columns[:-1], 1).float().cuda().requires_grad_()
    index, rows = torch.randint(-1, 70, (5000,)).cuda(), torch.randint(-300, 300, (5000,)).cuda()
    index[::2] = rows[::3] = 1  # hubs
    found = reduce(x, weights=weights, by=Groups.from_index(index, 70, rows=rows))
    expected = x.new_zeros(71, *columns).index_put((index,), x[rows] * weights, accumulate=True)[:70]
    assert torch.equal(found, expected)
    assert all(map(torch.equal, *(torch.autograd.grad(own.sum(), (x, weights)) for own in (found, expected))))


def test_a_kept_sort_is_refreshed(launched):
    x, index = torch.ones(3000, 16).cuda(), torch.zeros(3000, dtype=torch.int32).cuda()
    by = Groups.from_index(index, 700)
    assert reduce(x, by=by)[0, 0] == 3000
    index.data[1000:] = 699
    assert reduce(x, by=by)[::699, 0].tolist() == [1000, 2000]
    assert [plan[0].spec.program for plan in launched] == ["sort", "segments"] * 2


def test_relayed_partials(launched):
    count = 2**25 + 2**13
    assert reduce(torch.ones(count, dtype=torch.int32, device="cuda")).item() == count
    spec, tile, _ = launched[0][0]
    if tile.most_workers <= RELAY_SPLITS:
        pytest.skip("this card's table has no grid that long")
    assert span_grid(spec, tile, count).splits > RELAY_SPLITS


@pytest.mark.parametrize("precision", ["high", "exact"])
@pytest.mark.parametrize("each", [False, True])
def test_list(precision, each, launched):
    values = [small_integers(size) for size in (1, 33, 9001, 4096, 70_001)]
    totals = torch.stack([x.sum() for x in values])
    result = reduce_all([x.cuda() for x in values], precision=precision, each=each)
    assert torch.equal(result.cpu(), totals if each else totals.sum())
    assert [plan[0].spec.program for plan in launched] == ["upload", "sum"]


def test_state():
    values = small_integers(70_001)
    x = values.cuda()
    assert ExactSum("cuda").add(x, x.double()[:9:2]).result().item() == values.sum() + values[:9:2].sum()


@pytest.mark.parametrize(
    ("shape", "dim"), [((300, 70), 0), ((300, 70), 1), ((3000, 3), 1), ((3, 70_000), 1), ((70_000, 3), 0)]
)
def test_states_along_a_dimension(shape, dim):
    values, reduction = small_integers(*shape), exact_states.into_state(Reduction(mapping=Along((dim,))))
    channels = states.zero(torch.device("cuda"), 1, shape[1 - dim])
    for x in (values.cuda(), values.cuda().double() * 2.0**40):
        exact_states.add(channels[0], reduction, [x])
    expected = values.sum(dim).double() * (2**40 + 1)
    assert torch.equal(subtotals.of_states(channels, torch.float64).cpu(), expected)


@pytest.mark.parametrize("length", [4104, 1001])
def test_rows_in_order(length):
    rows = small_integers(7, length).half().cuda()
    add_in_order(out := torch.empty_like(rows[0]), rows[0], rows[1:], 1)
    assert torch.equal(out, rows.sum(0))
