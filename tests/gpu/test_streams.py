"""Streams, host threads and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver

from cute_vsum import ExactSum, reduce, reduce_all, workspace
from tests.oracle import PRECISIONS, STRATEGIES
from tests.processes import run_python

pytestmark = pytest.mark.gpu

COUNT = 2**20


def every_call(x):
    half = len(x) // 2
    return [
        *(reduce(x, precision=precision, strategy=name) for precision in PRECISIONS for name in STRATEGIES),
        reduce(x, dim=0),
        reduce_all([x[:half], x[half:]]),
        reduce_all([x[:half], x[half:].double()], precision="exact", dtype=x.dtype),
        ExactSum(x.device).add(x).merge(ExactSum(x.device)).result(x.dtype),
    ]


def test_runs_on_the_current_stream_and_never_waits():
    x, stream = torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.stack(every_call(x.fill_(1)))  # loading a kernel for the first time may wait
        torch.cuda._sleep(2_000_000_000)
        totals = torch.stack(every_call(x.fill_(3)))
        assert not stream.query()
        assert set(totals.tolist()) == {3 * COUNT}


@pytest.mark.parametrize("shared_stream", [False, True])
def test_threads_each_get_their_own_total(shared_stream):
    def work(value):
        with torch.cuda.stream(None if shared_stream else torch.cuda.Stream(priority=-(value % 2))):
            x = torch.full((COUNT + value,), float(value), device="cuda")
            return set(torch.stack([total for _ in range(40) for total in every_call(x)]).tolist())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(1, 9))) == [{value * (COUNT + value)} for value in range(1, 9)]


def test_the_very_first_call_can_be_captured(tmp_path):
    script = """
import torch, cute_vsum
small, large = torch.ones(4096, device="cuda"), torch.ones(2**20, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    totals = [cute_vsum.reduce(small), cute_vsum.reduce(large), cute_vsum.reduce_all([small, large])]
small.fill_(2)
for _ in range(3):
    graph.replay()
    assert [total.item() for total in totals] == [8192, 2**20, 8192 + 2**20]
    torch._foreach_zero_(totals)
"""
    run_python("-c", script, CUTE_VSUM_CACHE_DIR=tmp_path)


def test_graphs_from_one_stream_replay_at_once():
    inputs = [torch.full((COUNT,), float(value), device="cuda") for value in range(1, 5)]
    graphs, totals = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            totals.append(torch.stack(every_call(x)))
        x.mul_(2)
    streams, seen = [torch.cuda.Stream() for _ in inputs], [[] for _ in inputs]
    torch.cuda.synchronize()
    for _ in range(50):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                graphs[index].replay()
                seen[index].append(totals[index].clone())
    torch.cuda.synchronize()
    assert [set(torch.cat(runs).tolist()) for runs in seen] == [{2 * value * COUNT} for value in range(1, 5)]


@pytest.mark.parametrize("strategy", ["auto", "two_pass"])
@pytest.mark.parametrize("precision", ["high", "fast"])
def test_one_bit_pattern_beside_other_work(strategy, precision):
    x, busy, other = torch.randn(10**7, device="cuda"), torch.randn(2**24, device="cuda"), torch.cuda.Stream()
    totals = torch.empty(1000, dtype=torch.float64, device="cuda")
    other.wait_stream(torch.cuda.current_stream())
    for total in totals:
        with torch.cuda.stream(other):
            busy.sin_()
        reduce(x, total, precision=precision, strategy=strategy)
    torch.cuda.synchronize()
    assert len(totals.unique()) == 1


def test_scratch_is_bounded_however_many_streams_come():
    x = torch.ones(COUNT, device="cuda")
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    handles = [driver.cuStreamCreate(0)[1] for _ in range(workspace.MAX_CACHED_STREAMS + 20)]
    totals = torch.empty(len(handles), device="cuda")
    for handle, total in zip(handles, totals, strict=True):
        with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
            reduce(x, total)
    torch.cuda.synchronize()
    assert set(totals.tolist()) == {COUNT}
    assert torch.cuda.memory_allocated() - before < workspace.MAX_CACHED_STREAMS * 2**20
    for handle in handles:
        driver.cuStreamDestroy(handle)


def test_a_warm_call_with_out_allocates_nothing():
    x = torch.ones(2048, 4096, device="cuda")
    calls = [(x, {"strategy": name}) for name in STRATEGIES]
    calls += [(x.t()[1:], {}), (x.bool(), {}), (x, {"precision": "exact"}), (x, {"dim": 0}), (x, {"dim": 1})]
    for tensor, options in calls:
        out = reduce(tensor, **options)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        reduce(tensor, out, **options)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_out_on_the_cpu_is_refused():
    with pytest.raises(ValueError, match="out is on cpu"):
        reduce(torch.ones(3, device="cuda"), torch.empty(()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_the_tensor():
    assert {total.item() for total in every_call(torch.ones(COUNT, device="cuda:1"))} == {COUNT}
    assert torch.cuda.current_device() == 0
