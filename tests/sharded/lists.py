"""Lists of DTensors, and norms over a process group."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from cute_vsum import norm, reduce_all
from tests.oracle import random_bits
from tests.sharded.world import assert_refused, collectives_of, fractions, nearest, true_norm


def mixed(world, make=torch.randn):
    """Return whole tensors, and the same on every mesh and placement, on a slice of a mesh, and plain."""
    layouts = [*world.layouts(2), (world.grid["inner"], [Shard(0)])]
    wholes = [
        make(3, 5).to(torch.bfloat16 if index % 3 else torch.float32) for index in range(len(layouts) + 1)
    ]
    spread = [world.spread(whole, *layout) for whole, layout in zip(wholes, layouts, strict=False)]
    return wholes, [*spread, wholes[-1].to(world.device)]


def check_each_element_counts_once(world):
    wholes, tensors = mixed(world)
    totals = [fractions(whole).sum() for whole in wholes]
    for precision in ("high", "exact"):
        total = reduce_all(tensors, precision=precision)
        assert type(total) is torch.Tensor
        world.assert_holds(total, nearest(sum(totals)))
        world.assert_holds(reduce_all(tensors, precision=precision, each=True), nearest(totals))
        for order in (1, 2):
            world.assert_holds(norm(tensors, ord=order, precision=precision), true_norm(wholes, order))
        each = torch.stack([true_norm([whole]) for whole in wholes])
        world.assert_holds(norm(tensors, precision=precision, each=True), each)
    out = torch.zeros(1, device=world.device)
    assert reduce_all(tensors, out) is out
    world.assert_holds(out[0], nearest(sum(totals)))


def check_exact_has_the_bits_of_the_whole(world):
    wholes, tensors = mixed(world, lambda *shape: random_bits(15, torch.float32).view(shape) / 256)
    on_device = [whole.to(world.device) for whole in wholes]
    call = partial(norm, precision="exact", dtype=torch.float64)
    world.assert_holds(call(tensors), call(on_device))
    rest = world.spread(torch.tensor([2.0**-140, 2.0**-149]))
    assert reduce_all([*tensors, rest, *(-x for x in on_device)], precision="exact").item() == 513 * 2.0**-149
    infinite = torch.tensor([1, math.inf])
    assert (
        reduce_all([world.spread(infinite), infinite.to(world.device)], precision="exact").item() == math.inf
    )


def check_integers_and_complex(world):
    integers = [world.spread(torch.tensor([2**60 + 1, 0, -(2**60)])), world.spread(torch.tensor([True] * 3))]
    world.assert_holds(reduce_all(integers), torch.tensor(4))
    world.assert_holds(reduce_all(integers, dtype=torch.float64), torch.tensor(4.0).double())
    z, x = world.spread(torch.tensor([3 + 4j, 0, 0])), world.spread(torch.tensor([0, 12.0]))
    for precision in ("high", "exact"):
        assert reduce_all([z, x, *integers], precision=precision).item() == 19 + 4j
        assert reduce_all([z, *integers, x], precision=precision, each=True).tolist() == [3 + 4j, 1, 3, 12]
        assert norm([z, x], precision=precision).item() == 13


def check_collectives_do_not_grow_with_the_list(world):
    _, tensors = mixed(world)
    for call in (norm, partial(norm, precision="exact"), partial(norm, each=True)):
        assert collectives_of(partial(call, tensors * 3)) == collectives_of(partial(call, tensors))
    rows = [
        world.spread(torch.ones(size, dtype=dtype)) for size in (1, 5) for dtype in (torch.half, torch.float)
    ]
    assert collectives_of(partial(norm, rows)) == (world.size > 1)


def check_refusals(world):
    x = world.spread(torch.ones(3))
    wide, leaf, group = x.double(), x.clone().requires_grad_(), dist.group.WORLD
    assert_refused(ValueError, r"tensors\[1\] is float64", lambda: norm([x, wide], precision="exact"))
    assert_refused(TypeError, r"tensors\[1\] must be a torch.Tensor", lambda: reduce_all([x, 1.0]))
    assert_refused(RuntimeError, "torch.no_grad", lambda: norm([x, leaf]))
    assert_refused(ValueError, "each does not go with group", lambda: norm([x], each=True, group=group))
    assert_refused(ValueError, "without each or group", lambda: norm(x, dim=0, group=group))
    assert_refused(TypeError, "must be a ProcessGroup", lambda: norm([x], group=world.line))
    with torch.no_grad():
        assert reduce_all([x, leaf]).item() == 6


def check_stages(world):
    """The last of several ranks has no tensor, and the others differ in their types."""
    types = [torch.bfloat16, torch.float32, torch.int32]
    stages = [
        [(9 * torch.randn(7)).to(types[rank]) for _ in range(rank + 1)]
        for rank in range(max(world.size - 1, 1))
    ]
    own = [x.to(world.device) for x in [*stages, []][world.rank]]
    everything = [x for stage in stages for x in stage]
    for order, precision in ((2, "high"), (2, "exact"), (1, "high")):
        result = norm(own, ord=order, precision=precision, group=dist.group.WORLD)
        world.assert_holds(result, true_norm(everything, order))
    assert norm([], group=dist.group.WORLD).item() == 0
    assert norm(torch.ones(2, device=world.device), ord=1, group=dist.group.WORLD).item() == 2 * world.size


def check_stages_of_dtensors(world):
    """A group may also span the ranks that shard a stage."""
    stages = torch.randn(world.grid.size(0), 2, 3, 5)
    first, second = stages[world.grid.get_local_rank("outer")]
    mesh = world.grid["inner"]
    own = [world.spread(first, mesh, [Shard(0)]), world.spread(second, mesh, [Replicate()])]
    for group in (world.grid.get_group("outer"), dist.group.WORLD):
        for precision in ("high", "exact"):
            world.assert_holds(norm(own, precision=precision, group=group), true_norm([stages]))


def check_a_refused_stage_does_not_hang_the_others(world):
    for precision in ("high", "exact"):
        call = partial(norm, precision=precision, group=dist.group.WORLD)
        if world.rank:
            assert call([torch.ones(3, device=world.device)]).isnan()
        else:
            with pytest.raises(TypeError, match="not NoneType"):
                call([torch.ones(3, device=world.device), None])
        if world.rank:
            assert call([torch.ones(3, device=world.device)]).isnan()
        else:
            with pytest.raises(TypeError, match="must be an iterable"):
                call(None)


def check_a_mesh_of_some_ranks(world):
    if world.size < 3:
        return
    some = world.spread(torch.tensor([3.0, 4]), DeviceMesh(world.device.type, [0, 1]), [Shard(0)])
    tensors = [some, world.spread(torch.tensor([0, 0, 12.0]))]
    assert norm(tensors, group=dist.group.WORLD).item() == 13
    if world.rank < 2:
        assert norm(tensors).item() == 13
    else:
        with pytest.raises(ValueError, match=r"not in the mesh of tensors\[0\]"):
            norm(tensors)


def check_partial(world):
    outer, inner = world.grid.shape
    parts = [torch.randint(-9, 9, (world.size, *shape)).float() for shape in ((4, 3), (2,), (1, 1, 5))]
    wholes = [part.view(outer, inner, -1).sum(1) for part in parts]
    tensors = [
        DTensor.from_local(part[world.rank].to(world.device), world.grid, [Shard(0), Partial()])
        for part in parts
    ]
    for precision in ("high", "exact"):
        world.assert_holds(norm(tensors, precision=precision), true_norm(wholes))
    world.assert_holds(norm(tensors, each=True), torch.stack([true_norm([whole]) for whole in wholes]))
    assert collectives_of(partial(norm, tensors)) == collectives_of(partial(norm, tensors[:1]))
    pending = [x.redistribute(placements=[Shard(0), Replicate()], async_op=True) for x in tensors]
    world.assert_holds(norm(pending), true_norm(wholes))
