"""clip_grad_norm_ over several ranks."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

from cute_vsum import clip_grad_norm_
from tests.sharded.lists import mixed
from tests.sharded.world import true_norm


def parameters_with(gradients):
    parameters = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


def expected_norm(wholes, order):
    if order == math.inf:
        return torch.stack([whole.float().abs().max() for whole in wholes]).max()
    return true_norm(wholes, order)


def assert_scaled(world, gradients, wholes, factor):
    """The factor and the product are each rounded to the gradient's type."""
    for gradient, whole in zip(gradients, wholes, strict=True):
        world.assert_holds(
            gradient, (whole.double() * factor).to(whole.dtype), 2 * torch.finfo(whole.dtype).eps
        )


def check_mixed_meshes(world):
    for order, precision in ((2, "high"), (2, "exact"), (1, "high"), (math.inf, "high")):
        wholes, gradients = mixed(world)
        gradients[-1] = gradients[-1].clone()
        total = clip_grad_norm_(parameters_with(gradients), 0.5, order, precision=precision)
        assert type(total) is torch.Tensor
        world.assert_holds(total, expected_norm(wholes, order))
        assert_scaled(world, gradients, wholes, 0.5 / (total.item() + 1e-6))


def check_stages(world):
    """The last of several ranks has no parameter."""
    wholes = list(torch.randn(max(world.size - 1, 1), 9))
    own = wholes[world.rank : world.rank + 1]
    for order in (1, 2, math.inf):
        gradients = [whole.to(world.device, copy=True) for whole in own]
        total = clip_grad_norm_(parameters_with(gradients), 0.5, order, group=dist.group.WORLD)
        world.assert_holds(total, expected_norm(wholes, order))
        assert_scaled(world, gradients, own, 0.5 / (total.item() + 1e-6))


def check_a_frozen_stage_meets_on_its_parameters_device(world):
    """Offloaded stages meet on the CPU, though CUDA has started."""
    parameters = [torch.ones(4)] if world.rank else parameters_with([torch.tensor([3.0, 4])])
    with mock.patch("torch.cuda.is_initialized", return_value=True):
        totals = [clip_grad_norm_(parameters, 9, order, group=dist.group.WORLD) for order in (2, math.inf)]
    assert [(total.item(), total.device.type) for total in totals] == [(5, "cpu"), (4, "cpu")]


def check_a_refused_stage_does_not_hang_the_others(world):
    for order, precision in ((2, "high"), (2, "exact"), (math.inf, "exact")):
        call = partial(
            clip_grad_norm_, max_norm=1, norm_type=order, precision=precision, group=dist.group.WORLD
        )
        parameters = parameters_with([torch.ones(3, device=world.device)])
        if world.rank:
            assert call(parameters).isnan()
        else:
            with pytest.raises(TypeError, match="parameters must be tensors"):
                call([*parameters, None])


def check_every_rank_sees_a_nan(world):
    for order in (2, math.inf):
        parameters = parameters_with([world.spread(torch.tensor([1, 2, math.nan]))])
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(parameters, 1, order, error_if_nonfinite=True)


def check_fully_shard(world):
    if not world.has_all_collectives:
        return
    for mesh in (world.line, world.grid) if world.size == 4 else (world.line,):
        layers = torch.nn.Linear(5, 3), torch.nn.Tanh(), torch.nn.Linear(3, 7)
        model, batch = torch.nn.Sequential(*layers).to(world.device), torch.randn(4, 5).to(world.device)
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
        model(batch * (1 + world.rank)).square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        wholes = [gradient.full_tensor().to("cpu", copy=True) for gradient in gradients]
        total = clip_grad_norm_(model.parameters(), 0.1, precision="exact")
        world.assert_holds(total, true_norm(wholes))
        assert_scaled(world, gradients, wholes, 0.1 / (total.item() + 1e-6))
        after = torch.nn.utils.get_total_norm(gradients).full_tensor().item()
        assert after == pytest.approx(0.1, rel=1e-5)


def check_partial(world):
    local = torch.tensor([3.0, 4], device=world.device)
    gradient = DTensor.from_local(local.clone(), world.line, [Partial()])
    assert clip_grad_norm_(parameters_with([gradient]), 1).item() == 5 * world.size
    assert gradient.placements == (Partial(),)
    torch.testing.assert_close(gradient.to_local(), local / (5 * world.size + 1e-6), rtol=2**-22, atol=0)
