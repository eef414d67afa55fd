"""torch.compile, torch.export and tensors without data."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from cute_vsum import ExactSum, reduce, reduce_all
from tests.oracle import small_integers


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(x):
    return (
        reduce(reduce(x * 2, dim=-1, transform="square"))
        + reduce(x > 0)
        + reduce_all([x, x[0]], transform="abs")
    )


def torch_step(x):
    return (x * 2).square().sum() + (x > 0).sum() + x.abs().sum() + x[0].abs().sum()


def test_one_graph_serves_every_shape(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for shape in ((3, 5), (7, 4), (20, 33)):
        x = small_integers(*shape).to(device).requires_grad_()
        ours, theirs = compiled(x), torch_step(x)
        assert ours.item() == theirs.item()
        assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in (ours, theirs)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_with_and_without_out(device, mode):
    @torch.compile(fullgraph=True, dynamic=True, mode=mode)
    def both(x, out):
        return reduce(x + 1, out), reduce(x, dim=0), reduce_all([x, x])

    out = torch.empty(1, device=device)
    torch._dynamo.mark_static_address(out)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for value, rows in enumerate([300, 300, 300, 300, 500, 500, 500]):
        written, columns, twice = both(torch.full((rows, 1000), float(value), device=device), out)
        assert written is out
        assert out.item() == rows * 1000 * (value + 1)
        assert columns.tolist() == [rows * value] * 1000
        assert twice.item() == rows * 2000 * value
    if device.type == "cuda":
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_reload(device, strict):
    class Step(torch.nn.Module):
        def forward(self, x):
            return step(x)

    shapes = {"x": {0: torch.export.Dim("rows", min=2)}}
    program = torch.export.export(
        Step(), (small_integers(3, 5).to(device),), dynamic_shapes=shapes, strict=strict
    )
    assert "cute_vsum.reduce.default" in str(program.graph)
    torch.export.save(program, file := io.BytesIO())
    x = small_integers(9, 5).to(device)
    assert torch.export.load(file).module()(x).item() == torch_step(x).item()


def test_fake_and_meta_tensors(device):
    with FakeTensorMode():
        fake = reduce(torch.empty(4, 5, dtype=torch.bool, device=device), dim=0)
    assert (fake.shape, fake.dtype, fake.device.type) == ((5,), torch.int64, device.type)
    meta, out = torch.empty(4, 5, device="meta"), torch.empty(1, device="meta")
    assert reduce(meta, dim=1, keepdim=True).shape == (4, 1)
    assert reduce(meta, out) is reduce_all([meta, meta], out) is out


@pytest.mark.parametrize(("dim", "transform"), [(None, None), ([0], "square"), ([-1, 0], "abs")])
def test_opcheck(device, dim, transform):
    x = torch.randn(4, 6, device=device).t().requires_grad_()
    operators = torch.ops.cute_vsum
    for operator, arguments in (
        (operators.reduce.default, (x, dim, False, torch.float64, "high", "auto", transform)),
        (operators.reduce_all.default, ([x, x.detach()[1:]], torch.float32, "exact", transform)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_schemas_that_exported_programs_store():
    assert [
        str(op.default._schema) for op in (torch.ops.cute_vsum.reduce, torch.ops.cute_vsum.reduce_all)
    ] == [
        "cute_vsum::reduce(Tensor tensor, int[]? dim, bool keepdim, ScalarType dtype, str precision, "
        "str strategy, str? transform) -> Tensor",
        "cute_vsum::reduce_all(Tensor[] tensors, ScalarType dtype, str precision, str? transform) -> Tensor",
    ]


def test_plain_calls_skip_the_dispatcher(device):
    x = torch.ones(5, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert reduce(x).item() == 5
    assert not [event for event in profile.events() if event.name.startswith(("cute_vsum", "_Reduce"))]


def test_an_exact_sum_runs_between_graphs(device):
    total = ExactSum(device)

    @torch.compile(backend="aot_eager")
    def record(x):
        return total.add(x * 2).result() + 1

    assert [record(torch.ones(5, device=device)).item() for _ in range(3)] == [11, 21, 31]


def test_a_traced_dim_and_a_strided_out(device):
    compiled = torch.compile(reduce, backend="aot_eager", fullgraph=True, dynamic=True)
    x = small_integers(4, 4, 4).to(device)
    for dim in range(3):
        out = x.new_zeros(4, 8)[:, ::2].t()
        assert compiled(x, out, dim=dim) is out
        assert torch.equal(out, x.sum(dim))


def test_a_tracer_sees_a_call_that_has_run_before(device):
    x = torch.ones(4, 6, device=device)
    assert reduce(x).item() == 24
    for _ in range(2):
        traced = torch.jit.trace(lambda x: reduce(x), x)
        assert "Reduce" in str(traced.graph)
        assert traced(2 * x).item() == 48
        graph = make_fx(lambda x: reduce(x))(x)
        assert "cute_vsum.reduce" in graph.code
        assert graph(2 * x).item() == 48
