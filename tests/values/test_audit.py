"""The audit finds what changes, and changes nothing itself."""

import copy
import inspect
import random
from itertools import count
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import cute_vsum
from cute_vsum import audit
from cute_vsum.auditing import remedies
from cute_vsum.auditing.replay import Call
from tests.processes import LOOPBACK, run_python

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="it needs torch 2.9")

CALLS = count()
GENERATORS = {"default": None, "its own": torch.Generator()}


@torch.library.custom_op("test_audit::drift", mutates_args=())
def drift(x: Tensor, drifts: bool) -> Tensor:
    """Its derivative always drifts."""
    return x * (1 + 2.0**-10 * (next(CALLS) % 2) * drifts)


drift.register_fake(lambda x, drifts: torch.empty_like(x))
drift.register_autograd(derivative := lambda ctx, gradient: (drift(gradient, True), None))


@torch.library.custom_op("test_audit::drift_", mutates_args=["x"])
def drift_(x: Tensor) -> None:
    x += next(CALLS) % 2


@torch.library.custom_op("test_audit::half_written", mutates_args=())
def half_written(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    if not torch.are_deterministic_algorithms_enabled():
        out.fill_(next(CALLS))  # as the allocator might leave it
    out[::2] = x[::2]
    return out


@torch.library.custom_op("test_audit::noise", mutates_args=())
def noise(x: Tensor, source: str) -> Tensor:
    return x + (random.random() if source == "python" else torch.rand((), generator=GENERATORS[source]))


@torch.library.custom_op("test_audit::once", mutates_args=())
def once(x: Tensor, address: int) -> Tensor:
    if x.data_ptr() != address:
        raise KeyError("not registered")
    return x + 1


def here():
    return inspect.currentframe().f_back.f_lineno


def test_a_change_is_found_with_its_line_count_and_size(device):
    x = torch.ones(4, device=device)
    with audit() as report:
        for drifts in (True, False, True):
            _, line = drift(x, drifts), here()
        x.sin()
    (finding,) = report.findings
    assert (finding.operator, finding.file, finding.line) == ("test_audit.drift", __file__, line)
    assert (finding.calls, finding.changed, finding.is_backward, report.checked) == (3, 2, False, 4)
    assert finding.difference == pytest.approx(2.0**-10, rel=1e-2)
    for words in (f"{__file__}:{line}", "2 of 3 calls", "9.8e-04", remedies.CUSTOM, "proves nothing"):
        assert words in str(report)


@pytest.mark.parametrize("is_double", [False, True])
def test_a_backward_operator_has_the_line_of_its_forward(device, is_double):
    x = torch.ones(4, device=device, requires_grad=True)
    with audit() as report:
        y, line = drift(x, False), here()
        (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=is_double)
        if is_double:
            gradient.sum().backward()
    lines = [line, *[derivative.__code__.co_firstlineno] * is_double]  # which is the second one's forward
    assert {(own.file, own.line, own.is_backward) for own in report.findings} == {
        (__file__, own, True) for own in lines
    }


def test_a_checkpoints_second_forward_keeps_its_line(device):
    x = torch.ones(4, device=device, requires_grad=True)
    with audit() as report:
        block, line = lambda x: drift(x.detach(), True).sin() * x, here()
        checkpoint(block, x, use_reentrant=False).sum().backward()
    assert [(own.line, own.is_backward, own.calls) for own in report.findings] == [(line, False, 2)]


def test_backward_through_a_reentrant_checkpoint_keeps_its_line(device):
    x = torch.ones(4, device=device, requires_grad=True)
    with audit() as report:
        block, line = lambda x: drift(x, False), here()
        checkpoint(block, x, use_reentrant=True).sum().backward()
    assert [(own.line, own.is_backward) for own in report.findings] == [(line, True)]


def test_a_write_takes_effect_once_and_is_compared(device):
    base = torch.zeros(1000, device=device)
    x = base[601:609:2]
    with audit() as report:
        x.add_(1).add_(x)
        torch.mul(x, 2, out=x)
        torch._foreach_add_([x, base[:2]], 1)
    assert (x.tolist(), base.sum().item(), report.findings) == ([5] * 4, 22, [])
    with audit() as report:
        drift_(x)
    assert [own.operator for own in report.findings] == ["test_audit.drift_"]
    assert x.tolist() in ([5] * 4, [6] * 4)


def train(device):
    torch.manual_seed(1)
    layers = (
        nn.Linear(8, 16),
        nn.BatchNorm1d(16),
        nn.Dropout(),
        nn.RReLU(),
        nn.LayerNorm(16),
        nn.Linear(16, 3),
    )
    model = nn.Sequential(*layers).to(device)
    optimizer, own = torch.optim.AdamW(model.parameters()), torch.Generator(device).manual_seed(2)
    for _ in range(2):
        x = torch.randn(32, 8, device=device, generator=own)
        loss = F.cross_entropy(model(x), torch.randint(3, (32,), device=device))
        (loss + cute_vsum.mean(model[0].weight)).backward()
        optimizer.step()
    return [
        *model.state_dict().values(),
        torch.rand(3, device=device),
        own.get_state(),
        torch.get_rng_state(),
    ]


def test_training_is_as_without_it(device):
    with audit() as report:
        audited = train(device)
    assert all(map(torch.equal, audited, train(device)))
    assert report.findings == []
    assert report.checked > 50
    assert all("random" in what for what in report.unseen)
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize("source", ["python", *GENERATORS])
def test_a_custom_operator_draws_its_random_numbers_once(device, source):
    def draw():
        torch.manual_seed(0), random.seed(0), GENERATORS["its own"].manual_seed(0)
        return [noise(torch.zeros((), device=device), source).item() for _ in range(2)]

    with audit() as report:
        assert draw() == (expected := draw())
    assert (draw(), report.findings) == (expected, [])
    assert report.unseen["test_audit.noise, since it draws random numbers"] == 4


def test_uninitialized_memory_is_no_finding(device):
    x, tokens = torch.ones(1000, device=device), torch.zeros(9, 3, dtype=torch.int64, device=device)
    with audit() as report:
        (
            torch.empty(1000, device=device).sin(),
            x.new_empty(5).resize_(900),
            half_written(x),
            half_written(x.int()),
        )
        F.embedding_bag(tokens, x.view(10, 100)), x / 0 * 0
    assert report.findings == []
    assert not torch.are_deterministic_algorithms_enabled()


def test_odd_tensors(device):
    x = torch.ones(3, 3, device=device)
    with audit() as report, torch.inference_mode():
        assert (x.to_sparse() * 2).to_dense().sum() == 18
        assert (x.cfloat().conj() @ x.cfloat()).real.sum() == 27
        assert x[:1].expand(5, 3).bool().any(0).all()
        assert x[:0].sum() == 0
        assert (torch.ones(3, device="meta") + 1).shape == (3,)
        assert torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged).mul(2).values().sum() == 24
    with audit() as others:
        assert torch.func.jvp(lambda own: own * x, (x,), (x,))[1].sum() == 9
        assert copy.deepcopy(nn.Parameter(x)).data.sum() == 9
        assert torch.quantize_per_tensor(x.cpu(), 0.5, 0, torch.qint8).relu().dequantize().sum() == 9
        with FakeTensorMode():
            assert (torch.ones(3) + 1).shape == (3,)
    assert (report.findings + others.findings, report.unseen + others.unseen) == ([], {})


def test_a_kernel_that_asks_whether_a_gradient_is_wanted():
    dense = torch.ones(3, 2, requires_grad=True)
    with audit() as report:
        torch.sparse.mm(torch.eye(3).to_sparse_csr(), dense, "amax").sum().backward()
    assert (report.findings, report.unseen) == ([], {})


def test_arguments_too_large_to_copy_are_only_noted(device, monkeypatch):
    monkeypatch.setattr(Call, "copied", Mock(side_effect=torch.OutOfMemoryError))
    x = torch.ones(3, device=device)
    with audit() as report:
        y = x + 1
    assert y.tolist() == [2] * 3
    assert report.unseen == {"aten.add, since its arguments are too large to copy": 1}


def test_a_rerun_that_raises_is_only_noted(device):
    x = torch.ones(3, device=device)
    with audit() as report:
        assert once(x, x.data_ptr()).tolist() == [2] * 3
        with pytest.raises(KeyError):
            once(x, 0)
    assert report.unseen == {"test_audit.once, since a rerun raised KeyError": 1}


def test_what_is_known_not_to_repeat_has_its_remedy(device, monkeypatch):
    monkeypatch.setattr(remedies, "DEVICE", device.type)
    x = torch.ones(2, 3, 4, 4, device=device, requires_grad=True)
    index = torch.zeros(2, dtype=torch.int64, device=device)
    with audit() as report:
        x.long().index_add(0, index, x.long())
        parts = x.index_add(0, index, x), F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 3)
        bags = [F.embedding_bag(index[None], x.flatten(1), mode=mode) for mode in ("max", "sum")]
        sum(part.sum() for part in (*parts, *bags)).backward()
    assert {own.operator: own.remedy for own in report.findings} == {
        "aten.index_add": remedies.OVERRIDE,
        "aten._adaptive_avg_pool2d_backward": remedies.OVERRIDE,
        "aten._embedding_bag_backward": remedies.OVERRIDE,
        "aten.adaptive_max_pool2d_backward": remedies.NO_KERNEL,
    }
    assert "known not to repeat" in str(report)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with audit() as report:
            x.index_add(0, index, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert report.findings == []


def test_collectives_run_once():
    script = """
import torch, torch.distributed as dist, cute_vsum
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

@torch.library.custom_op("own::exchange", mutates_args=["x"])
def exchange(x: torch.Tensor, is_functional: bool) -> None:
    if is_functional:
        own = torch.ops._c10d_functional
        own.wait_tensor(own.all_reduce(x, "sum", dist.group.WORLD.group_name))
    else:
        dist.all_reduce(x)

x = distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (1,)), [Shard(0)])
count = dist.group.WORLD._get_sequence_number_for_group
with cute_vsum.audit() as report:
    assert (x * x).to_local().sum() == 16
    before, y = count(), torch.ones(3)
    dist.all_reduce(y), exchange(y, False), exchange(y, True)
assert (count() - before, sum(report.unseen.values()), report.findings) == (3, 3, []), report
dist.destroy_process_group()
print(report)
"""
    assert "own.exchange, since it is a collective" in run_python("-c", script, **LOOPBACK)


def test_compiled_code_runs_compiled_and_is_named(device):
    compiled, line = torch.compile(lambda x: drift(x.sin(), True).cos(), fullgraph=True), here()
    x = torch.ones(4, device=device)
    with audit() as report:
        compiled(x)
    assert [own.line for own in report.findings] == [line]
    assert f"compiled kernels at {__file__}:{line}" in str(report)
    assert report.checked == 1


@pytest.mark.gpu
def test_real_atomics_and_their_remedies():
    x, index = torch.randn(2**20, device="cuda"), torch.randint(4, (2**20,), device="cuda")
    query = torch.randn(2, 4, 2048, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def findings():
        with audit() as report:
            x.new_zeros(4).index_add_(0, index, x)
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
                F.scaled_dot_product_attention(query, query, query).square().sum().backward()
        return report.findings

    added, attention = findings()
    assert (added.changed, added.remedy, attention.remedy) == (1, remedies.OVERRIDE, remedies.ATTENTION)
    assert (attention.file, attention.line, attention.is_backward) == (__file__, added.line + 2, True)
    with cute_vsum.override() as switch:
        assert [own.operator for own in findings()] == [attention.operator]
    switch.uninstall()


@pytest.mark.parametrize(("runs", "error"), [(1, ValueError), (2.0, TypeError), (True, TypeError)])
def test_bad_runs(runs, error):
    with pytest.raises(error, match="runs must be"), audit(runs=runs):
        pass
