"""A user's function of DTensors and plain tensors."""

import math
from functools import partial

import torch
from torch.distributed.tensor import Replicate, Shard

from cute_vsum import mean, reduce, reduce_all
from tests.oracle import random_bits, small_integers
from tests.sharded.lists import mixed
from tests.sharded.world import assert_refused, fractions, nearest


def scaled_error(scale):
    """Torch too rounds each of its steps once. At zero it is not zero, so a rank's padding would show."""
    return lambda a, row, column: (a - row) ** 2 * scale + column + 1


def beside(placements, dim):
    """Return the placements of a vector that lies along one dimension."""
    return [Shard(0) if placement == Shard(dim) else Replicate() for placement in placements]


def check_every_layout(world):
    whole, row, column = torch.randn(3, 5), torch.randn(5).bfloat16(), torch.arange(3)[:, None]
    for scale, (mesh, placements) in enumerate(world.layouts(2)):
        function = scaled_error(scale + 0.1)
        terms = fractions(function(whole, row, column))
        x, spread = world.spread(whole, mesh, placements), world.spread(row, mesh, beside(placements, 1))
        call = {"tensor": (x, spread, column.to(world.device)), "transform": function}
        for dim, count in ((None, 15), (0, 3), (1, 5)):
            world.assert_holds(reduce(**call, dim=dim), nearest(terms.sum(dim)))
            world.assert_holds(mean(**call, dim=dim), nearest(terms.sum(dim) / count))
        world.assert_holds(reduce(**call, precision="exact"), nearest(terms.sum()))
        world.assert_holds(mean(**call, precision="exact"), nearest(terms.sum() / 15))


def check_any_input_may_be_the_dtensor(world):
    whole, row, column = torch.randn(3, 5), torch.randn(5), torch.randn(3, 1)
    x, plain_row, plain_column = (own.to(world.device) for own in (whole, row, column))
    function = scaled_error(0.3)
    terms = fractions(function(whole, row, column))
    last = reduce(
        (plain_column, plain_row, world.spread(whole)), dim=1, transform=lambda c, r, a: function(a, r, c)
    )
    assert last.placements == (Shard(0),)
    world.assert_holds(last, nearest(terms.sum(1)))
    if world.has_all_collectives:  # a broadcast input's shards are gathered
        for inputs in ((x, world.spread(row), plain_column), (x, plain_row, world.spread(column))):
            world.assert_holds(reduce(inputs, dim=0, transform=function), nearest(terms.sum(0)))
        outer = reduce((world.spread(column), world.spread(row)), dim=1, transform=torch.mul)
        world.assert_holds(outer, nearest(fractions(column * row).sum(1)))


def check_exact_terms_cancel_across_ranks(world):
    large = random_bits(20, torch.float32) / 4
    whole, factor = torch.cat([large, torch.randn(5), -large])[torch.randperm(45)].view(3, 15), 1.7
    terms = fractions(whole * factor / 3)
    for mesh, placements in world.layouts(2):
        inputs = world.spread(whole, mesh, placements), torch.tensor(3, device=world.device)
        total = reduce(inputs, transform=lambda a, b: a * factor / b, precision="exact", dtype=torch.float64)
        world.assert_holds(total, nearest(terms.sum(), torch.float64))


def check_masks_weights_and_nans(world):
    """The function makes the NaNs. It and the mean each have a number of their own."""
    whole, row, weights = torch.rand(3, 5), torch.rand(5) + 1, torch.rand(3, 1)
    mask, shift = torch.rand(3, 5) < 0.7, 0.3
    mask[0], mask[:, 2], whole[0, 0], row[0] = True, False, 0, 0

    def function(a, b):
        return a / (a + b) + shift

    values = function(whole, row)
    shares = fractions(weights) * fractions(mask & ~values.isnan())
    totals, divisors = (fractions(values.nan_to_num()) * shares).sum(0), shares.sum(0)
    means = [total / divisor if divisor else 7 for total, divisor in zip(totals, divisors, strict=True)]
    whole[~mask] = math.inf
    for mesh, placements in world.layouts(2):
        inputs = world.spread(whole, mesh, placements), row.to(world.device)
        call = {"transform": function, "where": world.spread(mask, mesh, placements), "ignore_nan": True}
        call["weights"] = weights.to(world.device)
        world.assert_holds(reduce(inputs, dim=0, **call), nearest(totals))
        world.assert_holds(mean(inputs, dim=0, empty=7, **call), nearest(means))
        world.assert_holds(mean(inputs, precision="exact", **call), nearest(totals.sum() / divisors.sum()))


def check_gradients(world):
    whole, row, weights = small_integers(3, 5), small_integers(5) / 8, torch.rand(5) + 0.5
    mask, column = torch.rand(3, 5) < 0.7, small_integers(3, 1)
    mask[0], mask[:, 0], function = True, True, scaled_error(0.75)
    where, plain, hidden = mask.to(world.device), column.to(world.device), whole.where(mask, math.nan)
    for ours, theirs in (
        (lambda f, w: reduce(**f, dim=1, where=where), lambda terms, w: (terms * mask).sum(1)),
        (
            lambda f, w: mean(**f, dim=0, ignore_nan=True),
            lambda terms, w: (terms * mask).sum(0) / mask.sum(0),
        ),
        (
            lambda f, w: mean(**f, weights=w, where=where, precision="exact"),
            lambda terms, w: (terms * w * mask).sum() / (w * mask).sum(),
        ),
    ):
        wide = [own.double().requires_grad_() for own in (whole, row, weights)]
        truth = theirs(function(*wide[:2], column), wide[2])
        seed = torch.randn(truth.shape)
        expected = torch.autograd.grad(truth, wide, seed.double(), allow_unused=True)
        for mesh, placements in world.layouts(2):
            x = world.spread(hidden, mesh, placements).requires_grad_()
            r, w = (
                world.spread(own, mesh, beside(placements, 1)).requires_grad_(world.has_all_collectives)
                for own in (row, weights)
            )
            result = ours({"tensor": (x, r, plain), "transform": function}, w)
            leaves, incoming = (
                [x, r, w][: 1 + 2 * w.requires_grad],
                world.spread(seed, mesh, result.placements),
            )
            own, *others = torch.autograd.grad(result, leaves, incoming, allow_unused=True)
            assert own.placements == x.placements
            world.assert_holds(own, expected[0].float(), 2**-21)
            for other, wanted in zip(others, expected[1:], strict=False):
                if wanted is not None:  # torch adds the ranks' parts, in float32
                    torch.testing.assert_close(other.full_tensor().cpu(), wanted.float(), rtol=0, atol=4e-6)


def check_the_gradients_of_an_outer_product(world):
    """No input has the shape of the terms."""
    if not world.has_all_collectives:
        return
    column, row = small_integers(3, 1), small_integers(5)
    leaves = [world.spread(own).requires_grad_() for own in (column, row)]
    found = torch.autograd.grad(reduce(tuple(leaves), transform=lambda a, b: a * b * 2), leaves)
    for gradient, wanted in zip(found, (row.sum().expand(3, 1), column.sum().expand(5)), strict=True):
        world.assert_holds(gradient.full_tensor(), 2 * wanted)


def check_lists(world):
    wholes, tensors = mixed(world)
    for precision, shift in (("high", 0.1), ("high", 2), ("exact", 0.3)):
        call = partial(reduce_all, tensors, transform=lambda a, by=shift: a * a + by, precision=precision)
        totals = [fractions(whole.float() * whole + shift).sum() for whole in wholes]
        world.assert_holds(call(), nearest(sum(totals)))
        world.assert_holds(call(each=True), nearest(totals))
    integers = world.spread(torch.tensor([1, 2, 4]))
    world.assert_holds(reduce_all([integers], transform=lambda a: a / 2), torch.tensor(3.5))


def check_refusals(world):
    x, other = (
        world.spread(torch.ones(3, 5)),
        world.spread(torch.ones(3, 5), world.grid, [Shard(0), Shard(1)]),
    )
    call, short = partial(reduce, transform=torch.mul), torch.ones(2, 1, device=world.device)
    assert_refused(ValueError, "different meshes", lambda: call((x, other)))
    assert_refused(ValueError, "do not broadcast", lambda: call((x, short)))
