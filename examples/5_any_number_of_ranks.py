# %% [markdown]
# # The same bits from any number of ranks
#
# A float all-reduce rounds each rank's share, so the total changes with the world size. An exact sum
# sends integers, and rounds once at the end. Run this as it is, or on real ranks:
#
#     torchrun --nproc-per-node=3 examples/5_any_number_of_ranks.py

# %%
import math
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import cute_vsum

gpus = torch.cuda.device_count()
device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu"
say = print if os.environ.get("RANK", "0") == "0" else lambda *words: None
if not gpus:
    say("No GPU: this runs the CPU path on a small input, and skips the kernels.")

generator = torch.Generator().manual_seed(0)  # every rank makes the same data, and sums its own shard
count = 1_000_003 if gpus else 10_007
data = torch.randn(count, generator=generator) * 10.0 ** torch.randint(-6, 6, (count,), generator=generator)
truth = math.fsum(data.tolist())

# %% [markdown]
# ## In one process
#
# An `ExactSum` is a running total. Its `merge` does what the all-reduce does, so one process can play any
# number of ranks.

# %%
for world_size in (1, 2, 3, 8, 64):
    shards = data.to(device).tensor_split(world_size)
    total = cute_vsum.ExactSum(device)
    for shard in shards:
        total.merge(cute_vsum.ExactSum(device).add(shard))
    assert total.result().item() == truth
    rounded, exact = sum(shard.sum() for shard in shards), total.result(torch.float32)
    say(f"{world_size:>2} shards: torch.sum {rounded.item():.1f}, exact {exact.item():.1f}")

# %% [markdown]
# ## Across processes
#
# Each rank adds its shard to an `ExactSum`, and all-reduces that. Given a DTensor, `reduce` does both steps.

# %%
if "RANK" in os.environ:
    if gpus:
        torch.cuda.set_device(device)
    has_own_gpu = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])  # as NCCL needs
    dist.init_process_group("nccl" if has_own_gpu else "cpu:gloo,cuda:gloo")
    shard = data.tensor_split(dist.get_world_size())[dist.get_rank()].to(device)
    total = cute_vsum.ExactSum(device).add(shard).all_reduce()
    assert total.result().item() == truth

    mesh = init_device_mesh("cuda" if gpus else "cpu", (dist.get_world_size(),))
    sharded = distribute_tensor(data.to(device), mesh, [Shard(0)], src_data_rank=None)
    assert cute_vsum.reduce(sharded, precision="exact", dtype=torch.float64).item() == truth
    say(f"{dist.get_world_size()} ranks agree with math.fsum: {truth.hex()}")
    dist.barrier()  # gloo aborts a process that ends while one of its threads still holds a tensor
    dist.destroy_process_group()
else:
    say("Not under torchrun: skipping the all-reduce.")
