"""What only a GPU shows of sums by groups: streams, graphs, assertions, memory and size."""

import pytest
import torch

from cute_vsum import Groups, mean, reduce
from cute_vsum.bench.timing import peak_bytes
from cute_vsum.ir.terms import BAD_ROW
from cute_vsum.plan import groups, sort
from cute_vsum.plan.groups import BAD_INDEX, BAD_OFFSETS
from tests.oracle import PRECISIONS, small_integers
from tests.processes import finish, start_python

pytestmark = pytest.mark.gpu


def added(x, index, size):
    return x.new_zeros(size, *x.shape[1:]).index_add_(0, index, x)


def example(width, rows=5000, size=70):
    return small_integers(rows, width).cuda(), torch.randint(size, (rows,)).cuda(), size


@pytest.mark.parametrize("width", [1, 32])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_run_gives_the_same_bits_and_none_waits(width, precision):
    x, index = torch.randn(2**19, width, dtype=torch.float64).cuda(), (1000 ** torch.rand(2**19)).int().cuda()
    first = reduce(x, by=Groups.from_index(index, 1001), precision=precision)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [reduce(x, by=Groups.from_index(index, 1001), precision=precision) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, result) for result in later)


@pytest.mark.parametrize("width", [3, 32])
@pytest.mark.parametrize("precision", ["high", "exact"])
def test_launches_that_overlap_see_each_change(width, precision):
    """The GPU is held back, so that it finds each launch waiting behind the last."""
    x, index, size = example(width, rows=2**17, size=300)
    kept, pairs = Groups.from_index(index, size), []
    x[0] = 2.0**80 if precision == "exact" else 1  # with its negative, it asks for a repair after the sort
    x[-1] = -x[0]
    reduce(x, by=kept, precision=precision)
    torch.cuda._sleep(100_000_000)
    for turn in range(60):
        index.data.random_(size)  # the kept sort must find this out
        index.data[-1] = index[0]
        by = kept if turn % 2 else Groups.from_index(index, size)
        pairs.append((reduce(x.neg_(), by=by, precision=precision), added(x[1:-1], index[1:-1], size)))
    assert all(torch.equal(*pair) for pair in pairs)


def test_a_sort_that_another_stream_has_not_made_yet():
    x, index, size = example(32)
    by, slow, quick = Groups.from_index(index, size), torch.cuda.Stream(), torch.cuda.Stream()
    reduce(x, by=Groups.from_index(index.flip(0), size))
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(200_000_000)
        late = reduce(x, by=by)
    with torch.cuda.stream(quick):
        early = reduce(x, by=by)
    torch.cuda.synchronize()
    assert torch.equal(early, added(x, index, size))
    assert torch.equal(late, early)


@pytest.mark.parametrize("width", [3, 32])
@pytest.mark.parametrize("precision", ["high", "exact"])
def test_a_replay_sees_a_new_index_and_new_offsets(width, precision):
    x, index, size = example(width)
    offsets = torch.tensor([0, 10, 5000]).cuda()
    kept, graphs = Groups.from_index(index, size), [torch.cuda.CUDAGraph() for _ in range(2)]
    reduce(x, by=kept)
    for graph in graphs:  # the second must not lean on the first one's sort
        with torch.cuda.graph(graph):
            made = Groups.from_index(index, size)
            results = [
                reduce(x, by=by, precision=precision)
                for by in (made, made, kept, Groups.from_offsets(offsets))
            ]
    for cut in (4000, 3):
        index.random_(size)
        offsets[1] = cut
        graphs[1].replay()
        assert all(torch.equal(result, added(x, index, size)) for result in results[:3])
        assert torch.equal(results[3], torch.stack([x[:cut].sum(0), x[cut:].sum(0)]))
    assert torch.equal(reduce(x, by=made), added(x, index, size))


def test_the_compilers_cuda_graphs():
    step = torch.compile(
        lambda x, index: reduce(x * 2, by=Groups.from_index(index, 70)),
        mode="reduce-overhead",
        fullgraph=True,
    )
    for _ in range(4):
        x, index, size = example(64)
        assert torch.equal(step(x, index), added(2 * x, index, size))


def test_bad_labels_fail_an_assertion_in_our_words():
    script = """
import torch
from cute_vsum import Groups, reduce
labels = torch.tensor({}, device="cuda")
reduce(torch.ones(3, {}, device="cuda"), by=Groups.{}).cpu()
"""
    cases = [
        (BAD_INDEX, [0, 2, 1], 1, "from_index(labels, 2)"),
        (BAD_INDEX, [0, 2**40, 1], 32, "from_index(labels, 2)"),
        (BAD_ROW, [0, 3, 1], 1, "from_index(labels % 2, 2, rows=labels)"),
        (BAD_ROW, [0, -(2**40), 1], 32, "from_index(labels % 2, 2, rows=labels)"),
        (BAD_OFFSETS, [0, 2, 1], 1, "from_offsets(labels)"),
        (BAD_OFFSETS, [0, 2**32 + 1], 32, "from_offsets(labels)"),
    ]
    processes = [start_python("-c", script.format(*fields)) for _, *fields in cases]
    for process, (message, *_) in zip(processes, cases, strict=True):
        errors = finish(process, status=1)
        assert f"Assertion `{message}" in errors
        assert (
            "device-side assert" in errors or "could not launch its kernel" in errors
        )  # whichever call is next


def test_a_table_that_takes_several_passes(monkeypatch):
    monkeypatch.setattr(groups, "LEAST_MEMORY_LIMIT", 0)
    monkeypatch.setattr(groups, "MEMORY_LIMIT_PER_ROW", 0)
    monkeypatch.setattr(sort, "MOST_SORTED", 0)
    x, index, size = example(3, size=1000)
    counts = added(torch.ones_like(x), index, size)
    assert torch.equal(
        mean(x, by=Groups.from_index(index, size), empty=0), added(x, index, size) / counts.clamp(min=1)
    )


@pytest.mark.parametrize(
    ("rows", "width", "size", "dtype"),
    [
        (2**24, 1, 2**22, torch.float32),
        (2**23, 1, 2**20, torch.float64),
        (6_300_000, 1, 2**20, torch.float64),
        (2**23, 16, 2**16, torch.float32),
        (2**21, 128, 3, torch.bfloat16),
    ],
)
def test_temporary_memory(rows, width, size, dtype):
    x = torch.ones(rows, width, dtype=dtype, device="cuda", requires_grad=True)
    index = torch.arange(rows, device="cuda") % size
    out, before = x.new_empty(size, width), torch.cuda.memory_allocated()
    limit = max(2**28, x.nbytes, groups.MEMORY_LIMIT_PER_ROW * rows)
    mean(x.detach(), out, by=Groups.from_index(index, size), precision="exact")
    assert (
        peak_bytes(lambda: mean(x.detach(), out, by=Groups.from_index(index, size), precision="exact"))
        < limit
    )
    assert torch.cuda.memory_allocated() - before < 2**21  # the stream's workspace, if it is new
    assert (out == 1).all()
    result = mean(x, by=Groups.from_index(index, size))
    assert peak_bytes(lambda: torch.autograd.grad(result, x, out)) < x.nbytes + limit


def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[1] < 2**35:
        pytest.skip("the card has too little memory")
    count = 2**31 + 2**10
    x = torch.ones(count, dtype=torch.bfloat16, device="cuda")
    x[-1] = 4
    options = {"dtype": torch.float64}
    offsets = torch.tensor([1, 5, count - 2, count]).cuda()
    assert reduce(x, by=Groups.from_offsets(offsets), **options).tolist() == [4, count - 7, 5]
    index = torch.ones(count, dtype=torch.int32, device="cuda")
    index[-2:] = 0
    assert reduce(x, by=Groups.from_index(index, 2), **options).tolist() == [5, count - 2]
    rows = count // 256
    wide = reduce(x.view(rows, 256), by=Groups.from_index(index[-rows:], 2), **options)
    assert wide[:, -2:].tolist() == [[2, 5], [rows - 2] * 2]
    # And as many results.
    spread = reduce(x[-512:].view(2, 256), by=Groups.from_index(index[-3:-1] * (rows - 1), rows))
    assert (spread[-1].sum().item(), spread[0, -1].item(), spread.count_nonzero().item()) == (256, 4, 512)


@pytest.mark.parametrize("value", [2 - 2.0**-23, -(2 - 2.0**-23) * 2.0**127])
@pytest.mark.parametrize("count", [2**24, 2**24 + 1, 5 * 2**24 + 3])
def test_a_table_whose_words_are_full(value, count):
    x, index = torch.tensor(value).cuda().expand(count), torch.tensor(1).cuda().expand(count)
    assert reduce(x, by=Groups.from_index(index, 2), dtype=torch.float64).tolist() == [0, value * count]
    assert mean(x, by=Groups.from_index(index, 2))[1].item() == value


def test_float64_past_the_rows_of_one_launch():
    count, value = 2**31 + 2**30, -(2 - 2.0**-52) * 2.0**30
    x, index = (
        torch.tensor(value, dtype=torch.float64).cuda().expand(count),
        torch.tensor(0).cuda().expand(count),
    )
    assert reduce(x, by=Groups.from_index(index, 1)).item() == value * count
