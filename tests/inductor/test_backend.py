"""The compile backend against eager torch. Small integers make both exact."""

import functools
import random
import re
import tomllib
from collections import Counter
from importlib import metadata

import pytest
import torch
import torch.nn.functional as F

import cute_vsum
from cute_vsum.inductor import scatters, sums
from cute_vsum.overriding.operators import ATOMIC_ONLY
from cute_vsum.runtime import kept_sorts
from tests.oracle import small_integers
from tests.processes import ROOT
from tests.resamplings import DRAWS, gradients

NODES, EDGES, WIDTH = 7, 30, 16


def inputs_on(device, nodes=NODES, edges=EDGES, dtype=torch.float32):
    torch.manual_seed(0)
    x, e = (
        small_integers(rows, WIDTH).clamp(-4, 4).to(device, dtype).requires_grad_() for rows in (nodes, edges)
    )
    return x, e, torch.randint(nodes, (2, edges)).to(device)


def step(function, x, e, edges):
    result = function(x, e, edges)
    upstream = torch.arange(result.numel(), device=x.device).view(result.shape) % 3
    return result.detach(), torch.autograd.grad(
        result, (x, e), upstream.to(result.dtype), materialize_grads=True
    )


def spread(index, like):
    return index.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def added(messages, edges, x):
    return x.new_zeros(len(x), *messages.shape[1:]).scatter_add_(0, spread(edges[1], messages), messages)


class Leftovers:
    """The sums by index that our pass leaves to Inductor."""

    def __init__(self, monkeypatch):
        self.nodes, run = [], sums.replace_sums

        def run_and_look(graph, *options):
            run(graph, *options)
            self.nodes += [node for node in graph.nodes if scatters.is_sum_by_index(node)]

        monkeypatch.setattr(sums, "replace_sums", run_and_look)


def calls_of(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return Counter(event.name for event in profile.events())


# Each with what the log must say of its forward sum.
CASES = {
    "gather": (lambda x, e, i: added(x.index_select(0, i[0]), i, x), "the gather of \\w+$"),
    "weights": (lambda x, e, i: added(e[:, :1] * x[i[0]], i, x), "the gather of \\w+, its weights$"),
    "heads": (
        lambda x, e, i: added(x.view(-1, 2, 8)[i[0]] * e[:, :2, None], i, x),
        "the gather of \\w+, its weights$",
    ),
    "two gathers": (lambda x, e, i: added(x[i[0]] * x[i[1]], i, x), "gather .* gather .* its weights$"),
    "pointwise": (
        lambda x, e, i: added(torch.where(e > 0, (x[i[0]] + e).relu() * 2, x[i[1] - len(x)] ** 2), i, x),
        "the gather of .*a pointwise term$",
    ),
    "target": (
        lambda x, e, i: x.index_add(0, i[1], x[i[0]] * e[:, :1]),
        "gather .* its weights, its target$",
    ),
    "pointwise and target": (lambda x, e, i: x.index_add(0, i[1], x[i[0]] - e, alpha=2), "a pointwise term$"),
    "product": (lambda x, e, i: (x * 2).index_add(0, i[1], e * e[:, 2:3]), "with its weights, its target$"),
    "columns": (
        lambda x, e, i: x.T.index_add(1, i[1].int(), x.T[:, i[0]]),
        "the gather of \\w+, its target$",
    ),
    "negative": (lambda x, e, i: x.index_put((i[1] - 3,), x[i[0] - 5], accumulate=True), "the gather of"),
    "two indices": (
        lambda x, e, i: (
            x.view(-1, 2, 8).transpose(0, 1).index_put((i[0] % 2, i[1] - 3), e[:, :8], accumulate=True)
        ),
        "its target$",
    ),
    "apart": (lambda x, e, i: x.view(-1, 2, 8)[i[0].view(5, 6), :, i[1, :6] - 2] * e[0, :2], None),
    "broadcast values": (lambda x, e, i: x.index_put((i.T,), e[0], accumulate=True), "its target$"),
    "each element": (
        lambda x, e, i: x.scatter_add(0, (e.detach().long() % len(x))[:9, :5], e[:9, :5]),
        "its target$",
    ),
    "batched": (
        lambda x, e, i: x.view(-1, 2, 8).gather(0, i.T[:, :, None].expand(-1, -1, 8)) * e.view(-1, 2, 8),
        None,
    ),
    "transposed index": (
        lambda x, e, i: x.index_put((i[1].view(5, 6).t(),), e.view(6, 5, -1), accumulate=True),
        "its target$",
    ),
    "embedding": (lambda x, e, i: F.embedding(i, x, padding_idx=2) * e, None),
    "mean": (
        lambda x, e, i: torch.zeros_like(x).scatter_reduce(
            0, spread(i[1], e), x[i[0]], "mean", include_self=False
        ),
        "with the gather of \\w+$",
    ),
    "mean with self": (lambda x, e, i: x.scatter_reduce(0, spread(i[1], e), e, "mean"), "its target$"),
    "replacing": (
        lambda x, e, i: x.scatter_reduce(0, spread(i[1] % 3, e), e, "sum", include_self=False),
        "its target$",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_form_becomes_ours(compiled, device, caplog, monkeypatch, name):
    (function, said), given, left = CASES[name], inputs_on(device), Leftovers(monkeypatch)
    torch.testing.assert_close(step(compiled(function), *given), step(function, *given), rtol=1e-6, atol=1e-5)
    assert left.nodes == []
    assert said is None or re.search(said, caplog.messages[0].removesuffix(", a shared sort")), (
        caplog.messages
    )


@pytest.mark.parametrize("name", ["target", "two indices", "batched", "embedding", "mean"])
def test_one_graph_serves_every_size(compiled, device, name):
    function = CASES[name][0]
    own = compiled(function, dynamic=True)
    for number, sizes in enumerate(((7, 30), (11, 500))):
        given = inputs_on(device, *sizes)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(step(own, *given), step(function, *given), rtol=1e-6, atol=1e-4)


def test_a_gather_reads_the_values_from_before_a_change(compiled, device):
    def function(x, total, edges):
        messages = x[edges[0]]
        x.mul_(10)
        total.index_add_(0, edges[1], messages)
        return x.index_add_(0, edges[1], x[edges[0]]) + 1

    x, _, edges = inputs_on(device)
    own, plain = ([x.detach().clone(), torch.ones_like(x), edges] for _ in range(2))
    assert torch.equal(compiled(function)(*own), function(*plain))
    assert all(map(torch.equal, own, plain))


@pytest.mark.parametrize("scale", [None, 2])
def test_backward_sees_the_rows_from_before_a_change(compiled, device, scale):
    def function(bank, e, edges):
        rows = F.embedding(edges[0], bank if scale is None else bank * scale)
        total = added(rows * e[:, :1], edges, bank)
        bank.add_(1)
        return total

    x, e, edges = inputs_on(device)
    found = [
        torch.autograd.grad(way(x.detach().clone(), e, edges).sum(), e)
        for way in (compiled(function), function)
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def returned_rows(x, e, edges, memory):
    rows = x * 2
    return added(F.embedding(edges[0], rows) * e[:, :1], edges, x), rows


def remembered_rows(x, e, edges, memory):
    rows = x @ torch.eye(WIDTH, device=x.device)
    memory.copy_(rows.detach())
    return added(F.embedding(edges[0], rows) * e[:, :1], edges, x), memory


def rows_updated_in_place(x, e, edges, memory):
    memory.scatter_add_(0, spread(edges[1], e), e.detach())
    return added(F.embedding(edges[0], memory) * e[:, :1], edges, x), memory


def rows_between_two_changes(x, e, edges, memory):
    memory[edges[0, :1]] = 3.0
    total = added((F.embedding(edges[0], memory) + F.embedding(edges[0], x)) * e, edges, x)
    return total, memory.zero_()


@pytest.mark.parametrize(
    "function", [returned_rows, remembered_rows, rows_updated_in_place, rows_between_two_changes]
)
def test_backward_reads_no_rows_that_the_caller_may_change(compiled, device, function):
    """By `embedding`, since plain Inductor too would have backward repeat an indexing."""

    def gradient(way):
        x, e, edges = inputs_on(device)
        total, seen = way(x, e, edges, torch.ones_like(x))
        seen.detach().add_(1)
        return torch.autograd.grad(total.sum(), e)

    torch.testing.assert_close(gradient(compiled(function)), gradient(function), rtol=0, atol=0)


def test_backward_reads_no_index_that_eager_torch_would_not_keep(compiled, device):
    def function(x, e, sources, targets):
        degrees = x.new_zeros(len(x)).scatter_add(0, sources, torch.ones_like(e[:, 0]))
        messages = F.embedding(sources, x * 2) * e[:, :1]
        return torch.zeros_like(x).scatter_add(0, spread(targets, e), messages), degrees

    def gradient(way):
        x, e, edges = inputs_on(device)
        total, _ = way(x.detach(), e, sources := edges[0].clone(), edges[1])
        sources.zero_()
        return torch.autograd.grad(total.sum(), e)

    torch.testing.assert_close(gradient(compiled(function)), gradient(function), rtol=0, atol=0)


# Each takes the gathered rows of a float32 input.
TYPED_TERMS = {
    "widened": lambda rows: (rows.double() + 1e9) - 1e9,
    "widened by a constant": lambda rows: (rows + torch.full_like(rows, 1e9, dtype=torch.float64)) - 1e9,
    "beyond float32": lambda rows: (rows.double() * 1024).exp().log(),
    # With no step between the casts, torch 2.11's Inductor drops both.
    "what narrowing loses": lambda rows: rows.double() ** 2 - (rows.double() ** 2).float().abs().double(),
    "widened truth": lambda rows: (rows > 0).double() * 0.1,
    "compared before widening": lambda rows: (rows > 0.1) * rows.double(),
    "compared in a narrow type": lambda rows: (rows.bfloat16() > 0.1) * rows,
    "remainder in a narrow type": lambda rows: (((rows > 0) * 100.0).bfloat16() % 0.7 > 0.3) * rows,
    "a tensor exponent": lambda rows: ((rows - 1) / 0) ** torch.full_like(rows, 0.5),
    "a long chain": lambda rows: functools.reduce(lambda own, _: -own.abs() + 1, range(400), rows),
    "cast bits": lambda rows: rows.half().view(torch.bfloat16).float(),
}


@pytest.mark.parametrize("name", TYPED_TERMS)
def test_a_fused_term_keeps_its_types(compiled, device, name):
    x, _, edges = inputs_on(device)
    x = x.detach() / 40

    def total(x, edges):
        terms = TYPED_TERMS[name](x[edges[0]])
        return terms.new_zeros(x.shape).index_add(0, edges[1], terms)

    expected = total(x, edges)
    slack = 16 * torch.finfo(expected.dtype).eps * expected.nan_to_num(0, 0).abs().max().item()
    torch.testing.assert_close(compiled(total)(x, edges), expected, rtol=0, atol=slack)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float16])
def test_gathered_narrow_rows_are_compared_as_torch_does(compiled, device, dtype):
    x, _, edges = inputs_on(device)
    x, wide = (x.detach() / 10).to(dtype), torch.float64 if dtype is torch.bool else torch.float32

    def total(x, edges):
        terms = ((x[edges[0]] > 0.1) & (x[edges[1]] != 0.3)).to(wide) * (1 + 2**-30)
        return terms.new_zeros(x.shape).index_add(0, edges[1], terms)

    assert torch.equal(compiled(total)(x, edges), total(x, edges))


def test_messages_that_pass_both_ways(compiled, device):
    x, _, edges = inputs_on(device)

    def total(x, edges):
        there = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
        return there + torch.zeros_like(x).index_add(0, edges[0], x[edges[1]])

    assert torch.equal(compiled(total)(x.detach(), edges), total(x, edges))


def test_an_index_whose_bits_are_cast(compiled, device):
    x, e, edges = inputs_on(device)

    def total(x, e, index):
        return x.index_add(0, index.view(torch.int64), e)

    index = edges[1].to(torch.uint64)
    assert torch.equal(compiled(total)(x, e, index), total(x, e, index))


def test_roundings_are_kept_on_request(compiled, device):
    def function(x, edges):
        return added(x[edges[0]].bfloat16().float(), edges, x)

    x, edges = torch.rand(NODES, WIDTH, device=device), inputs_on(device)[2]
    options = {"emulate_precision_casts": True}
    # Torch 2.11's Inductor drops the pair of casts before any pass of ours sees it, even with this option.
    expected = function if torch.__version__ >= "2.14" else torch.compile(function, options=options)
    torch.testing.assert_close(compiled(function, options=options)(x, edges), expected(x, edges))


def read_before(x, index, e):
    earlier = x * 2
    return earlier + x.scatter_add_(0, index, e)


def written_after(x, index, e):
    result = x.scatter_add(0, index, e)
    x.mul_(2)
    return result[1:]


@pytest.mark.parametrize(
    "function", [read_before, lambda x, *rest: read_before(x.cumsum(0), *rest), written_after]
)
def test_a_target_that_others_use_keeps_its_value(compiled, device, function):
    others = torch.tensor([1, 1], device=device), torch.tensor([5.0, 6], device=device)
    own, plain = torch.ones(3, device=device), torch.ones(3, device=device)
    assert torch.equal(compiled(function)(own, *others), function(plain, *others))
    assert torch.equal(own, plain)


@pytest.mark.parametrize("has_put", [False, True])
def test_a_part_of_a_concatenated_target_keeps_its_value(compiled, device, has_put):
    def function(x, index, e):
        part = x @ x
        target = torch.cat([part, x.T @ x])
        target = target.index_put((index + 3,), e) if has_put else target
        return target.scatter_add(0, spread(index, e), e)[:2] + part

    given = torch.eye(2, device=device), torch.tensor([0], device=device), torch.ones(1, 2, device=device)
    assert torch.equal(compiled(function)(*given), function(*given))


def snapshot(x, index, e):
    return x.scatter_add_(0, index, e).clone()


def snapshot_of_a_part(x, index, e):
    return x.scatter_add_(0, index, e).clone()[1:]


def flushed(x, index, e):
    result = x.scatter_add_(0, index, e).clone()
    x.zero_()
    return result


def flushed_after_a_put(x, index, e):
    x[index] = e[:1]
    result = x.scatter_add(0, index, e)
    x.zero_()
    return result


def written_back_after_a_put(x, index, e):
    x[index] = e[:1]
    return x.scatter_add(0, index, e)


def copied_out(x, index, e):
    result = (x * 2).scatter_add(0, index, e)
    x.copy_(result)
    return result


@pytest.mark.parametrize(
    "function",
    [snapshot, snapshot_of_a_part, flushed, flushed_after_a_put, written_back_after_a_put, copied_out],
)
def test_a_result_shares_no_memory_with_an_input_that_is_changed(compiled, device, function):
    others = torch.tensor([1, 1], device=device), torch.tensor([5.0, 6], device=device)
    own, plain = torch.ones(3, device=device), torch.ones(3, device=device)
    result = compiled(function)(own, *others)
    assert torch.equal(result, function(plain, *others))
    assert torch.equal(own, plain)
    assert result.untyped_storage() is not own.untyped_storage()


def test_a_result_has_the_strides_of_the_one_that_it_replaces(compiled, device):
    def function(target, index, e):
        return target.scatter_add(0, index.expand(-1, 6, -1), e).sin().expand(2, *target.shape)

    own = compiled(function, dynamic=True)
    for size in (7, 11):
        target = torch.ones(5, 6, size, device=device).permute(2, 1, 0).requires_grad_()
        others = torch.randint(size, (3, 1, 5), device=device), torch.ones(3, 6, 5, device=device)
        results = own(target, *others), function(target, *others)
        torch.testing.assert_close(*results, check_stride=True)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), target) for result in results))


def test_a_target_is_updated_in_place(compiled, device):
    own, (x, e, edges) = compiled(lambda x, e, index: x.index_add_(0, index, e)), inputs_on(device)
    with torch.no_grad():
        expected = x.index_add(0, edges[0], e)
        _, (code,) = torch._inductor.utils.run_and_get_code(own, x, e, edges[0])
    assert torch.equal(x, expected)
    assert not re.search(r"= empty_strided_\w+\(", code.partition("def call")[2])


def test_narrow_sums_are_rounded_once(compiled, device):
    ones, index = (
        torch.ones(3000, dtype=torch.bfloat16, device=device),
        torch.zeros(3000, dtype=torch.int64, device=device),
    )
    assert compiled(lambda x: x[:1].index_put((index,), x, accumulate=True))(ones).item() == 3008


def test_exact_takes_dense_sums_too_and_has_its_own_cached_code(compiled, device):
    def function(x, index):
        return x.sum(), x.view(1, 3).mean(1, keepdim=True), x.new_zeros(1).index_add(0, index, x * x.abs())

    x, index = (
        torch.tensor([2.0**60, 3, -(2.0**60)], device=device),
        torch.zeros(3, dtype=torch.int64, device=device),
    )
    with torch._inductor.config.patch(fx_graph_cache=True):
        assert compiled(function)(x, index)[0].item() in (0, 3)
        assert [own.tolist() for own in compiled(function, options={"precision": "exact"})(x, index)] == [
            3,
            [[1]],
            [9],
        ]


def test_the_cache_key_has_our_version_and_options(monkeypatch):
    def key(precision="high", earlier=None):
        return sums.Pass(sums.replace_sums, precision, earlier).uuid()

    keys = [key(), key("exact")]
    monkeypatch.setattr(sums.version, "__version__", "99")
    assert len({*keys, key()} - {None}) == 3
    assert key(earlier=lambda graph: None) is None


def test_no_gathered_rows_and_no_zeros_are_saved_for_backward(compiled, device, caplog):
    def attention(x, e, edges):
        for _ in range(2):
            x = x @ torch.eye(WIDTH, device=x.device)
            x = added(x.index_select(0, edges[0]) * e[:, :1], edges, x)
        return x

    saved, given = [], inputs_on(device, 7, 300)
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, lambda own: own):
        found = step(compiled(attention), *given)
    torch.testing.assert_close(found, step(attention, *given))
    assert [own.data_ptr() for own in saved if own.numel() >= given[1].numel()] in ([], [given[1].data_ptr()])
    assert not any("its target" in message for message in caplog.messages)


def test_an_index_is_sorted_once_in_a_graph_and_its_changes_are_seen(compiled, device, monkeypatch):
    def layers(x, e, edges):
        for _ in range(3):
            x = added(x[edges[0]], edges, x).clamp(-3, 3) + 0.5
        return x

    monkeypatch.setattr(kept_sorts, "LEAST_KEPT_ROWS", 0)
    own, given = compiled(layers), inputs_on(device)
    step(own, *given)
    assert calls_of(step, own, *given)["cute_vsum::sort_index"] == 2  # forward and backward
    given[2].data[:, :9] = 1
    torch.testing.assert_close(step(own, *given), step(layers, *given), rtol=0, atol=0)


def test_a_users_pass_and_options_still_apply(compiled, device):
    seen, function, given = [], CASES["gather"][0], inputs_on(device)

    def look(graph):
        seen.append(sum(map(scatters.is_sum_by_index, graph.nodes)))

    step(compiled(function, options={"post_grad_custom_post_pass": look, "size-asserts": False}), *given)
    assert seen == [1, 1]
    with pytest.raises(Exception, match="option precise"):
        compiled(function, options={"precise": True})(*given)


def test_what_is_left_is_logged(compiled, device, caplog, monkeypatch):
    def function(x, index):
        return x.index_add(0, index, x), x.long().index_add(0, index, x.long())

    monkeypatch.setattr(sums, "DEVICES", ("cuda",))  # as users have it
    x = torch.ones(4, device=device)
    compiled(function)(x, x.long())
    first, second = sorted(caplog.messages, key=lambda message: "_1" in message)
    assert first.endswith("it is on cpu") if x.is_cpu else "is ours" in first
    assert second.endswith("it is on cpu" if x.is_cpu else "its type is torch.int64")


def test_it_has_a_name():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    point = metadata.EntryPoint("cute_vsum", points["torch_dynamo_backends"]["cute_vsum"], "")
    assert point.load() is cute_vsum.backend


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_cuda_graphs(compiled, device):
    def function(x, e, edges):
        return CASES["target"][0](CASES["weights"][0](x, e, edges).clamp(-2, 2), e, edges)

    own, given = compiled(function, mode="reduce-overhead"), inputs_on(device, 5000, 2**18)
    for turn in range(4):
        given[2][:, turn] = turn
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(own, *given), step(function, *given), rtol=0, atol=0)
    assert torch._inductor.cudagraph_trees.get_manager(0).roots


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_target_that_is_an_input_of_any_layout(device, dynamic):
    (x, e, edges), function = inputs_on(device), lambda x, index, e: x.index_add(0, index, e)
    compiled, pool = torch.compile(function, backend=cute_vsum.backend, dynamic=dynamic), e.detach().clone()
    for target in (pool[2 : 2 + NODES], pool[9 : 9 + NODES], x.detach()[0].expand(NODES, WIDTH)):
        assert torch.equal(compiled(target, edges[0], e.detach()), function(target, edges[0], e.detach()))


@pytest.mark.parametrize("name", DRAWS)
def test_what_inductor_leaves_to_torchs_atomics(compiled, device, name):
    twins = Counter()
    for seed in range(1, 5 if name == "interpolate" else 3):
        torch.compiler.reset()
        function, inputs = DRAWS[name](random.Random(seed))
        # Inductor itself fails on dynamic sides with antialiasing, and in torch 2.11 with pooling.
        is_fixed = name == "pool" or getattr(function, "keywords", {}).get("antialias")
        own, moved = compiled(function, dynamic=seed == 1 and not is_fixed), [x.to(device) for x in inputs]
        found = gradients(own, moved)
        torch.testing.assert_close(
            found, gradients(function, inputs), rtol=1e-4, atol=1e-4, equal_nan=True, check_device=False
        )
        twins += calls_of(gradients, own, moved)
    assert any("twin" in called for called in twins) == (name != "nll")  # whose sum Inductor makes itself
    assert not any(called.removeprefix("aten::") in ATOMIC_ONLY for called in twins)


def test_a_changing_alpha_reaches_the_gradient(device):
    """Plain Inductor 2.14 takes a backward graph with an old value from its cache."""

    def step(x, alpha):
        return x.index_add(0, index, x[rows], alpha=alpha)

    index, rows = torch.tensor([[0, 1, 1, 2], [2, 2, 0, 1]], device=device)
    x = torch.arange(48.0, device=device).view(3, 16).requires_grad_()
    compiled = torch.compile(step, backend=cute_vsum.backend, fullgraph=True)
    for alpha in (1.0, 2.0, 0.25, 0.0, -1.5):
        results = [(y := own(x, alpha), *torch.autograd.grad(y, x, x.detach())) for own in (compiled, step)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
