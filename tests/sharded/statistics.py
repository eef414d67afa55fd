"""var, std and logsumexp of a DTensor."""

from functools import partial

import torch
from torch.distributed.tensor import Replicate, Shard

from cute_vsum import Groups, logsumexp, std, var
from tests.sharded.world import assert_refused

PEERS = {var: torch.var, std: torch.std, logsumexp: torch.logsumexp}


def check_along_a_whole_dim(world):
    """Three rows leave the fourth rank none."""
    whole, seed, columns = 20 + torch.randn(3, 7, 2), torch.randn(3, 2), torch.arange(7) % 3 != 1
    where = columns[:, None].to(world.device)
    for function, peer in PEERS.items():
        wide = whole.double().requires_grad_()
        expected = peer(wide[:, columns], 1)
        (wanted,) = torch.autograd.grad(expected, wide, seed.double())
        for mesh, placements in world.layouts(3):
            if Shard(1) in placements:
                continue
            x = world.spread(whole, mesh, placements).requires_grad_()
            world.assert_holds(function(x, dim=-2, keepdim=True), peer(wide, 1, keepdim=True).float(), 2**-22)
            result = function(x, dim=1, where=where)
            world.assert_holds(result, expected.float(), 2**-22)
            (gradient,) = torch.autograd.grad(result, x, world.spread(seed, mesh, result.placements))
            assert gradient.placements == x.placements
            world.assert_holds(gradient, wanted.float(), 2**-19)


def check_by_out_and_correction(world):
    whole, index = torch.randn(5, 3).double(), torch.tensor([1, 0, -1, 1, 0])
    x, by = world.spread(whole, world.line, [Shard(1)]), Groups.from_index(index.to(world.device), 2)
    for function, peer in PEERS.items():
        options = {} if function is logsumexp else {"correction": 0.5}
        expected = torch.stack([peer(whole[index == group], 0, **options) for group in range(2)])
        out = world.spread(torch.zeros_like(expected), world.line, [Shard(1)])
        assert function(x, out, by=by, **options) is out
        world.assert_holds(out, expected, 1e-12)
        replicas = world.spread(whole, world.line, [Replicate()])
        world.assert_holds(function(replicas, **options), peer(whole, (0, 1), **options), 1e-12)


def check_along_a_sharded_dim(world):
    """An axis of one rank splits nothing."""
    whole = 20 + torch.randn(4, 5)
    x = world.spread(whole)
    for function, peer in PEERS.items():
        for dim in (None, 0, (0, 1)):
            call = partial(function, x, dim=dim)
            if world.size > 1:
                assert_refused(ValueError, "dim 0 is sharded, and var, std and logsumexp", call)
            else:
                world.assert_holds(
                    call(), peer(whole.double(), (0, 1) if dim is None else dim).float(), 2**-22
                )
