"""What a program may count on from torch's kernels. Each test that can runs with them too."""

import contextlib
import gc
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from cute_vsum import jit, runtime
from tests.override.test_values import UPDATES


@pytest.fixture(params=["torch", "ours"])
def either(request, override):
    return contextlib.nullcontext if request.param == "torch" else override


@pytest.mark.parametrize("precision", ["high", "fast", "exact"])
@pytest.mark.parametrize("width", [1, 32], ids=["table", "sort"])
@pytest.mark.parametrize(
    ("dtype", "start", "terms"), [(torch.float16, -60000, [40000, 40000]), (torch.bfloat16, -256, [256, 1])]
)
def test_the_terms_alone_need_not_fit_the_type(override, device, dtype, start, terms, width, precision):
    source = torch.tensor(terms, dtype=dtype, device=device)[:, None].repeat(1, width)
    index = torch.zeros(2, dtype=torch.int64, device=device)
    for update in UPDATES.values():
        with override(precision=precision, strict=True):
            result = update(source.new_full((5, width), start), index, source)
        assert result[0].tolist() == [start + sum(terms)] * width


@pytest.mark.parametrize("size", [5, 5000], ids=["dense", "sparse"])
@pytest.mark.parametrize("width", [1, 32], ids=["table", "sort"])
def test_rows_that_no_index_names_keep_their_bits(either, device, width, size):
    target, index = torch.full((size, width), -0.0, device=device), torch.tensor([1, 1], device=device)
    target[2:].view(torch.int32).fill_(0x7FA00001)  # any arithmetic would quieten this NaN
    expected = target.clone()
    expected[1] = 2
    with either():
        target.index_add_(0, index, target.new_ones(2, width))
    assert torch.equal(target.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("width", [1, 32], ids=["table", "sort"])
def test_two_writers_add_into_different_rows(either, device, width):
    target = torch.zeros(64, width, device=device)

    def add(first):
        with torch.cuda.stream(torch.cuda.Stream()) if target.is_cuda else contextlib.nullcontext():
            index, ones = torch.arange(first, 64, 2, device=device), target.new_ones(32, width)
            for _ in range(200):
                target.index_add_(0, index, ones)
            return target[first].tolist()  # which waits for this stream

    assert not target.any()
    with either(), ThreadPoolExecutor(2) as pool:
        list(pool.map(add, range(2)))
    assert (target == 200).all()


@pytest.mark.parametrize("strict", [False, True])
def test_a_mean_by_index_of_many_halves(override, device, strict):
    ones = torch.ones(8192, dtype=torch.float16, device=device)
    with override(strict=strict):
        mean = ones[:1].index_reduce(
            0, torch.zeros_like(ones, dtype=torch.int64), ones, "mean", include_self=False
        )
    assert mean.item() == 1


def test_alpha_is_rounded_to_the_type_first(either, device):
    source, index = (
        torch.tensor([[3, 3]], dtype=torch.bfloat16, device=device),
        torch.tensor([0], device=device),
    )
    with either():
        assert torch.zeros_like(source).index_add_(0, index, source, alpha=1.1).tolist() == [[3.3125] * 2]


def test_a_lazy_copy_stays_lazy(either, device):
    x = torch.ones(100, device=device)
    lazy = x._lazy_clone()
    with either():
        assert lazy.sum().item() == 100
    assert torch._C._is_cow_tensor(lazy)


def test_a_lazy_copy_is_written_apart_from_its_original(either, device):
    x, index = torch.ones(2, device=device), torch.tensor([1], device=device)
    lazy = x._lazy_clone()
    with either():
        lazy.index_add_(0, index, torch.ones(1, device=device))
    assert (x.tolist(), lazy.tolist()) == ([1, 1], [1, 2])


def test_a_lazy_copy_does_not_overlap_its_original(override, device):
    x, index = torch.tensor([1.0, 2], device=device), torch.tensor([1, 1], device=device)
    with override(strict=True):
        assert x._lazy_clone().index_add_(0, index, x).tolist() == [1, 5]
    assert x.tolist() == [1, 2]


def test_an_out_that_grows_into_an_input_is_left_to_torch(override, device):
    x, index = torch.arange(6.0, device=device), torch.tensor([0, 1, 1], device=device)
    with override() as counts, contextlib.suppress(RuntimeError):
        torch.index_add(x.new_zeros(3), 0, index, x[:3], out=x[:0])
    assert not counts.taken


@pytest.mark.parametrize("error", [ValueError, TypeError, RuntimeError, IndexError, KeyboardInterrupt])
def test_an_exception_at_any_moment_reaches_the_caller(override, device, error):
    """As from a signal handler. The terms are added once or not at all."""
    index, ones = torch.tensor([0, 0], device=device), torch.ones(2, 32, device=device)

    def interrupted(calls):
        def count(frame, event, _):
            nonlocal calls
            calls -= event == "call"
            if calls < 0:
                raise error("from outside")

        target, message = torch.zeros_like(ones), ""
        try:
            sys.setprofile(count)
            target.index_add_(0, index, ones)
        except error as caught:
            message = str(caught)
        finally:
            sys.setprofile(None)
        assert message.startswith("from outside") == (calls < 0)
        return calls < 0, target[0, 0].item()

    with override():
        for _ in range(3):
            assert interrupted(10**6) == (False, 2)
        for calls in range(10**6):
            was_raised, total = interrupted(calls)
            assert total in (0, 2)
            if not was_raised:
                break
    assert calls > 10


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (jit.BuildError("no linker"), "our kernel could not be built"),
        (torch.OutOfMemoryError("Tried to allocate 1 GiB"), "there is too little memory"),
    ],
)
@pytest.mark.parametrize("has_written", [False, True])
def test_a_lack_is_handed_back_only_before_a_write(override, device, error, reason, has_written, monkeypatch):
    def fail(*arguments, run=runtime.run):
        if has_written:
            run(*arguments)
        raise error

    monkeypatch.setattr(runtime, "run", fail)
    target, index = torch.zeros(1, device=device), torch.tensor([0], device=device)
    with override() as counts, pytest.raises(type(error)) if has_written else contextlib.nullcontext():
        target.index_add_(0, index, torch.ones(1, device=device))
    assert target.item() == 1
    assert counts.handed_back == ({} if has_written else {"index_add": {reason: 1}})


def test_a_failed_build_is_reported_once(override, device, monkeypatch, caplog):
    monkeypatch.setattr(
        runtime, "run", Mock(side_effect=[jit.BuildError(f"no folder {n}") for n in range(3)])
    )
    monkeypatch.setattr("cute_vsum.overriding.registration._has_warned", threading.Event())
    x, index = torch.ones(1, device=device), torch.tensor([0], device=device)
    with override():
        assert [x.index_add(0, index, x).item() for _ in range(3)] == [2] * 3
    assert caplog.messages == ["the override leaves some sums to torch: no folder 0"]


def test_scopes_come_and_go_while_other_threads_call(override, device):
    x, is_over = torch.ones(64, device=device), threading.Event()

    def totals():
        seen = {x.sum().item()}
        while not is_over.is_set():
            seen.add(x.sum().item())
        return seen

    override().enable().disable()
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(totals) for _ in range(3)]
        try:
            for _ in range(300):
                with override():
                    x.sum()
        finally:
            is_over.set()
    assert [answer.result() for answer in answers] == [{64}] * 3


def test_entering_and_leaving_leaks_nothing(override):
    def held():
        for _ in range(1000):
            override().enable().disable()
        gc.collect()
        # Threads that other tests left behind allocate too.
        own = tracemalloc.Filter(True, __file__, all_frames=True)
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([own]).traces)

    tracemalloc.start(25)
    try:
        held()  # the filter compiles a pattern
        first = held()
        assert held() - first < 1000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("comes_first", [False, True])
def test_another_library_overrides_the_same_operator(override, device, comes_first):
    def register():
        with warnings.catch_warnings(action="ignore"):
            library.impl("dot", lambda x, _: x.new_tensor(7), device.type.upper(), allow_override=True)

    x, library = torch.ones(2, dtype=torch.float64, device=device), torch.library.Library("aten", "IMPL")
    if comes_first:
        register()
    with override(precision="exact") as counts:  # which hands this product back
        if not comes_first:
            register()
        assert x.dot(x).item() == 7
        library._destroy()
        assert x.dot(x).item() == x.float().dot(x.float()).item() == 2
    assert (x.dot(x).item(), counts.taken["dot"]) == (2, 1)
