"""A rank's meshes, and the right answers for tensors that are spread over them."""

import math
from contextlib import contextmanager
from fractions import Fraction
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cute_vsum.distributed import exchange
from tests.oracle import bits, rounded


class World:
    """`line` has all the ranks. `grid` is 2 by 2 for four of them, and else has one axis of a single rank."""

    def __init__(self, folder, backend, device):
        self.folder, self.backend, self.device = folder, backend, torch.device(device)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.has_all_collectives = device == "cpu" or backend == "nccl"
        self.line = init_device_mesh(device, (self.size,))
        shape = (2, 2) if self.size == 4 else (1, self.size)
        self.grid = init_device_mesh(device, shape, mesh_dim_names=("outer", "inner"))

    def layouts(self, rank):
        """Yield every mesh and placements for a tensor of this rank."""
        choices = [Replicate(), *map(Shard, range(rank))]
        for mesh in (self.line, self.grid):
            for placements in product(choices, repeat=mesh.ndim):
                yield mesh, placements

    def spread(self, whole, mesh=None, placements=None):
        """Take this rank's part of a tensor that all ranks have: by default, some of its rows."""
        mesh, placements = (self.line, [Shard(0)]) if mesh is None else (mesh, placements)
        copy = whole.detach().to(self.device, copy=True)
        return distribute_tensor(copy, mesh, placements, src_data_rank=None)

    def assert_holds(self, result, whole, tolerance=0.0):
        """Compare bits, or values, with this rank's part of the right answer. That needs no collective."""
        whole = whole.detach()
        assert (result.shape, result.dtype) == (whole.shape, whole.dtype), (result, whole)
        if isinstance(result, DTensor):
            assert not any(placement.is_partial() for placement in result.placements), result
            whole = self.spread(whole, result.device_mesh, result.placements).to_local()
            result = result.to_local()
        if tolerance:
            torch.testing.assert_close(result.detach().cpu(), whole.cpu(), rtol=tolerance, atol=0)
        else:
            assert bits(result) == bits(whole), f"{result.tolist()} is not {whole.tolist()}"


def fractions(tensor):
    values = tensor.detach().double() if tensor.is_floating_point() else tensor
    return np.array([Fraction(value) for value in values.flatten().tolist()], object).reshape(tensor.shape)


def nearest(values, dtype=torch.float32):
    """Round an array of fractions, or one."""
    values = np.asarray(values, object)
    floats = [rounded(Fraction(value), dtype) for value in values.flat]
    return torch.tensor(floats, dtype=dtype).view(values.shape)


def roots(squares):
    def root(value):
        return Fraction(math.isqrt(int(Fraction(value) * 4**600)), 2**600)

    return np.vectorize(root, [object])(squares)


def true_norm(tensors, order=2, dtype=torch.float32):
    total = sum(abs(value) ** order for tensor in tensors for value in fractions(tensor).flat)
    return nearest(roots(total) if order == 2 else total, dtype)


class _Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if DTensor in types:  # it comes back with what it does to its shards
            return NotImplemented
        self.count += "c10d" in operator.namespace and "wait" not in operator.name()
        return operator(*arguments, **keywords or {})


def collectives_of(function):
    with _Collectives() as seen:
        function()
    return seen.count


def traffic_of(function):
    """Return the bytes that a rank sends in our exchanges."""
    sent = []

    def all_to_all(out, own, received, sizes, group, run=dist.all_to_all_single):
        sent.append(sum(sizes) - sizes[group.rank()])
        run(out, own, received, sizes, group)

    def all_gather(out, own, group, run=exchange._all_gather):
        sent.append(out.nbytes - own.nbytes)
        run(out, own, group)

    with (
        mock.patch.object(dist, "all_to_all_single", all_to_all),
        mock.patch.object(exchange, "_all_gather", all_gather),
    ):
        function()
    return sum(sent)


@contextmanager
def without_waiting(world):
    """Make torch raise if the host waits for the GPU, as it must under gloo."""
    if world.backend == "nccl":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if world.backend == "nccl":
            torch.cuda.set_sync_debug_mode("default")


def assert_refused(error, message, function):
    """It must come before any collective."""

    def call():
        with pytest.raises(error, match=message):
            function()

    assert collectives_of(call) == 0
