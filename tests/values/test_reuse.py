"""A call that was prepared once serves only what it is right for, and remembering costs little."""

import gc
import sys
from functools import partial

import pytest
import torch

from cute_vsum import Groups, mean, norm, reduce, reduce_all
from cute_vsum.runtime import cache
from cute_vsum.runtime.layout import Layout
from cute_vsum.runtime.typed import TypedReduction
from tests.caches import CALLS_TO_WARM, forget, warm
from tests.differential.trial import Watcher
from tests.oracle import assert_is, bits, small_integers
from tests.tracers import tracers_of


@pytest.fixture(autouse=True)
def cold():
    forget()
    torch.compiler.reset()


def test_a_repeated_call_is_not_prepared_again(device, monkeypatch):
    x, out = torch.ones(4, 6, device=device), torch.empty((), device=device)
    leaf, empty, mask = x.clone().requires_grad_(), x[:0], x > 0

    def step():
        totals = reduce(x), reduce(x, out), reduce(leaf), mean(x, where=mask), reduce(x, weights=x)
        return [total.item() for total in (*totals, reduce_all([x, empty, x]))]

    warm(step)
    for prepared in (TypedReduction, Layout):
        monkeypatch.delattr(prepared, "__init__")
    assert step() == [24, 24, 24, 1, 24, 48]
    # Nor is a new shape of contiguous operands.
    assert (reduce(x[:3]).item(), mean(x[:3], where=mask[:3]).item()) == (18, 1)


def test_new_shapes_of_rows_give_the_bits_of_a_prepared_call(device):
    pool, flags = (
        torch.randn(2**16, dtype=torch.float64, device=device),
        torch.rand(2**16, device=device) < 0.7,
    )
    for rows, length in [(3, 8), (1, 1), (5, 1), (1, 777), (7, 4098), (0, 3), (2, 0), (9, 64)]:
        x, weights, where = (
            part[rows:][: rows * length].view(rows, length) for part in (pool, pool[1:], flags)
        )
        x = x.detach().requires_grad_()
        for function in (partial(mean, weights=weights.abs(), where=where), partial(mean, where=where), norm):
            results = [function(x, dim=1) for _ in range(CALLS_TO_WARM)]
            assert (
                len({str(bits(result) + bits(*torch.autograd.grad(result.sum(), x))) for result in results})
                == 1
            )


def test_views_of_one_shape_do_not_share_a_plan(device):
    buffer = small_integers(40 * 64 + 1).to(device)
    aligned, shifted = buffer[:-1].view(40, 64), buffer[1:].view(40, 64)
    views = [aligned, shifted, buffer[:-1].view(64, 40).t(), torch._neg_view(aligned), aligned.double()]
    for x in CALLS_TO_WARM * views:
        assert reduce(x, dim=1).tolist() == [sum(row) for row in x.resolve_neg().tolist()]
        assert reduce(aligned, dim=1, weights=x).tolist() == (aligned * x).sum(1).tolist()
        assert reduce_all([aligned, x, shifted]).item() == (aligned + x + shifted).sum().item()


@pytest.mark.parametrize("first", ["eager", "watched"])
def test_conjugate_and_negative_bits_show_under_a_dispatch_mode(device, first):
    z = torch.full((8,), 1 + 2j, device=device)
    for total in (reduce, lambda x: reduce_all([x, x.new_zeros(2)])):
        if first == "eager":
            warm(total, z)
        with Watcher():
            for x, expected in ((z, 8 + 16j), (z.conj(), 8 - 16j), (torch._neg_view(z), -8 - 16j)):
                assert warm(total, x).item() == expected
        assert [total(z).item(), total(z.conj()).item()] == [8 + 16j, 8 - 16j]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_conjugate_and_negative_bits_show_in_a_compiled_function(device, backend):
    z = torch.full((8,), 1 + 2j, device=device)
    both = torch.compile(lambda a, b: (reduce(a), reduce(b)), backend=backend)
    for _ in range(CALLS_TO_WARM):
        assert [total.item() for total in both(z, z.clone().conj())] == [8 + 16j, 8 - 16j]


def test_a_dim_that_can_change_is_read_on_every_call(device):
    x, tensor, listed = torch.ones(2, 3, device=device), torch.tensor(0), [0]
    assert warm(reduce, x, dim=tensor).tolist() == warm(reduce, x, dim=listed).tolist() == [2, 2, 2]
    tensor.fill_(1)
    listed[0] = 1
    assert reduce(x, dim=tensor).tolist() == reduce(x, dim=listed).tolist() == [3, 3]


def test_numbers_that_are_equal_need_not_be_the_same(device):
    x, nothing = torch.ones(3, device=device), torch.zeros(3, dtype=torch.bool, device=device)
    by = Groups.from_index(torch.full((3,), -1, device=device), 1)
    for options in ({"where": nothing}, {"by": by}):
        for empty in (0.0, -0.0, 0.0):
            assert_is(warm(mean, x, empty=empty, **options), empty)
            torch.compiler.reset()  # its own guards take the two zeros for one number
            compiled = torch.compile(mean, backend="aot_eager", fullgraph=True)
            assert_is(warm(compiled, x, empty=empty, **options), empty)


def test_the_default_float_type_is_read_on_every_call(device):
    x = torch.arange(4, device=device)
    assert warm(mean, x).dtype == warm(norm, [x, x]).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert mean(x).dtype == norm([x, x]).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tensor_that_changes_in_place_is_read_anew(device):
    x, other = torch.ones(6, device=device), torch.ones(2, device=device)
    for change in (
        lambda: x.resize_(4),
        lambda: x.set_(torch.arange(8.0, device=device)[4:]),
        lambda: x.as_strided_((4,), (2,), 0),
        x.requires_grad_,
    ):
        warm(reduce, x), warm(reduce_all, [other, x, other])
        change()
        for total in (reduce(x), reduce_all([other, x, other]) - 4):
            assert (total.item(), total.requires_grad) == (sum(x.tolist()), x.requires_grad)


def test_a_list_with_a_repeat_does_not_serve_one_without(device):
    x = torch.ones(4, device=device)
    warm(reduce_all, [x, x, x])
    assert reduce_all([x, torch.ones(9, device=device), x]).item() == 17


@pytest.mark.filterwarnings("ignore:.torch.jit.")
def test_whatever_watches_sees_a_call_that_has_run_before(device):
    x = torch.ones(4, 6, device=device)

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    for function in (lambda x: reduce(x), lambda x: reduce_all([x, x]) / 2):
        warm(function, x)
        for traced in [trace(x) for trace in tracers_of(function)]:
            assert "cute_vsum" in str(traced.graph)
            assert traced(2 * x).item() == 48
        assert torch.vmap(function)(torch.stack([x, 2 * x])).tolist() == [24, 48]
        assert torch.func.jvp(function, (x,), (2 * x,))[1].item() == 48
        assert torch.func.functionalize(function)(x).item() == 24
        with Recorder():
            assert function(x).item() == 24


def test_host_memory_stays_flat_over_new_shapes_and_lists(device):
    pool = torch.ones(2**15, device=device)

    def most_blocks(lengths):
        most = 0
        for length in lengths:
            x = pool[:length]
            for _ in range(1 + length % 2):
                reduce(x), reduce(x[::2]), reduce_all([x, pool[:0], x])
            if length % 250 == 0:
                gc.collect()
                most = max(most, sys.getallocatedblocks())
        return most

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "MAX_LOAD", 128)  # so that it fills many times
        first, second = most_blocks(range(8200, 9700)), most_blocks(range(9700, 11200))
    assert second - first < 3000  # two objects for each length
