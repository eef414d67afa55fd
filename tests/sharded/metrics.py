"""ExactSum over several ranks."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.distributed.checkpoint as dcp

from cute_vsum import ExactSum
from tests.sharded.world import assert_refused


def check_all_reduce(world):
    large = torch.randn(3000, dtype=torch.float64) * 1e200
    x = torch.cat([large, torch.randn(3000, dtype=torch.float64), -large])
    own = x.tensor_split([7, 7, 5000][: world.size - 1])[world.rank]
    for device in (world.device, "cpu"):
        assert ExactSum(device).add(own.to(device)).all_reduce().result().item() == math.fsum(x.tolist())
    alone = [dist.new_group([member]) for member in range(world.size)][world.rank]
    ones = torch.ones(world.rank + 1, device=world.device)
    assert ExactSum(world.device).add(ones).all_reduce(alone).result().item() == len(ones)


def check_a_dtensor_is_refused_with_the_way_that_works(world):
    x, total = world.spread(torch.arange(5.0)), ExactSum(world.device)
    assert_refused(TypeError, r"add its \.to_local\(\) and call all_reduce", lambda: total.add(x))
    assert total.add(x.to_local()).all_reduce(world.line.get_group()).result().item() == 10


def check_distributed_checkpoints(world):
    if not world.has_all_collectives:
        return
    total = ExactSum(world.device).add(torch.tensor(world.rank + 0.5, device=world.device))
    restored, key = ExactSum(world.device), f"total.{world.rank}"
    dcp.save({key: total}, checkpoint_id=world.folder / "checkpoint")
    dcp.load({key: restored}, checkpoint_id=world.folder / "checkpoint")
    assert restored.result().item() == world.rank + 0.5
    if world.size > 1:
        dcp.save({"shared": total}, checkpoint_id=world.folder / "mixed")
        with pytest.raises(ValueError, match="give each rank a key of its own"):
            dcp.load({"shared": restored}, checkpoint_id=world.folder / "mixed")


def check_an_asynchronous_collective(world):
    pending = collectives.all_reduce(torch.ones(3, device=world.device), "sum", dist.group.WORLD)
    assert type(pending) is collectives.AsyncCollectiveTensor
    total = ExactSum(world.device).add(pending, transform="square")
    assert total.result().item() == 3 * world.size**2
