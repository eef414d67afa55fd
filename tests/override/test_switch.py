"""Turning the override on and off, its counts, and torch's modes around it."""

import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cute_vsum
from cute_vsum import runtime
from cute_vsum.overriding.operators import OPERATORS
from cute_vsum.plan.groups import BAD_INDEX
from tests.oracle import small_integers
from tests.processes import ROOT, finish, run_python, start_python


@pytest.fixture
def tie(device):
    """Only an exact sum rounds it up."""
    return torch.tensor([1, 2.0**-24, 2.0**-80], device=device)


def is_exact(tie):
    return tie.sum().item() > 1


def registrations():
    return [torch._C._dispatch_dump(f"aten::{overload}") for overload in OPERATORS]


def test_torchs_kernels_serve_again_after_an_exception(override, tie):
    with pytest.raises(KeyError, match="True"), override(precision="exact"):
        raise KeyError(is_exact(tie))
    assert not is_exact(tie)


def test_uninstall_leaves_the_dispatcher_as_it_was(override, tie):
    before = registrations()
    for _ in range(2):
        with override(precision="exact") as switch:
            with pytest.raises(RuntimeError, match="an override is still on"):
                switch.uninstall()
            assert is_exact(tie)
        switch.uninstall()
        assert registrations() == before


def test_only_what_does_not_repeat(override, tie):
    index, before = torch.zeros_like(tie, dtype=torch.int64), torch._C._dispatch_dump("aten::sum.dim_IntList")
    with override(precision="exact", only="unrepeatable") as counts:
        assert torch._C._dispatch_dump("aten::sum.dim_IntList") == before
        with override(precision="exact"):
            assert is_exact(tie)
        assert not is_exact(tie)
        assert tie.new_zeros(1).index_add_(0, index, tie).item() > 1
    assert counts.taken == {"sum": 1, "index_add": 1}


def test_an_outer_scope_keeps_what_an_inner_one_leaves(override, tie):
    with override(precision="exact", strict=True), override(only="unrepeatable"):
        assert is_exact(tie)
        with pytest.raises(RuntimeError, match="strict=True"):
            tie.double().dot(tie.double())


def test_the_innermost_sets_the_options_and_all_count(override, tie):
    with override(precision="exact") as outer:
        with override(precision="fast") as inner:
            assert not is_exact(tie)
            with outer:
                assert is_exact(tie)
            assert not is_exact(tie)
        assert is_exact(tie)
    assert (outer.taken, inner.taken) == ({"sum": 4}, {"sum": 3})


def test_a_copy_nests_and_counts_for_itself(override, tie):
    with override() as original:
        tie.sum()
        with copy.deepcopy(original) as copied:
            tie.sum()
        tie.sum()
    assert (original.taken, copied.taken) == ({"sum": 3}, {"sum": 2})


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="this torch is too old for the override")
def test_a_pickle_keeps_the_options():
    with cute_vsum.override(precision="exact", strict=True) as original:
        fresh = pickle.dumps(original)
    for stored in (fresh, (ROOT / "tests/data/override_0_2.pickle").read_bytes()):
        assert repr(pickle.loads(stored)).startswith("cute_vsum.override(precision='exact', strict=True)")
    fresh = pickle.dumps(cute_vsum.override(only="unrepeatable"))
    for stored in (fresh, (ROOT / "tests/data/override_0_3.pickle").read_bytes()):
        assert "only='unrepeatable'" in repr(pickle.loads(stored))


def test_as_a_decorator(override, tie):
    @override(precision="exact")
    def recurse(depth):
        """Its words."""
        return (depth == 0 or recurse(depth - 1)) and is_exact(tie)

    assert (recurse(2), is_exact(tie), recurse.__doc__) == (True, False, "Its words.")
    with pytest.raises(TypeError, match="use a with statement"):
        override()(lambda: (yield))


def test_switches_need_not_be_undone_in_order(override, tie):
    first, second = override().enable(), override(precision="exact").enable()
    try:
        first.disable()
        first.disable()
        assert is_exact(tie)
    finally:
        second.disable()
    assert not is_exact(tie)


def test_other_threads_and_backward_passes(override, tie):
    bias = tie.new_zeros(1, requires_grad=True)
    with override(precision="exact"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_exact, tie).result()
        (bias + tie).backward(tie)
    assert bias.grad.item() > 1


def test_a_call_in_flight_outlives_its_scope(override, tie, monkeypatch):
    has_begun, has_closed, run = threading.Event(), threading.Event(), runtime.run

    def run_late(*args):
        has_begun.set()
        has_closed.wait(30)
        return run(*args)

    monkeypatch.setattr(runtime, "run", run_late)
    with ThreadPoolExecutor(1) as pool:
        with override(precision="exact"):
            answer = pool.submit(is_exact, tie)
            has_begun.wait(30)
        has_closed.set()
        assert answer.result()


def test_the_table(override, device):
    x, index = torch.ones(4, device=device), torch.zeros(4, dtype=torch.int64, device=device)
    with override() as counts:
        x.sum(), x.sum(0), x.norm(3), x.norm(3), x.norm()
        x.norm(torch.inf), index.bincount(), index.index_add(0, index, index)  # none of these rounds a sum
        x.index_put((index,), x), x.scatter_reduce(0, index, x, "amax")
    assert counts.handed_back == {"norm": {"the order is neither 1 nor 2": 2}}
    assert str(counts).splitlines() == [
        "cute_vsum.override(precision='high', strict=False)",
        "operator     taken  handed back  why",
        "norm             1            2  the order is neither 1 nor 2 (2)",
        "sum              2            0",
    ]


def test_a_list_of_another_order_is_counted_once(override, device):
    with override() as counts:
        torch._foreach_norm(list(torch.ones(2, 4, device=device)), 3)
    assert counts.handed_back == {"norm": {"the order is neither 1 nor 2": 2}}


def test_what_is_beyond_us_is_handed_back(override, device):
    x = torch.full((4,), 1.5, dtype=torch.float64, device=device)
    with override(precision="exact") as counts:
        assert x.dot(x).item() == 9
    (reason,) = counts.handed_back["dot"]
    assert "exact squares and products" in reason
    with override(precision="exact", strict=True), pytest.raises(RuntimeError, match=f"dot: {reason}"):
        x.dot(x)


def test_strict_leaves_a_tensor_as_it_was(override, device):
    x, index = torch.ones(2, device=device), torch.arange(2, device=device)
    with override(strict=True), pytest.raises(RuntimeError, match="cannot take this call of index_add"):
        x.index_add_(0, index, x.clone(), alpha=torch.inf)
    assert x.tolist() == [1, 1]


def test_strict_restores_a_tensor_that_overlaps_itself(override, device):
    x, index = torch.arange(4.0, device=device), torch.arange(2, device=device)
    with override(strict=True), pytest.raises(RuntimeError, match="cannot take this call of index_put"):
        x[1:].unfold(0, 2, 1).index_put_((index,), x.new_ones(2, 2), accumulate=True)
    assert x.tolist() == [0, 1, 2, 3]


def test_autograd_sees_one_write(override, device):
    leaf, index = torch.ones(3, device=device, requires_grad=True), torch.arange(3, device=device)
    with override(strict=True):
        saved, out = leaf.exp(), torch.empty((), device=device)
        torch.sum(leaf.detach(), 0, out=out)
        saved.index_add_(0, index, leaf)
        assert (out._version, saved._version) == (1, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


def test_derivatives_and_transforms(override, device):
    x, index = small_integers(4, 3).to(device), torch.tensor([0, 1, 0, 0], device=device)

    def energy(x):
        return x.new_zeros(2, 3).index_add(0, index, x).square().sum()

    def run():
        return torch.func.hessian(energy)(x), torch.vmap(energy)(torch.stack([x, -2 * x]))

    expected = run()
    with override(strict=True) as counts:
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert {"sum", "index_add"} <= set(counts.taken)


def test_autocast_and_inference_mode(override, device):
    x, index = small_integers(8).to(device, torch.bfloat16), torch.arange(8, device=device) % 2

    @torch.autocast(device.type, torch.bfloat16)
    @torch.inference_mode()
    def run():
        return x.sum(), x.mean(), x.norm(1), x.dot(x), x.clone().index_add_(0, index, x)

    expected = run()
    with override(strict=True) as counts:
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert counts.taken.total() == 5


def test_deterministic_mode(override, device):
    x, index = torch.ones(6, 16, device=device), torch.arange(6, device=device) % 2
    torch.use_deterministic_algorithms(True)
    try:
        with override(strict=True):
            results = x[:2].index_add(0, index, x)[:, 0], torch.bincount(index, x[:, 0]), x[:2].sum(1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [result.tolist() for result in results] == [[4, 4], [3, 3], [16, 16]]


def test_a_dispatch_mode_sees_only_the_users_call(override, tie):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with override(precision="exact"), Watcher():
        total = tie.sum()
    assert (seen, total.item() > 1) == ([torch.ops.aten.sum.default], True)


def test_a_subclass_sees_only_the_users_call(override, device):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.ones(3, 2, device=device, requires_grad=True)
    index = torch.tensor([2, 2], device=device).as_subclass(Watched)
    picked = x.index_select(0, index).as_subclass(torch.Tensor)
    seen.clear()
    with override(strict=True) as counts:
        picked.backward(torch.ones_like(picked))
    assert (seen, counts.taken["index_add"]) == ([], 1)


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_names_are_not_silently_lost(override, device):
    x = torch.ones(2, 3, names=("rows", "columns"), device=device)
    with override(), pytest.raises(RuntimeError, match="drop names"):
        x.sum("rows")


def test_torch_compile_does_not_trace_the_kernels(override, tie):
    graphs = []
    uncompiled = torch.compiler.disable(lambda x: x.sum(), recursive=False)

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(x):
        return uncompiled(x * 1)

    with override(precision="exact", strict=True):
        assert step(tie).item() > 1
    assert len(graphs) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_of_a_list_each_have_an_aligned_storage(override, device, dtype):
    """Inductor asserts the alignment."""
    tensors = [torch.ones(n * n, device=device, dtype=dtype) for n in range(1, 4)]
    with override(strict=True):
        norms = torch._foreach_norm(tensors)
    assert len({norm.untyped_storage().data_ptr() for norm in norms}) == 3
    assert [(norm.item(), norm.data_ptr() % 16) for norm in norms] == [(1, 0), (2, 0), (3, 0)]


def test_direct_calls_are_not_counted(override, tie):
    with override(precision="exact") as counts:
        assert cute_vsum.reduce(tie, precision="fast").item() == 1
    assert not counts.taken


def test_bad_options():
    with pytest.raises(ValueError, match="precision must be one of"):
        cute_vsum.override(precision="best")
    with pytest.raises(ValueError, match="only must be 'unrepeatable' or None"):
        cute_vsum.override(only=["sum"])
    with pytest.raises(TypeError, match="strict must be True or False"):
        cute_vsum.override(strict=1)
    with pytest.raises(TypeError, match=r"it is written @override\(\)"):
        cute_vsum.override(lambda: None)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    with pytest.raises(RuntimeError, match=r"came with torch 2\.9"):
        cute_vsum.override()


@pytest.mark.parametrize("device", [torch.device("cpu")])
@pytest.mark.usefixtures("override")
def test_without_a_gpu_it_does_nothing_and_says_so():
    script = """
import torch
before = torch._C._dispatch_dump("aten::sum.dim_IntList")
import cute_vsum
with cute_vsum.override(precision="exact", strict=True) as counts:
    assert torch._C._dispatch_dump("aten::sum.dim_IntList") == before
print(counts)
"""
    assert "no CUDA device, so nothing was replaced" in run_python("-c", script, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("device", [pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)])
class TestOnTheGpu:
    def test_cpu_tensors_are_not_reached(self, override, tie):
        with override(precision="exact") as counts:
            assert not is_exact(tie.cpu())
        assert not counts.taken

    def test_a_complex_scatter_mean_is_left_to_torch(self, override, device):
        x, index = torch.ones(2, dtype=torch.complex64, device=device), torch.tensor([0, 0], device=device)
        with override() as counts, contextlib.suppress(NotImplementedError):
            x.scatter_reduce(0, index, x, "mean")
        assert not counts.taken["scatter_reduce"]

    def test_a_program_may_end_with_it_on_and_hears_no_warning(self, override):
        script = """
import torch, cute_vsum
counts = cute_vsum.override().enable()
print(torch.ones(3, device="cuda").sum().item(), counts.taken["sum"])
"""
        assert run_python("-W", "error:Warning only once", "-c", script).split() == ["3.0", "1"]

    def test_a_negative_index_fails(self, override):
        script = """
import torch, cute_vsum
x, index = torch.ones(2, {}, device="cuda"), torch.tensor([0, -1], device="cuda")
with cute_vsum.override(strict=True):
    x.{}.cpu()
"""
        updates = "index_add(0, index, x)", "index_put((index - 2,), x, accumulate=True)"
        scripts = [script.format(width, update) for width in (1, 32) for update in updates]
        for process in [start_python("-c", script) for script in scripts]:
            assert BAD_INDEX in finish(process, status=1)

    @pytest.mark.parametrize("rows", [1000, 2**19], ids=["small", "with a kept sort"])
    def test_a_graph_follows_its_inputs_and_outlives_the_override(self, override, device, rows):
        x, index = torch.randn(rows, 128, device=device), torch.randint(100, (rows,), device=device)

        def step():
            return x.new_zeros(100, 128).index_add_(0, index, x).sum(1)

        graph = torch.cuda.CUDAGraph()
        with override(strict=True):
            first = step()
            assert torch.equal(step(), first)
            with torch.cuda.graph(graph):
                replayed = step()
        index.data.random_(100)
        graph.replay()
        with override(strict=True):
            assert torch.equal(replayed, step())
        sums = x.new_zeros(100, 128, dtype=torch.float64).index_add_(0, index, x.double())
        assert ((replayed - sums.sum(1)).abs() <= 2**-23 * sums.abs().sum(1)).all()
