"""torch.compile, torch.export and tensors without data."""

import io
import warnings
from functools import partial
from itertools import product

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import cute_vsum
from cute_vsum import ExactSum, mean, norm, reduce, reduce_all
from tests.oracle import small_integers
from tests.processes import ROOT


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(x):
    sums = reduce(reduce(x * 2, dim=-1, transform="square")) + reduce(x > 0)
    return sums + reduce_all([x, x[0]], transform="abs") + reduce(x, weights=x[0], where=x > 0)


def torch_step(x):
    sums = (x * 2).square().sum() + (x > 0).sum()
    return sums + x.abs().sum() + x[0].abs().sum() + (x * x[0] * (x > 0)).sum()


def averages(x):
    means = (
        mean(x, dim=0, where=x > -3, empty=0).sum() + mean(x, weights=x[0].abs(), ignore_nan=True) + mean(x)
    )
    return means + norm(x, dim=1).sum() + norm([x, x[0]]) + norm([x, x[0]], ord=1, each=True)[1]


def test_one_graph_serves_every_shape(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for shape in ((3, 5), (7, 4), (20, 33)):
        x = small_integers(*shape).to(device).requires_grad_()
        ours, theirs = compiled(x), torch_step(x)
        assert ours.item() == theirs.item()
        assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in (ours, theirs)))
    assert counter.frame_count == 1


def test_means_and_norms_compile_and_export_with_their_gradients(device):
    class Averages(torch.nn.Module):
        def forward(self, x):
            return averages(x)

    counter, shapes = CompileCounterWithBackend("inductor"), {"x": {0: torch.export.Dim("rows", min=2)}}
    program = torch.export.export(
        Averages(), (small_integers(3, 5).to(device).double(),), dynamic_shapes=shapes
    )
    torch.export.save(program, file := io.BytesIO())
    compiled = torch.compile(averages, backend=counter, fullgraph=True, dynamic=True)
    for function, rows in product((compiled, torch.export.load(file).module()), (3, 7, 20)):
        x = small_integers(rows, 5).to(device).double().requires_grad_()
        results = [(y := f(x), *torch.autograd.grad(y, x)) for f in (function, averages)]
        torch.testing.assert_close(*results, rtol=1e-13, atol=1e-13)
    assert counter.frame_count == 1


def test_opens_a_program_that_the_first_release_exported():
    """It calls both of that release's operators. It must never be written again."""
    x = small_integers(9, 5)
    program = torch.export.load(ROOT / "tests/data/exported_v1.pt2")
    assert torch.equal(program.module()(x), x.square().sum(1) + x.sum() + x[0].sum())


def test_opens_a_program_that_the_second_release_exported():
    """It calls all eight of that release's operators. It must never be written again."""
    x, weights, index = small_integers(9, 4), torch.tensor([1.0, 2, 1, 4]), torch.arange(9) % 2
    program = torch.export.load(ROOT / "tests/data/exported_0_2.pt2")
    assert len({node.target for node in program.graph.nodes if "cute_vsum" in str(node.target)}) == 8
    counted, sums = (x > 0) * weights, torch.zeros(3, 4).index_add_(0, index, x)
    expected = (
        x.abs().sum(1),
        x.square().sum() + weights.square().sum(),
        ((x * counted).sum(0) / counted.sum(0)).nan_to_num(-1),
        torch.stack([x.square().sum(), weights.square().sum()]).double().sqrt().float(),
        sums / torch.tensor([[5], [4], [1]]),
        sums * weights,
        ((x.square() * weights).sum() + (x[0].square() * weights).sum()).double(),
    )
    results = program.module()(x, weights, index, torch.zeros(71, dtype=torch.int64))
    torch.testing.assert_close(tuple(results), expected, rtol=0, atol=0)


def test_opens_a_program_that_the_third_release_exported():
    """It has a formula, a gather, offsets, the statistics and a list. It must never be written again."""
    x, weights, index = small_integers(9, 4), torch.tensor([1.0, 2, 1, 4]), torch.arange(9) % 2
    rows, wide = torch.tensor([7, 0, 3, 3, 8, 1, 0, 5, 5]), x.double()
    expected = (
        ((wide - weights) ** 2 * 0.5).mean(1),
        torch.zeros(3, 4).index_add_(0, index, x[rows] * weights),
        torch.stack([x[:3].sum(0), x[3:7].sum(0)]),
        wide.var(0, correction=0),
        wide.std(),
        wide.logsumexp(1),
        torch.stack([wide.norm(), weights.double().norm()]),
    )
    results = torch.export.load(ROOT / "tests/data/exported_0_3.pt2").module()(x, weights, index, rows)
    torch.testing.assert_close(list(results), [own.float() for own in expected], rtol=2**-22, atol=0)


def test_opens_a_program_with_scalars_that_the_third_release_exported():
    """It is the mean of `a * len(x) + 0.5` where `x > 0`, or else -1. It must never be written again."""
    program = torch.export.load(ROOT / "tests/data/exported_0_3_scalars.pt2").module()
    assert [program(torch.tensor(own)).item() for own in ([1.0, -2, 3], [-1.0, -2])] == [6.5, -1]


def test_the_stored_form_of_a_reduction():
    """Exported programs hold such texts, so each must keep its meaning."""
    x, index = torch.tensor([3.0, -4, 12]), torch.tensor([0, 0, 1])
    text = (
        "(1, ('tensor', 'where'), ('where', ('square', ('abs', 0)), 1), ((0,), 'index', 'skipped', False, "
        "False, 'grouped'), False, 'root', 'exact', 'auto', 'float64')"
    )
    assert torch.ops.cute_vsum.reduction(text, [x, x < 9, index], [], [], 2)[0].tolist() == [5, 0]
    text = (
        "(1, ('tensor', 'rows'), ('gather', ('formula', 1, 1, (('mul', 0, -1), ('abs', 1))), -1, 1, "
        "'wrapped', (0,)), ((0,), 'index', 'skipped', False, False, 'grouped'), False, 'mean', "
        "'high', 'auto', 'float32')"
    )
    assert torch.ops.cute_vsum.reduction(text, [x, index + 1, index], [], [2, -1], 3)[0].tolist() == [
        8,
        24,
        -1,
    ]
    with pytest.raises(ValueError, match=r"format version 2, .* upgrade cute_vsum"):
        torch.ops.cute_vsum.reduction("(2, 'anything')", [x], [], [], None)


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


def scaled_variance(x, k):
    return reduce(x, transform=lambda a: a * a * k) + cute_vsum.var(x, correction=k)


def test_cuda_graphs_keep_no_changing_number(device):
    compiled = torch.compile(scaled_variance, fullgraph=True, mode="reduce-overhead")
    for k in (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5):
        x = torch.tensor([-1.0, 1, -1, 1], device=device, requires_grad=True)
        (total := compiled(x, k)).backward()
        assert total.item() == pytest.approx(4 * k + 4 / (4 - k), rel=2**-22)
        torch.testing.assert_close(x.grad, x.detach() * (2 * k + 2 / (4 - k)))


def test_a_vectorized_jacobian_takes_a_changing_number(device):
    def sines(x, k):
        return reduce(x, dim=0, transform=lambda a: (a * k).sin())

    x = torch.arange(6, dtype=torch.float64, device=device)
    compiled = torch.compile(sines, fullgraph=True, backend="aot_eager")
    for k in (0.5, 1.5, 2.5):
        found = torch.autograd.functional.jacobian(lambda x, k=k: compiled(x, k), x, vectorize=True)
        torch.testing.assert_close(found, k * (x * k).cos())


def test_every_call_with_scalars_is_marked_as_unsafe_for_cuda_graphs():
    def compiler(graph, _):
        calls.extend(own for own in graph.graph.nodes if "reduction" in str(own.target))
        return make_boxed_func(graph)

    calls, x = [], torch.randn(4, requires_grad=True)
    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    torch.compiler.reset()
    torch.compile(scaled_variance, backend=backend, dynamic=True)(x, 0.5).backward()
    with_scalars = [own for own in calls if own.args[2]]
    assert len(with_scalars) == 3  # the transform has a backward kernel
    assert [own for own in calls if torch.Tag.cudagraph_unsafe in own.target.tags] == with_scalars


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_reload(device, strict):
    class Step(torch.nn.Module):
        def forward(self, x):
            return step(x)

    shapes = {"x": {0: torch.export.Dim("rows", min=2)}}
    program = torch.export.export(
        Step(), (small_integers(3, 5).to(device),), dynamic_shapes=shapes, strict=strict
    )
    assert "cute_vsum.reduction.default" in str(program.graph)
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
    weights = torch.rand(4, device=device).add_(1).requires_grad_()
    operators, mean_options = torch.ops.cute_vsum, ("high", "auto", None, False, "mean", 0.0)
    for operator, arguments in (
        (operators.reduce.default, (x, dim, False, torch.float64, "high", "auto", transform)),
        (operators.reduce_all.default, ([x, x.detach()[1:]], torch.float32, "exact", transform)),
        (operators.reduce_terms.default, (x, weights, x > -1, dim, True, x.dtype, *mean_options)),
        (operators.reduce_list.default, ([x, x.detach()[1:]], x.dtype, "high", "square", "root", bool(dim))),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_schemas_that_exported_programs_store():
    names = "reduce", "reduce_all", "reduce_terms", "reduce_list", "reduce_groups", "sort_index"
    names += "add_to_state", "round_state", "reduction", "uncaptured_reduction"
    assert [str(getattr(torch.ops.cute_vsum, name).default._schema) for name in names] == [
        "cute_vsum::reduce(Tensor tensor, int[]? dim, bool keepdim, ScalarType dtype, str precision, "
        "str strategy, str? transform) -> Tensor",
        "cute_vsum::reduce_all(Tensor[] tensors, ScalarType dtype, str precision, str? transform) -> Tensor",
        "cute_vsum::reduce_terms(Tensor tensor, Tensor? weights, Tensor? where, int[]? dim, bool keepdim, "
        "ScalarType dtype, str precision, str strategy, str? transform, bool ignore_nan, str sink, "
        "float? empty) -> (Tensor, Tensor)",
        "cute_vsum::reduce_list(Tensor[] tensors, ScalarType dtype, str precision, str? transform, str sink, "
        "bool each) -> (Tensor, Tensor)",
        "cute_vsum::reduce_groups(Tensor tensor, Tensor? weights, Tensor? where, Tensor labels, "
        "SymInt? size, Tensor? order, Tensor? offsets, int dim, ScalarType dtype, str precision, "
        "str? transform, bool ignore_nan, str sink, float? empty) -> (Tensor, Tensor)",
        "cute_vsum::sort_index(Tensor index, SymInt size) -> (Tensor, Tensor)",
        "cute_vsum::add_to_state(Tensor state, Tensor[] tensors, Tensor? weights, Tensor? where, "
        "str? transform, bool ignore_nan) -> Tensor",
        "cute_vsum::round_state(Tensor state, ScalarType dtype) -> Tensor",
        "cute_vsum::reduction(str reduction, Tensor[] tensors, Tensor[] scalars, float[] numbers, "
        "SymInt? size) -> Tensor[]",
        "cute_vsum::uncaptured_reduction(str reduction, Tensor[] tensors, Tensor[] scalars, float[] numbers, "
        "SymInt? size) -> Tensor[]",
    ]


def test_plain_calls_skip_the_dispatcher(device):
    x = torch.ones(5, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert reduce(x).item() == 5
    assert not [event for event in profile.events() if event.name.startswith(("cute_vsum", "Sum"))]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_exact_sum_stays_in_the_graph(device, backend):
    total, squares = ExactSum(device), ExactSum(device)

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def record(x, scale):
        y = x * scale
        squares.reset().add(y, x, transform="square", where=x > 0, weights=x, ignore_nan=True)
        return total.add(y, x[:1]).result() + 1, squares.result(torch.float32), y.sum()

    scale = torch.tensor(2.0, device=device, requires_grad=True)
    for count, expected in ((5, 12), (3, 19), (4, 28)):
        running, latest, loss = record(torch.ones(count, device=device), scale)
        assert (running.item(), running.requires_grad, latest.item()) == (expected, False, 5 * count)
        assert torch.autograd.grad(loss, scale)[0].item() == count
    assert total.result().item() == 27


def test_clipping_compiles(device):
    parameters = [torch.zeros(2, device=device, requires_grad=True) for _ in range(2)]
    for parameter, values in zip(parameters, ([3.0, 4], [0.0, 12]), strict=True):
        parameter.grad = torch.tensor(values, device=device)
    clip = torch.compile(
        lambda: cute_vsum.clip_grad_norm_(parameters, 6.5), backend="aot_eager", fullgraph=True
    )
    assert clip().item() == 13
    assert parameters[0].grad.tolist() == pytest.approx([1.5, 2], rel=2**-22)


def test_clipping_by_the_largest_magnitude_compiles(device):
    parameter = torch.zeros(2, device=device, requires_grad=True)
    parameter.grad = torch.tensor([3.0, -4], device=device)
    is_whole = torch.__version__ >= "2.11"  # before, torch's own norm breaks the graph
    clip = torch.compile(cute_vsum.clip_grad_norm_, backend="aot_eager", fullgraph=is_whole)
    assert clip([parameter], 2, "inf").item() == 4
    assert parameter.grad.tolist() == pytest.approx([1.5, -2], rel=2**-20)


@pytest.mark.parametrize("way", ["compile", "export", "strict export"])
def test_a_correction_and_an_empty_mean_follow_a_size(device, tmp_path, way):
    class Statistics(torch.nn.Module):
        def forward(self, x):
            empty = cute_vsum.mean(x, where=x < 0, empty=x.shape[0], transform=lambda a: 2 * a)
            return cute_vsum.var(x, correction=x.shape[0] / 2), empty

    if way == "compile":
        traced = torch.compile(Statistics(), fullgraph=True, dynamic=True, backend=cute_vsum.backend)
    else:
        example, shapes = (torch.ones(4, device=device),), [{0: torch.export.Dim.AUTO}]
        program = torch.export.export(Statistics(), example, dynamic_shapes=shapes, strict=way != "export")
        torch.export.save(program, tmp_path / "statistics.pt2")
        traced = torch.export.load(tmp_path / "statistics.pt2").module()
    for count in (4, 8, 9):
        found = traced(torch.arange(float(count), device=device))
        assert [own.item() for own in found] == pytest.approx([(count**2 - 1) / 6, count], rel=2**-23)


def test_any_iterable_compiles(device):
    def total(x):
        return (
            reduce_all(map(torch.abs, [x, x])) + norm({"a": x}.values(), ord=1) + reduce_all(t for t in [x])
        )

    assert (
        torch.compile(total, backend="aot_eager", fullgraph=True)(-torch.ones(3, device=device)).item() == 6
    )


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_traced_backward(device, compiled_autograd):
    x = torch.ones(3, device=device, requires_grad=True)
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        torch.compile(lambda loss: loss.backward(), backend="eager")(
            reduce(x, transform="square") + reduce_all([x])
        )
    assert x.grad.tolist() == [3, 3, 3]


def test_the_divisors_of_an_integer_mean_are_written(device):
    for rows in (2, 3, 4, 4, 4):
        x = torch.ones(rows, 3, dtype=torch.int32, device=device)
        options = [1], False, torch.float32, "high", "auto", None, True, "mean", None
        means, divisors = torch.ops.cute_vsum.reduce_terms(x, None, None, *options)
        assert (means.tolist(), divisors.tolist()) == ([1] * rows, [3] * rows)


def test_a_traced_dim_and_a_strided_out(device):
    compiled = torch.compile(reduce, backend="aot_eager", fullgraph=True, dynamic=True)
    x = small_integers(4, 4, 4).to(device)
    for dim in range(3):
        out = x.new_zeros(4, 8)[:, ::2].t()
        assert compiled(x, out, dim=dim) is out
        assert torch.equal(out, x.sum(dim))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has dropped torch.jit.trace")
def test_a_jit_trace_can_be_saved(device):
    x = small_integers(3, 5).to(device)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(step, x), file := io.BytesIO())
        file.seek(0)
        assert torch.jit.load(file)(2 * x).item() == torch_step(2 * x).item()


def test_symbolic_trace_is_refused_with_a_way_that_works(device):
    def total(x):
        return cute_vsum.reduce(x, dim=0) + cute_vsum.norm([x, x], ord=1)

    with pytest.raises(TypeError, match=r"use torch.fx.Tracer\(autowrap_modules=\(cute_vsum,\)\)"):
        torch.fx.symbolic_trace(total)
    graph = torch.fx.Tracer(autowrap_modules=(cute_vsum,)).trace(total)
    assert torch.fx.GraphModule({}, graph)(torch.ones(3, device=device)).item() == 9


@pytest.mark.parametrize("function", [partial(reduce, transform="square"), norm], ids=["squares", "norm"])
def test_forward_mode_inside_a_whole_graph(device, function):
    def tangent(x):
        return torch.func.jvp(function, (x,), (x,))[1]

    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor([3.0, 4], device=device)).item() == (5 if function is norm else 50)


def test_sizes_that_depend_on_data(device):
    def dot(x, weights):
        return reduce(x[x > 0], weights=weights[weights > 0])

    x = torch.tensor([1.0, -2, 3, 4], device=device, requires_grad=True)
    weights = torch.tensor([5.0, 6, 7, -8], device=device, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        total = torch.compile(dot, backend="aot_eager", fullgraph=True)(x, weights)
    assert total.item() == 51
    assert [gradient.tolist() for gradient in torch.autograd.grad(total, (x, weights))] == [
        [5, 0, 6, 7],
        [1, 3, 4, 0],
    ]


def test_an_operand_that_broadcasts_to_rows_chosen_by_data(device):
    x, weights = torch.ones(6, 4, device=device, requires_grad=True), torch.arange(4.0, device=device)
    chosen = torch.compile(
        lambda x, rows: reduce(x[rows], weights=weights), backend="aot_eager", fullgraph=True
    )
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        chosen(x, torch.arange(6, device=device) < 2).backward()
    assert x.grad.sum(0).tolist() == [0, 2, 4, 6]


def test_a_symbolic_size_as_the_mean_of_nothing(device):
    class Mean(torch.nn.Module):
        def forward(self, x):
            return mean(x, where=x > 1, empty=x.shape[0])

    x = torch.ones(5, device=device)
    program = torch.export.export(Mean(), (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=False)
    assert program.module()(x).item() == 5


def test_an_exported_program_compiles_whole(device):
    class Total(torch.nn.Module):
        def forward(self, x):
            return reduce(x)

    x = torch.arange(5.0, device=device)
    module = torch.export.export(Total(), (x,)).module()
    assert torch.compile(module, fullgraph=True, backend="aot_eager")(x).item() == 10
