"""Gradient clipping, and many tensors into an ExactSum, in wall time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.api import clip_grad_norm_, reduce_all
from cute_vsum.bench import data
from cute_vsum.bench.race import OURS, Expected, Race, expect
from cute_vsum.bench.setting import Setting
from cute_vsum.exact_sum import ExactSum
from cute_vsum.sharding import local_of


def clipping(setting: Setting) -> Iterator[Race]:
    device = setting.device
    gradients = [torch.randn(setting.scaled(size), device=device) for size in data.gpt2_small_sizes()]
    yield _clip_race("clip GPT-2 small", gradients, Tensor.clone)

    total, expected = ExactSum(device), expect(torch.cat(gradients))
    race = Race("ExactSum.add of GPT-2 small", gradients, ("wall",))
    race.enter({OURS: lambda: total.add(*gradients).result()}, expected)
    race.calls[OURS] = partial(total.add, *gradients)  # the result was only for the check
    yield race.enter({"exact reduce_all": partial(reduce_all, gradients, precision="exact")}, expected)

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    gradients = [torch.randn(size, 16, device=device) for size in torch.randint(1, 256, (1000,)).tolist()]
    with _one_rank(device):
        mesh = init_device_mesh(device.type, (1,))
        yield _clip_race(
            "clip 1000 DTensors", gradients, lambda x: DTensor.from_local(x.clone(), mesh, [Shard(0)])
        )


def _clip_race(name: str, gradients: list[Tensor], copy: Callable[[Tensor], Tensor]) -> Race:
    """Each contender has its own copies. Both scale them on every call, whatever the norm."""
    race, norm = Race(name, gradients, ("wall",)), expect(torch.cat(gradients), square=True).total.sqrt()
    clips: dict[str, Callable[..., Tensor]] = {OURS: clip_grad_norm_, "torch": torch.nn.utils.clip_grad_norm_}
    for contender, clip in clips.items():
        parameters = [torch.nn.Parameter(copy(gradient)) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = copy(gradient)
        race.enter({contender: partial(_clip, clip, parameters)}, Expected(norm, 1e-4 * norm))
    return race


def _clip(clip: Callable[..., Tensor], parameters: list[torch.nn.Parameter]) -> Tensor:
    return local_of(clip(parameters, 1.0))  # torch returns a DTensor


@contextmanager
def _one_rank(device: torch.device) -> Iterator[None]:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
