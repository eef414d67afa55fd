"""Streams, host threads and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver

from cute_vsum import ExactSum, jit, mean, norm, reduce, reduce_all
from cute_vsum.device import workspace
from cute_vsum.device.card import card_of
from tests.caches import CALLS_TO_WARM, forget
from tests.oracle import PRECISIONS, STRATEGIES
from tests.plans import plan_of
from tests.processes import run_python

pytestmark = pytest.mark.gpu

COUNT = 2**20


def every_call(x):
    half = len(x) // 2
    return [
        *(reduce(x, precision=precision, strategy=name) for precision in PRECISIONS for name in STRATEGIES),
        reduce(x, dim=0),
        (mean(x, where=x > 0).double() * len(x)).float(),
        reduce(x[None].expand(2, -1), dim=1, weights=x.new_ones(()), precision="exact")[1],
        norm([x, x[:5]], ord=1, each=True)[0],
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


def test_workspace_is_bounded_however_many_streams_come():
    script = """
import torch
from cuda.bindings import driver
from cute_vsum import reduce
from cute_vsum.device import workspace
x = torch.ones(2**20, device="cuda")
handles = [driver.cuStreamCreate(1)[1] for _ in range(workspace.MAX_OWNERS + 40)]
totals, sizes = torch.empty(5, len(handles), device="cuda"), []
torch.cuda.synchronize()
for row in totals:
    for handle, total in zip(handles, row):
        with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
            reduce(x, total)
    torch.cuda.synchronize()
    sizes.append(sum(buffer.nbytes for buffer in workspace.buffers()))
assert totals.unique().tolist() == [2**20] and not any(buffer.any() for buffer in workspace.buffers())
assert max(sizes) < workspace.MAX_OWNERS * 2**20, sizes
"""
    run_python("-c", script)


def test_a_new_stream_does_not_get_the_workspace_of_a_destroyed_one():
    x, totals = torch.ones(COUNT, device="cuda"), torch.empty(8, device="cuda")
    reduce(x, totals[0])
    torch.cuda.synchronize()
    addresses = set()
    for total in totals:
        handle = int(driver.cuStreamCreate(1)[1])
        with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
            torch.cuda._sleep(200_000_000)
            reduce(x, total)
            addresses.add(workspace.workspace_for(0, handle, 1).address)
        driver.cuStreamDestroy(handle)
    torch.cuda.synchronize()
    assert (len(addresses), totals.unique().tolist()) == (len(totals), [COUNT])


def test_the_default_streams_of_two_contexts_share_nothing():
    script = """
import torch
from cuda.bindings import driver
from cute_vsum import reduce
from cute_vsum.device import streams, workspace

def checked(error, *values):
    assert not error, error
    return values[0] if values else None

x, totals = torch.ones(2**24, device="cuda"), torch.empty(200, 3, device="cuda")
whole = checked(*driver.cuDeviceGetDevResource(0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
contexts = [driver.cuCtxGetCurrent()[1]]
for part in checked(*driver.cuDevSmResourceSplitByCount(2, whole, 0, 16)):
    green = checked(*driver.cuGreenCtxCreate(checked(*driver.cuDevResourceGenerateDesc([part], 1)), 0, 1))
    contexts.append(checked(*driver.cuCtxFromGreenCtx(green)))
torch.cuda.synchronize()
places = set()
for row in totals:
    for context, total in zip(contexts, row, strict=True):
        driver.cuCtxSetCurrent(context)
        reduce(x, total)
        places.add(streams.current_place(0))
for context in contexts[::-1]:
    driver.cuCtxSetCurrent(context)
    checked(*driver.cuCtxSynchronize())
assert totals.unique().tolist() == [2**24]
assert len(workspace.buffers()) == len(places) == 3, (len(workspace.buffers()), places)
"""
    run_python("-c", script)


def test_a_failed_launch_is_one_runtime_error_and_leaves_no_trace(monkeypatch):
    def fail(*arguments):
        function(*arguments)
        workspace.workspace_for(0, 0, 1).buffer.fill_(1)
        raise LookupError("\x1b[31mCUDA_ERROR_LAUNCH_FAILED")

    x, function_for = torch.ones(COUNT, device="cuda"), jit.function_for
    forget()
    with monkeypatch.context() as patch:
        patch.setattr(jit, "function_for", lambda spec: fail)
        function = function_for(plan_of(x, card_of(0)).steps[0].spec)
        for _ in range(CALLS_TO_WARM):
            with pytest.raises(RuntimeError, match="could not launch its kernel: CUDA_ERROR_LAUNCH_FAILED"):
                reduce(x)
    forget()
    assert reduce(x).item() == COUNT


def test_a_fault_on_the_device_is_reported_in_our_words():
    script = """
import torch, cute_vsum
x, out = torch.ones(4, device="cuda"), torch.empty((), device="cuda")
cute_vsum.reduce(x, out)
try:
    x[torch.tensor([9], device="cuda")].item()
except RuntimeError:
    cute_vsum.reduce(x, out)
"""
    assert "RuntimeError: cute_vsum could not launch its kernel" in run_python("-c", script, status=1)


def test_a_profiler_shows_our_name():
    x = torch.ones(COUNT, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        reduce(x), mean(x), norm([x, x])
        torch.cuda.synchronize()
    names = {event.name[:70] for event in profile.events() if event.device_type.name == "CUDA"}
    assert len({name for name in names if name.startswith("cute_vsum_")}) == 4, names  # with the upload


def test_out_on_the_cpu_is_refused():
    with pytest.raises(ValueError, match="out is on cpu"):
        reduce(torch.ones(3, device="cuda"), torch.empty(()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_the_tensor():
    assert {total.item() for total in every_call(torch.ones(COUNT, device="cuda:1"))} == {COUNT}
    assert torch.cuda.current_device() == 0
