"""reduce, mean and norm of one DTensor."""

import math
from functools import partial
from itertools import product
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from cute_vsum import Groups, mean, norm, reduce
from cute_vsum.sharding import ranks
from tests.oracle import random_bits, small_integers
from tests.sharded.world import assert_refused, collectives_of, fractions, nearest, roots, true_norm


def check_every_layout(world):
    """Three rows leave the fourth rank none."""
    whole = torch.randn(3, 5)
    values = fractions(whole)
    for mesh, placements in world.layouts(2):
        x = world.spread(whole, mesh, placements)
        for dim, keepdim in ((None, False), (0, False), (-1, True), ((0, 1), True)):
            totals, squares = (terms.sum(dim, keepdims=keepdim) for terms in (values, values**2))
            count = whole.numel() // nearest(totals).numel()
            world.assert_holds(reduce(x, dim=dim, keepdim=keepdim), nearest(totals))
            world.assert_holds(mean(x, dim=dim, keepdim=keepdim), nearest(totals / count))
            world.assert_holds(norm(x, dim=dim, keepdim=keepdim), nearest(roots(squares)))
        assert norm(x).item() == true_norm([whole]).item()


def check_a_kept_dim_stays_sharded(world):
    x = world.spread(torch.ones(4, 3, 5), world.grid, [Shard(0), Shard(2)])
    assert reduce(x, dim=1).placements == (Shard(0), Shard(1))
    assert reduce(x, dim=0).placements == (Replicate(), Shard(1))
    assert reduce(x, dim=0, keepdim=True).placements == (Replicate(), Shard(2))
    assert reduce(x).placements == (Replicate(), Replicate())


def check_a_mesh_of_three_axes(world):
    whole, mesh = torch.randn(3, 2, 5), init_device_mesh(world.device.type, (1, *world.grid.shape))
    for placements in ([Shard(1), Shard(0), Shard(0)], [Shard(0), Replicate(), Shard(2)]):
        x = world.spread(whole, mesh, placements)
        world.assert_holds(norm([x]), true_norm([whole]))
        world.assert_holds(reduce(x, dim=0), nearest(fractions(whole).sum(0)))


def check_strided_shards(world):
    """FSDP on top of tensor parallelism shards one dimension twice."""
    whole, inner = torch.randn(2, 24), world.grid.size(1)
    x = world.spread(whole, world.grid, [_StridedShard(1, split_factor=inner), Shard(1)])
    world.assert_holds(norm(x), true_norm([whole]))
    world.assert_holds(reduce(x, dim=0), nearest(fractions(whole).sum(0)))


def check_plain_weights_beside_uneven_strided_shards(world):
    placements = [_StridedShard(0, split_factor=world.grid.size(1)), Shard(0)]
    x = world.spread(10 ** torch.arange(6.0), world.grid, placements)
    weights = torch.arange(6.0, device=world.device)
    if torch.__version__ < "2.13" and 6 % world.size:
        assert_refused(ValueError, "sharded twice and unevenly", lambda: reduce(x, weights=weights))
    else:
        world.assert_holds(reduce(x, weights=weights), torch.tensor(543210.0))


def check_strided_shards_from_a_view(world):
    """They have the placements of FSDP's, and another order."""
    if torch.__version__ < "2.13" or not world.has_all_collectives:  # an older view makes none
        return
    whole, seed = torch.arange(48.0).view(2, 12, 2), torch.arange(24.0)
    rows, weights = whole.view(24, 2), seed[:, None].to(world.device)
    for mesh, placements in ((world.grid, [Shard(1), Shard(1)]), (world.line, [Shard(1)])):
        x = world.spread(whole, mesh, placements).view(24, 2).requires_grad_()
        incoming = world.spread(seed, mesh, [Replicate()] * mesh.ndim)
        sums = reduce(x, dim=1)
        world.assert_holds(sums.full_tensor(), rows.sum(1))
        (gradient,) = torch.autograd.grad(sums, x, incoming)
        world.assert_holds(gradient.full_tensor(), seed[:, None].expand(24, 2))
        (gradient,) = torch.autograd.grad(reduce(x, transform="square"), x)
        world.assert_holds(gradient.full_tensor(), 2 * rows)
        with torch.no_grad():
            assert reduce(x, weights=weights).item() == (rows * seed[:, None]).sum().item()
            assert reduce(weights.expand(24, 2), weights=x).item() == (rows * seed[:, None]).sum().item()
            world.assert_holds(reduce(x, x.sum(1) * 0, dim=1).full_tensor(), rows.sum(1))
            world.assert_holds(norm(x * (1 + 0j), dim=1).full_tensor(), norm(rows, dim=1))
            assert collectives_of(partial(reduce, x)) == sum(size > 1 for size in mesh.shape)


def check_strided_shards_beside_other_placements(world):
    if torch.__version__ < "2.13" or not world.has_all_collectives:
        return
    whole = torch.arange(48.0).view(2, 12, 2)
    rows, weights = whole.view(24, 2), whole.view(24, 2) ** 2
    for own, other in product([Shard(2), Shard(1), Replicate()], [Shard(0), Replicate()]):
        leaf = world.spread(whole, world.grid, [own, Shard(1)]).requires_grad_()
        x, spread = leaf.view(24, 2), world.spread(weights, world.grid, [other, Replicate()])
        for first, second in ((x, spread), (spread, x)):
            total = reduce(first, weights=second)
            assert total.item() == (rows * weights).sum().item()
            (gradient,) = torch.autograd.grad(total, leaf)
            world.assert_holds(gradient.full_tensor(), whole**2)


def check_subtotals_are_not_rounded(world):
    floats = torch.tensor([2.0**24, 1, -(2.0**24), 0.5])
    integers = torch.tensor([2**62 + 1, 2**62, 2**62, 2**62, -(2**62), -(2**62), -(2**62), -(2**62)])
    assert reduce(world.spread(floats)).item() == 1.5
    assert reduce(world.spread(integers), dtype=torch.float32).item() == 1
    assert reduce(world.spread(integers)).item() == 1
    columns = world.spread(torch.stack([integers, -integers], 1))
    world.assert_holds(reduce(columns, dim=0, dtype=torch.float32), torch.tensor([1.0, -1.0]))
    world.assert_holds(mean(columns, dim=0, where=columns != 0), torch.tensor([0.125, -0.125]))
    assert norm(world.spread(torch.full((1000,), 10.0).half())).item() == 316.25


def check_exact_has_the_bits_of_the_whole(world):
    large = random_bits(20, torch.float32)
    whole = torch.cat([large, torch.randn(5), -large])[torch.randperm(45)].view(3, 15)
    values, weights = fractions(whole), torch.randn(15)
    on_device = weights.to(world.device)
    weighted = (values * fractions(weights)).sum() / (3 * fractions(weights).sum())
    for mesh, placements in world.layouts(2):
        x = world.spread(whole, mesh, placements)
        world.assert_holds(reduce(x, precision="exact"), nearest(values.sum()))
        world.assert_holds(norm(x, precision="exact"), true_norm([whole]))
        world.assert_holds(mean(x, precision="exact"), nearest(values.sum() / 45))
        world.assert_holds(mean(x, precision="exact", weights=on_device), nearest(weighted))
    for function in (reduce, mean, norm, partial(mean, weights=on_device)):
        call = partial(function, precision="exact", dtype=torch.float64, dim=(0, 1), keepdim=True)
        world.assert_holds(call(world.spread(whole)), call(whole.to(world.device)))
    for function in (reduce, mean, norm, partial(mean, weights=on_device)):
        for dim, dtype in ((0, torch.float32), (1, torch.float64)):
            call = partial(function, precision="exact", dtype=dtype, dim=dim)
            on_grid = world.spread(whole, world.grid, [Shard(0), Shard(1)])
            world.assert_holds(call(on_grid), call(whole.to(world.device)))
    world.assert_holds(reduce(world.spread(whole), dim=0, precision="exact"), nearest(values.sum(0)))
    rows = reduce(world.spread(whole), dim=1, precision="exact")
    world.assert_holds(rows, nearest(values.sum(1)))


def check_special_and_complex_values(world):
    for precision in ("high", "exact"):
        total = partial(reduce, precision=precision)
        for values, expected in (([1, math.inf, 2], math.inf), ([math.inf, 0, -math.inf], math.nan)):
            world.assert_holds(total(world.spread(torch.tensor(values))), torch.tensor(expected))
        world.assert_holds(total(world.spread(torch.empty(0, 2))), torch.tensor(0.0))
        z = world.spread(torch.tensor([3 + 4j, complex(5, math.nan), 12j]))
        assert total(z, ignore_nan=True).item() == 3 + 16j
        assert mean(z, ignore_nan=True, precision=precision).item() == 1.5 + 8j
        assert norm(world.spread(torch.tensor([3 + 4j, 0, 12j])), precision=precision).item() == 13


def check_masks_and_weights(world):
    whole, weights, mask = torch.randn(3, 5), torch.rand(3, 1), torch.rand(3, 5) < 0.7
    mask[:, 2], mask[0, 0] = False, True
    counted = mask.clone()
    counted[0, 0] = False
    shares = fractions(weights) * fractions(counted)
    totals, divisors = (fractions(whole) * shares).sum(0), shares.sum(0)
    means = nearest(
        [total / divisor if divisor else 7 for total, divisor in zip(totals, divisors, strict=True)]
    )
    whole[~counted] = math.nan
    for mesh, placements in world.layouts(2):
        x, plain_mask = world.spread(whole, mesh, placements), mask.to(world.device)
        replicas = world.spread(weights, mesh, [Replicate()] * mesh.ndim)
        for where in (plain_mask, world.spread(mask, mesh, placements)):
            terms = {"where": where, "weights": replicas, "ignore_nan": True}
            world.assert_holds(reduce(x, dim=0, **terms), nearest(totals))
            world.assert_holds(mean(x, dim=0, empty=7, **terms), means)
            world.assert_holds(mean(x, precision="exact", **terms), nearest(totals.sum() / divisors.sum()))
    ones = torch.ones(3, 5, device=world.device)
    assert reduce(ones, where=world.spread(mask)).item() == mask.sum().item()
    if world.has_all_collectives:
        by_columns = world.spread(mask, world.line, [Shard(1)])
        assert reduce(world.spread(ones), where=by_columns).item() == mask.sum().item()


def check_a_masked_norm(world):
    whole, mask = torch.randn(3, 5, dtype=torch.complex64), torch.rand(3, 5) < 0.7
    mask[0], mask[:, 2] = True, False
    for values in (whole.real, whole):
        kept = values.where(mask, 0)
        squares = fractions(kept.real) ** 2 + (fractions(kept.imag) ** 2 if kept.is_complex() else 0)
        length = nearest(roots(squares.sum()))
        for mesh, placements in world.layouts(2):
            x = world.spread(values.where(mask, math.nan), mesh, placements).requires_grad_()
            for where in (mask.to(world.device), world.spread(mask, mesh, placements)):
                world.assert_holds(norm(x, dim=0, where=where), nearest(roots(squares.sum(0))))
                world.assert_holds(norm(x, where=where, precision="exact"), length)
                world.assert_holds(torch.autograd.grad(norm(x, where=where), x)[0], kept / length, 2**-21)
    total = norm(world.spread(whole.real), ord=1, where=mask[0].to(world.device))
    world.assert_holds(total, true_norm([whole.real[:, mask[0]]], 1))


def check_by(world):
    whole, index = torch.randn(4, 3), torch.tensor([2, 0, -1, 2])
    rows, by = fractions(whole), Groups.from_index(index.to(world.device), 3)
    totals = nearest([rows[1], 0 * rows[0], rows[0] + rows[3]])
    x = world.spread(whole, world.line, [Shard(1)]).requires_grad_()
    for groups in (by, Groups.from_index(world.spread(index, world.line, [Replicate()]), 3)):
        result = reduce(x, by=groups)
        assert result.placements == (Shard(1),)
        world.assert_holds(result, totals)
    (gradient,) = torch.autograd.grad(result, x, world.spread(torch.ones(3, 3), world.line, [Shard(1)]))
    world.assert_holds(gradient, (index >= 0).float()[:, None].expand(4, 3))
    split_index = Groups.from_index(world.spread(index), 3)
    assert_refused(ValueError, "plain or replicated index", lambda: reduce(x, by=split_index))
    if world.size > 1:
        by_rows = world.spread(whole)
        assert_refused(ValueError, "dim 0 is sharded, and by", lambda: mean(by_rows, by=by))


def check_by_with_rows(world):
    """Small integers make torch's own sums exact. Three columns leave the fourth rank none."""
    whole, seed = small_integers(5, 3).float(), small_integers(2, 3).float()
    index, rows = torch.tensor([1, 0, -1, 1, 1, 0]), torch.tensor([4, 0, 2, -1, 1, 0])
    by = Groups.from_index(index.to(world.device), 2, rows=rows.to(world.device))
    for shape, placement in (((6, 3), Shard(1)), ((6, 1), Replicate())):
        plain = [whole.requires_grad_(), small_integers(*shape).float().requires_grad_()]
        totals = torch.zeros(3, 3).index_add(0, index % 3, whole[rows] * plain[1])[:2]
        expected = torch.autograd.grad(totals, plain, seed)
        x = world.spread(whole, world.line, [Shard(1)]).requires_grad_()
        weights = world.spread(plain[1], world.line, [placement]).requires_grad_()
        result = reduce(x, by=by, weights=weights)
        assert result.placements == (Shard(1),)
        world.assert_holds(result, totals)
        of_x, of_weights = torch.autograd.grad(
            result, (x, weights), world.spread(seed, world.line, [Shard(1)])
        )
        world.assert_holds(of_x, expected[0])
        if world.has_all_collectives:
            assert of_weights.full_tensor().tolist() == expected[1].tolist()


def check_many_outputs_meet_in_chunks(world):
    whole = torch.randn(4, 3, 5)
    with mock.patch.object(ranks, "MAX_GATHERED", 4 * world.size):
        world.assert_holds(reduce(world.spread(whole), dim=0), nearest(fractions(whole).sum(0)))


def check_out(world):
    whole = torch.arange(15.0).view(3, 5)
    x, plain, rows = world.spread(whole), torch.zeros(1, device=world.device), world.spread(torch.zeros(3))
    assert reduce(x, plain) is plain
    assert plain.item() == 105
    assert reduce(x, rows, dim=1) is rows
    world.assert_holds(rows, whole.sum(1))
    assert_refused(ValueError, "out must be a DTensor", lambda: reduce(x, plain.new_zeros(3), dim=1))
    assert_refused(RuntimeError, "out= does not", lambda: reduce(x.requires_grad_(), plain))


def check_gradients(world):
    whole, weights, mask = torch.randn(3, 5), torch.rand(5) + 0.5, torch.rand(3, 5) < 0.7
    mask[0] = True
    where = mask.to(world.device)
    for ours, theirs in (
        (lambda x, w: reduce(x, transform="square"), lambda x, w: x.square().sum()),
        (lambda x, w: mean(x, dim=1), lambda x, w: x.mean(1)),
        (lambda x, w: norm(x, dim=0), lambda x, w: x.norm(dim=0)),
        (lambda x, w: norm(x, precision="exact"), lambda x, w: x.norm()),
        (lambda x, w: reduce(x, weights=w, precision="exact"), lambda x, w: (x * w).sum()),
        (
            lambda x, w: mean(x, weights=w, where=where),
            lambda x, w: (x * w * mask).sum() / (w * mask).sum(),
        ),
    ):
        wide = [whole.double().requires_grad_(), weights.double().requires_grad_()]
        seed = torch.randn(theirs(*wide).shape)
        expected = torch.autograd.grad(theirs(*wide), wide, seed.double(), allow_unused=True)
        for mesh, placements in world.layouts(2):
            x = world.spread(whole, mesh, placements).requires_grad_()
            columns = [Shard(0) if placement == Shard(1) else Replicate() for placement in placements]
            w = world.spread(weights, mesh, columns).requires_grad_(world.has_all_collectives)
            result = ours(x, w)
            inputs, incoming = [x, w][: 1 + w.requires_grad], world.spread(seed, mesh, result.placements)
            own, *others = torch.autograd.grad(result, inputs, incoming, allow_unused=True)
            assert own.placements == x.placements
            world.assert_holds(own, expected[0].float(), 2**-22)
            if others and expected[1] is not None:  # torch adds the ranks' parts, in float32
                torch.testing.assert_close(
                    others[0].full_tensor().cpu(), expected[1].float(), rtol=0, atol=1e-6
                )

    z = world.spread(torch.tensor([3 + 4j, 0, 12j])).requires_grad_()
    world.assert_holds(torch.autograd.grad(norm(z), z)[0], torch.tensor([3 + 4j, 0, 12j]) / 13, 2**-22)
    zeros = world.spread(torch.zeros(12)).requires_grad_()
    norm(zeros).backward()
    assert not zeros.grad.to_local().any()


def check_an_empty_mean_gives_its_weights_no_gradient(world):
    whole = torch.tensor([[1, math.nan], [3, math.inf]])
    x, weights = world.spread(whole), world.spread(torch.tensor([[1.0, 0], [1, 0]])).requires_grad_()
    means = mean(x, dim=0, weights=weights, empty=7)
    world.assert_holds(means, torch.tensor([2.0, 7]))
    (gradient,) = torch.autograd.grad(means, weights, torch.ones_like(means))
    world.assert_holds(gradient, torch.tensor([[-0.5, 0], [0.5, 0]]), 2**-24)


def check_second_derivatives(world):
    if torch.__version__ < "2.13":  # an older DTensor.to_local may have none
        return
    whole, direction = torch.randn(2, 7, dtype=torch.float64)
    x, length = world.spread(whole).requires_grad_(), whole.norm()
    (gradient,) = torch.autograd.grad(norm(x), x, create_graph=True)
    (curvature,) = torch.autograd.grad(gradient, x, world.spread(direction))
    world.assert_holds(curvature, direction / length - whole * (whole @ direction) / length**3, 1e-12)


def check_refusals(world):
    x = world.spread(torch.ones(3, 5))
    other, wide = world.spread(torch.ones(3, 5), world.grid, [Shard(0), Shard(1)]), x.double()
    assert_refused(ValueError, "different meshes", lambda: reduce(x, weights=other))
    assert_refused(ValueError, "exact squares", lambda: norm(wide, precision="exact"))
    assert_refused(IndexError, "out of range", lambda: mean(x, dim=2))
    assert_refused(TypeError, "truncate", lambda: reduce(x, dtype=torch.int64))
    too_many = torch.ones(4, 1, device=world.device)  # each rank's own rows could fit it
    assert_refused(ValueError, "does not broadcast", lambda: reduce(x, weights=too_many))


def check_a_mesh_of_some_ranks(world):
    if world.size > 2:
        mesh = DeviceMesh(world.device.type, [0, 1])
        total = reduce(world.spread(torch.ones(3), mesh, [Shard(0)]))
        assert total.to_local().tolist() == (3 if world.rank < 2 else [])


def check_a_compiled_function_breaks_its_graph(world):
    compiled = torch.compile(lambda x: norm(x * 2) + 1, backend="eager")
    assert compiled(world.spread(torch.tensor([2.0, 3, 6]))).item() == 15


def check_partial(world):
    """The terms are the elements once the ranks' parts of them are added, not those parts."""
    parts, (outer, inner) = torch.randint(-9, 9, (world.size, 4, 3)).float(), world.grid.shape
    for operation, whole in (("sum", parts.sum(0)), ("max", parts.amax(0))):
        x = DTensor.from_local(parts[world.rank].to(world.device), world.line, [Partial(operation)])
        for precision in ("high", "exact"):
            world.assert_holds(norm(x, precision=precision), true_norm([whole]))
            world.assert_holds(reduce(x, dim=0, precision=precision), whole.sum(0))
    local = parts[world.rank].to(world.device)
    x = DTensor.from_local(local, world.grid, [Shard(0), Partial()]).requires_grad_()
    whole = parts.view(outer, inner, 4, 3).sum(1).flatten(0, 1)
    total = reduce(x, transform="square")
    assert total.item() == whole.square().sum().item()
    total.backward()
    world.assert_holds(x.grad, 2 * whole + 0.0, 2**-24)


def check_the_gradient_of_broadcast_partial_weights(world):
    whole = torch.arange(15.0).view(5, 3)
    for operation in ("sum", "avg", "max"):
        local = torch.full((3,), 2.0, device=world.device)
        weights = DTensor.from_local(local, world.line, [Partial(operation)]).requires_grad_()
        (gradient,) = torch.autograd.grad(reduce(world.spread(whole), weights=weights), weights)
        world.assert_holds(gradient.full_tensor(), whole.sum(0))


def check_an_embeddings_partial_rows(world):
    """Their placement carries a mask of the rows that this rank looked up."""
    table, rows = torch.randn(12, 2), torch.tensor([7, 0, 11])
    for call in (norm, lambda x: norm([x])):
        x = torch.nn.functional.embedding(world.spread(rows, world.line, [Replicate()]), world.spread(table))
        world.assert_holds(call(x), true_norm([table[rows]]))
