"""reduce and mean with group."""

import math
from functools import partial
from itertools import product
from unittest import mock

import torch
import torch.distributed as dist

from cute_vsum import Groups, mean, reduce
from cute_vsum.sharding import across
from tests.oracle import random_bits
from tests.sharded.world import assert_refused, collectives_of, fractions, nearest, without_waiting


def own_rows(world, whole):
    """Of several ranks, the first has none."""
    return whole.tensor_split([0, 5, 9][: world.size - 1])[world.rank].to(world.device, copy=True)


def check_a_mean_of_all_ranks_tokens(world):
    whole, group = torch.randn(12), dist.group.WORLD
    values, own = fractions(whole), own_rows(world, whole)
    for precision in ("high", "exact"):
        call = partial(mean, own, group=group, precision=precision)
        world.assert_holds(reduce(own, group=group, precision=precision), nearest(values.sum()))
        world.assert_holds(call(), nearest(values.sum() / 12))
        world.assert_holds(call(where=own > 0), nearest(values[values > 0].sum() / (values > 0).sum()))
        assert call(where=own > 9, empty=-3).item() == -3
        assert math.isnan(mean(own[:0], group=group, precision=precision).item())
        assert collectives_of(call) == 1
        with without_waiting(world):
            call(), call(dtype=torch.float64)
    assert reduce(own > 0, group=group).item() == (whole > 0).sum()


def check_options(world):
    whole, weights, group = torch.randn(12, 3), torch.rand(12, 1), dist.group.WORLD
    whole[3, 1] = math.nan
    x, own_weights, out = (
        own_rows(world, whole),
        own_rows(world, weights),
        torch.empty(1, 3, device=world.device),
    )
    for function, precision in product((reduce, mean), ("high", "exact")):
        call = partial(
            function, dim=0, keepdim=True, ignore_nan=True, precision=precision, transform=lambda a: 2 * a
        )
        assert call(x, out, weights=own_weights, group=group) is out
        world.assert_holds(out, call(whole, weights=weights), 0 if precision == "exact" else 2**-23)


def check_exact_has_the_bits_of_the_whole(world):
    for dtype, dim in product((torch.float32, torch.float64), (0, (0, 2))):
        large = random_bits(4 * 21, dtype).view(4, 7, 3)
        whole = torch.cat([large, torch.randn(4, 7, 3, dtype=dtype), -large])
        whole[2, 0, 0], whole[11, 1, 0] = math.inf, math.nan
        for function in (reduce, mean):
            call = partial(function, dim=dim, precision="exact")
            with mock.patch.object(across, "MAX_STATES", 8):
                world.assert_holds(call(own_rows(world, whole), group=dist.group.WORLD), call(whole))


def check_integers_are_rounded_once(world):
    whole = torch.tensor([2**62, 1, 2**62, 2**62, 2**62, 0, 0, 2, -(2**62), -(2**62), -(2**62), -(2**62)])
    assert mean(own_rows(world, whole), group=dist.group.WORLD).item() == 0.25


def check_each_rank_gets_the_gradient_of_its_own_terms(world):
    whole, weights = torch.randn(12, 2, dtype=torch.float64).float(), torch.rand(12, 2)
    mask, upstream = torch.rand(12, 2) < 0.7, torch.tensor([2.0, -3.0])
    for precision, is_weighted in product(("high", "exact"), (False, True)):
        wholes = [own.double().requires_grad_() for own in (whole, weights)[: 1 + is_weighted]]
        factors = mask * (wholes[1] if is_weighted else 1)
        expected = torch.autograd.grad(
            (wholes[0] * factors).sum(0) / factors.sum(0), wholes, upstream.double()
        )
        # A rank with no terms need not ask for a gradient.
        own = [own_rows(world, leaf.detach().float()) for leaf in wholes]
        own = [leaf.requires_grad_(len(leaf) > 0) for leaf in own]
        options = {"weights": own[1]} if is_weighted else {}
        found = mean(
            own[0], dim=0, where=own_rows(world, mask), group=dist.group.WORLD, precision=precision, **options
        )
        if found.requires_grad:
            assert collectives_of(partial(found.backward, upstream.to(world.device))) == 0
            for leaf, gradient in zip(own, expected, strict=True):
                torch.testing.assert_close(leaf.grad, own_rows(world, gradient).float(), rtol=1e-6, atol=1e-7)
        assert found.requires_grad == (len(own[0]) > 0)


def check_under_compile(world):
    call = torch.compile(lambda x: mean(x * 2, group=dist.group.WORLD) + 1, backend="eager")
    assert call(own_rows(world, torch.arange(12.0))).item() == 12


def check_refusals(world):
    x, call = torch.ones(3, device=world.device), partial(reduce, group=dist.group.WORLD)
    by = Groups.from_index(x.long(), 2)
    assert_refused(TypeError, "ProcessGroup", lambda: reduce(x, group=0))
    assert_refused(ValueError, "by does not go with group", lambda: call(x, by=by))
    assert_refused(TypeError, "plain tensors", lambda: call(world.spread(x)))
    assert_refused(ValueError, "out must have", lambda: call(x, x.clone()))
    assert_refused(IndexError, "out of range", lambda: call(x, dim=1))
    assert_refused(RuntimeError, "no forward mode", lambda: torch.func.jvp(call, (x,), (x,)))
