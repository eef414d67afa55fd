"""Small models, and training loops that run alike in one process and under a wrapper."""

import copy
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cute_vsum import distributed

WIDTH, WORDS = 7, 11  # which no world size divides


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """It has a tied weight, a frozen one, one whose gradient is -0.0, and a block that runs twice."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.idle = nn.ModuleList([Block(), Block()]), nn.Parameter(torch.ones(1))
        self.head.weight, self.reentrant = self.words.weight, reentrant
        self.blocks[0].norm.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.words(tokens)
        for block in (*self.blocks, *self.blocks[: not self.reentrant]):
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x).float().square().mean() + (self.idle * -0.0).squeeze()


class Experts(nn.Module):
    """A microbatch uses the one that its first token picks, and none uses the last."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, 2) for _ in range(6))

    def forward(self, tokens):
        return self.blocks[int(tokens[0]) % 5](tokens.float().sin()).square().mean()


class Loop(NamedTuple):
    average: bool = False
    skips_sync: bool = False
    set_to_none: bool = True
    autocast: bool = False
    turns: int = 2  # the microbatches of each rank in a step


def ddp(**options):
    return lambda model, world: DistributedDataParallel(model, **options)


def fsdp(**options):
    def shard(model, world):
        for module in (*model.blocks, model):
            fully_shard(module, **{"mesh": world.line} | options)
        return model

    return shard


def tokens_of(number, device):
    return torch.randperm(WORDS, generator=torch.Generator().manual_seed(number))[:WIDTH].to(device)


def gradients_of_steps(model, loop, world, rank=0, size=1):
    """Return each parameter's gradient in each of two steps."""
    parameters, count, found = list(model.parameters()), loop.turns * world.size, []
    optimizer = torch.optim.SGD(parameters, 0.25, foreach=False)
    for step in range(2):
        for number in range(rank, count, size):
            with _syncing(model, not loop.skips_sync or number + size >= count):
                with torch.autocast(world.device.type, torch.bfloat16, loop.autocast):
                    loss = model(tokens_of(step * count + number, world.device))
                (loss / (count // size if loop.average else count)).backward()
        found += [None if own.grad is None else own.grad.clone() for own in parameters]
        optimizer.step()
        optimizer.zero_grad(loop.set_to_none)
    return found


def _syncing(model, wanted):
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(wanted)
    return nullcontext() if wanted or not isinstance(model, DistributedDataParallel) else model.no_sync()


def ordered(world, wrap, model=None, average=False):
    wrapped = wrap((model or Model()).to(world.device), world)
    distributed.order_gradients(wrapped, average=average)
    return wrapped


def assert_as_one_process(world, wrap, loop=None, model=None, alone=lambda model, world: model):
    loop, model = loop or Loop(), (model or Model()).to(world.device)
    expected = gradients_of_steps(alone(copy.deepcopy(model), world), loop, world)
    found = gradients_of_steps(ordered(world, wrap, model, loop.average), loop, world, world.rank, world.size)
    for own, whole in zip(found, expected, strict=True):
        assert (own is None) == (whole is None)
        if whole is not None:
            world.assert_holds(own, whole.to_local() if isinstance(whole, DTensor) else whole)
