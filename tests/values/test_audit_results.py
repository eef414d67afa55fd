"""The audit changes no result, though torch computes some in another way while it is watched."""

import re
import threading
from contextlib import ExitStack, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from cute_vsum import audit
from cute_vsum.auditing import sources
from cute_vsum.auditing.patches import patches
from cute_vsum.bench.peers import deterministic
from tests.opinfos import opinfos

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="it needs torch 2.9"),
    pytest.mark.filterwarnings("ignore"),
]

PARTS, SAMPLES = 8, 3
WAYS = "plain", "gradient", "second order", "tangent", "autocast", "narrow autocast", "inference"
# Those left out do not repeat, or trust their strides. On a GPU many others would first compile a kernel,
# and torch's deterministic gradient of a negative reflecting pad changes with what else is in memory.
CHOSEN = {
    "cpu": r"(?!linalg.lstsq|.*empty|torch.ops)",
    "cuda": r"linalg|nn.functional.(?!pad)|.*(norm|prod|matmul|clamp|imum|masked_|dist|inverse|ldexp)",
}


@torch.library.custom_op("test_audit_results::inner", mutates_args=())
def inner(x: Tensor) -> Tensor:
    return torch.vmap(torch.mm)(x, x.conj() * x)


class InFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        with torch._C._AutoDispatchBelowAutograd():
            return OWN.switches_off(x)

    backward = staticmethod(lambda ctx, gradient: gradient)


library, OWN = torch.library.Library("test_audit_results", "FRAGMENT"), torch.ops.test_audit_results
for name in ("without_autograd", "switches_off", "falls_through", "composite"):
    library.define(f"{name}(Tensor x) -> Tensor")
    if name != "composite":
        library.impl(name, lambda x: x @ x, "CompositeExplicitAutograd")
library.impl("switches_off", InFloat32.apply, "Autograd")
library.impl("falls_through", torch.library.fallthrough_kernel, "AutocastCPU")
library.impl("composite", lambda x: OWN.without_autograd(x), "CompositeImplicitAutograd")
torch.library.register_autocast(OWN.composite.default, "cpu", torch.float32, lib=library)


def is_dense(tensor):
    return isinstance(tensor, Tensor) and tensor.layout is torch.strided


def facts(tensor):
    """Strides count, as they set the order of a later sum."""
    values = tensor.detach().resolve_conj().resolve_neg().cpu()
    values = values.where(values == values, values.new_zeros(())).flatten().clone()
    strides = [step for step, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1]
    return tensor.dtype, tensor.shape, strides, values.numel() and values.view(torch.uint8).numpy().tobytes()


def outcome(function, given, way, context):
    """Run it on copies whose last two dimensions have changed places in memory."""

    def copied(tensor):
        is_narrowed = way == "narrow autocast" and tensor.is_floating_point()
        copy = tensor.detach().to(torch.bfloat16 if is_narrowed else tensor.dtype, copy=True)
        copy = copy.mT.contiguous().mT if is_dense(copy) and copy.dim() > 1 else copy
        if tensor.requires_grad and way == "tangent":
            return forward_ad.make_dual(copy, torch.randn_like(copy))
        return copy.requires_grad_(tensor.requires_grad and way in ("gradient", "second order"))

    torch.manual_seed(0)
    with ExitStack() as stack:
        stack.enter_context(forward_ad.dual_level() if way == "tangent" else nullcontext())
        args, kwargs = tree_map_only(Tensor, copied, given)
        leaves = [own for own in tree_leaves((args, kwargs)) if is_dense(own) and own.requires_grad]
        if "autocast" in way or way == "inference":
            stack.enter_context(torch.autocast(tree_leaves(args)[0].device.type, torch.bfloat16))
        with context(), torch.inference_mode(way == "inference"):
            found = last = list(filter(is_dense, tree_leaves(function(*args, **kwargs))))
            for _ in range(1 + (way == "second order")):
                if roots := [own for own in last if is_dense(own) and own.requires_grad]:
                    options = {"allow_unused": True, "create_graph": way == "second order"}
                    last = torch.autograd.grad(roots, leaves, [*map(torch.randn_like, roots)], **options)
                    found = [*found, *filter(is_dense, last)]
        found += filter(is_dense, [forward_ad.unpack_dual(own).tangent for own in found])
    return [*map(facts, found)]


def changed_ways(function, args, kwargs):
    """Return None if torch refuses every way."""
    changed = None
    for way in WAYS:
        try:
            plain = outcome(function, (args, kwargs), way, nullcontext)
        except Exception:
            continue
        is_same = outcome(function, (args, kwargs), way, lambda: audit(runs=2)) == plain
        changed = (changed or []) + [way] * (not is_same)
    return changed


@pytest.fixture
def patched():
    """Or each of thousands of audits would apply them anew."""
    with patches.applied():
        yield


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.usefixtures("patched")
def test_torchs_own_samples(device, part, monkeypatch):
    monkeypatch.setattr(sources, "current", lambda: sources.Source("", 0, False, False))  # for speed
    monkeypatch.setattr(torch.fx.traceback, "format_stack", list)
    changed = {}
    for op in [op for op in opinfos() if re.match(CHOSEN[device.type], op.name)][part::PARTS]:
        for dtype in [torch.float32] + [torch.complex64] * op.name.startswith("linalg"):
            if op.supports_dtype(dtype, device.type):
                samples = list(op.sample_inputs(device.type, dtype, requires_grad=op.supports_autograd))
                for index, own in list(enumerate(samples))[:: -(len(samples) // SAMPLES + 1)]:
                    with deterministic():
                        ways = changed_ways(op, (own.input, *own.args), own.kwargs)
                    changed[op.name, op.variant_test_name, dtype, index] = ways
    assert {case: ways for case, ways in changed.items() if ways} == {}
    assert sum(ways is not None for ways in changed.values()) > 0.8 * len(changed)


def in_a_view(x, value):
    copy = x.clone()
    copy[1:].masked_fill_(x[1:] > 0, value[0, 0, 0])
    return copy


def in_a_mode(x, y):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    return checkpoint(torch.cdist, x.flatten(0, 1), y.flatten(0, 1), use_reentrant=False, context_fn=contexts)


CASES = {
    "a custom operator without autograd": lambda x, y: OWN.without_autograd(x),
    "a custom operator that switches autocast off": lambda x, y: OWN.switches_off(x),
    "a custom operator that autocast falls through": lambda x, y: OWN.falls_through(x),
    "a custom composite": lambda x, y: OWN.composite(x),
    "a subclass": lambda x, y: OWN.without_autograd(TwoTensor(x.detach(), y.detach())).a,
    "another mode": in_a_mode,
    "a batch of one": lambda x, y: x[:1] @ y,
    "into out": lambda x, y: torch.matmul(x[:1].detach(), y.detach(), out=x.new_empty(0)),
    "singular values": lambda x, y: torch.linalg.cond(x),
    "eigenvalues": lambda x, y: torch.linalg.eigvalsh(x + x.mT),
    "conjugate bits in a kernel": lambda x, y: torch.linalg.pinv(torch.complex(x, y)),
    "a custom operator": lambda x, y: inner(x.detach()),
    "a complex custom operator": lambda x, y: inner(torch.complex(x, y).detach()),
    "a grid": lambda x, y: F.affine_grid(x[:, :2, :3], (5, 3, 8, 8), align_corners=False),
    "a sparse product": lambda x, y: torch.sparse.mm(x[0].detach().to_sparse(), y[0]),
    "distances": lambda x, y: torch.cdist(x.flatten(0, 1), y.flatten(0, 1)),
    "a transform": lambda x, y: torch.func.grad(lambda a: F.bilinear(a, a, y.detach()).sum())(x[0].detach()),
    "a product": lambda x, y: x.prod(1),
    "a checkpoint": lambda x, y: checkpoint(lambda a: (a[:1] @ y).prod(1), x, use_reentrant=False),
    "a write to a view": in_a_view,
    "a broadcast bound": lambda x, y: x.maximum(y[0, 0]),
    "smoothed labels": lambda x, y: F.cross_entropy(
        x.flatten(0, 1), y.argmax(2).flatten(), y[0, 0].detach().abs(), ignore_index=3, label_smoothing=0.1
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_calls_large_enough_for_the_order_of_a_sum_to_show(device, name):
    x, y = (torch.randn(5, 24, 24, device=device, requires_grad=True) for _ in range(2))
    with deterministic():
        assert changed_ways(CASES[name], (x, y), {}) == []


def test_gradients_that_meet_keep_even_the_strides_of_single_elements(device):
    """From those a later kernel takes its memory format."""
    x = torch.randn(4, 8, 1, 1, device=device, requires_grad=True)
    channels_last = torch.randn(4, 1, 1, 8, device=device).permute(0, 3, 1, 2)

    def strides():
        first, last = x.sin(), x.cos()
        last.grad_fn.register_hook(lambda *_: (channels_last.clone(),))
        return torch.autograd.grad(first.sum() + last.sum(), x)[0].stride()

    expected = strides()
    with audit():
        assert strides() == expected == channels_last.stride()


@pytest.mark.parametrize("way", ["an index", "the setter", "compiled code"])
def test_autocast_comes_on_again_after_a_block_that_switched_it_off(way):
    def with_a_break(x):
        with torch.autocast("cpu", enabled=False):
            torch._dynamo.graph_break()
            return x @ x

    x = torch.randn(4, 4)
    with torch.autocast("cpu"), audit(), ExitStack() as stack:
        if way == "compiled code":
            assert torch.compile(with_a_break, backend="eager")(x).dtype is torch.float32
        else:
            stack.enter_context(torch.autocast("cpu", enabled=False))
        if way == "an index":
            stack.enter_context(torch.autocast("cpu:0"))
        elif way == "the setter":
            torch.set_autocast_enabled("cpu", True)
        assert OWN.without_autograd(x).dtype is torch.bfloat16


def test_a_cast_that_autocast_kept_causes_no_finding():
    weight = torch.randn(9, 9, requires_grad=True)
    with audit() as report, torch.autocast("cpu"):
        for _ in range(2):
            OWN.without_autograd(weight)
            weight.data += 1
    assert report.findings == []


def test_compiled_autograd_leaves_it_on():
    x = torch.randn(4, requires_grad=True)
    with audit() as report:
        loss, before = (x.sin() * x).sum(), report.checked
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()
    assert report.checked >= before + 5


def test_inference_mode_causes_no_finding():
    layer, x = torch.nn.GRU(16, 24, batch_first=True), torch.randn(3, 5, 16)
    with audit() as report, torch.inference_mode():
        layer(x)
    assert report.checked
    assert report.findings == []


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_compiles_autocast():
    def square(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    with audit():
        assert torch.jit.script(square)(torch.ones(2, 2)).sum() == 8


def test_an_operator_that_runs_unwatched_is_still_checked_and_a_node_is_named(device):
    x, mean = torch.randn(4, 4, device=device, requires_grad=True), torch.zeros(4, device=device)
    with audit() as report:
        product = x @ x
        assert report.checked == 1
        F.batch_norm(torch.ones_like(x), mean, mean + 1, training=True, momentum=0.5)
        product.prod().backward()
    assert mean.tolist() == [0.5] * 4
    assert report.unseen == {"ProdBackward0, since torch would compute it in another way": 1}


@pytest.mark.parametrize("order", [1, -1], ids=["inside", "outside"])
def test_another_mode_sees_no_rerun(order):
    x, counter = torch.ones(4, 4), FlopCounterMode(display=False)
    outer, innermost = [audit(), counter][::order]
    with outer, innermost:
        x @ x
    assert counter.get_total_flops() == 2 * 4**3


def test_a_mode_that_decomposes_causes_no_finding():
    x = torch.randn(1000, requires_grad=True)
    with FlopCounterMode(display=False), audit() as report:
        F.silu(x).square().sum().backward()
    assert report.findings == []


def test_a_tracer_records_no_rerun():
    x = torch.randn(4)
    with audit():
        assert torch.equal(torch.func.linearize(torch.sin, x)[1](torch.ones(4)), x.cos())


@pytest.mark.parametrize("write", [lambda x: torch._foreach_mul_([x], 2), lambda x: x.reshape(2, 2).mul_(2)])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_autograd_counts_the_same_writes(device, write, grad_mode):
    plain, audited = (torch.ones(4, device=device) for _ in range(2))
    with grad_mode():
        write(plain)
        with audit():
            write(audited)
    assert audited._version == plain._version > 0


def test_the_users_own_error_is_raised_and_not_listed():
    with audit() as report, pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert not report.unseen


def test_torch_is_left_as_it_was_when_the_last_of_two_threads_ends():
    def state():
        return (
            torch._C._dispatch_dump("aten::matmul"),
            torch.autograd._engine_run_backward,
            torch.autocast.__enter__,
            torch.is_anomaly_enabled(),
        )

    def other():
        with audit():
            has_begun.set()
            may_end.wait()

    before, has_begun, may_end = state(), threading.Event(), threading.Event()
    (thread := threading.Thread(target=other)).start()
    has_begun.wait()
    x = torch.randn(24, 24)
    expected = torch.linalg.svdvals(x)  # this thread has no audit yet
    with audit():
        may_end.set()
        thread.join()
        assert torch.equal(torch.linalg.svdvals(x), expected)
        assert torch.is_anomaly_enabled()
    assert state() == before
