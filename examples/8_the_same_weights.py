# %% [markdown]
# # The same weights on any number of GPUs
#
# A small transformer, with dropout and clipping, is trained on 1, 2, 3 and 4 ranks. Plain torch ends with
# other weights each time. With ordered gradients they are always those of one process.
#
#     torchrun --nproc-per-node=4 examples/8_the_same_weights.py
#
# It needs torch 2.9. Ranks share a GPU if there are too few, and without one they run on the CPU.

# %%
import hashlib
import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import cute_vsum

STEPS, MICROBATCHES, WORDS, WIDTH = 4, 12, 50, 32  # every world size divides the microbatches of a step

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
gpus, say = torch.cuda.device_count(), print if rank == 0 else lambda *words: None
device = "cuda" if gpus else "cpu"
torch.set_num_threads(1)  # the bits of a CPU's matrix products depend on this
if gpus:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
if 0 < gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):  # NCCL must take each rank for a machine of its own
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
store = None if "RANK" in os.environ else dist.HashStore()
dist.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=ranks)
groups = {size: dist.new_group(range(size)) for size in range(1, ranks + 1) if MICROBATCHES % size == 0}


# %% [markdown]
# ## The model and its wrappers


# %%
def prepared(wrapper, group, ordered):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS)).to(device)
    if wrapper == "DDP":
        model = DistributedDataParallel(model, process_group=group)
    elif wrapper == "FSDP2":
        for module in (*layers, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    if wrapper and ordered:
        cute_vsum.distributed.order_gradients(model, average=False)  # an average over 3 would round
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def digest(model):
    weights = (own.full_tensor() if hasattr(own, "full_tensor") else own for own in model.parameters())
    return hashlib.sha256(b"".join(own.detach().cpu().numpy().tobytes() for own in weights)).hexdigest()[:12]


# %% [markdown]
# ## The loop
#
# Microbatch i runs on rank i mod the world size. Its number gives its data and its dropout, and its gradient
# repeats: the override replaces torch's atomics, and attention uses its plain kernel. The norm is exact, so
# that shards do not change it.


# %%
def train(model, optimizer, steps, size, ordered):
    for step in steps:
        for number in range(step * MICROBATCHES + rank, (step + 1) * MICROBATCHES, size):
            torch.manual_seed(number)
            tokens = torch.randint(WORDS, (4, 16), device=device)
            with cute_vsum.override(only="unrepeatable"), sdpa_kernel(SDPBackend.MATH):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
                (loss / (MICROBATCHES if ordered else MICROBATCHES // size)).backward()
        if ordered:
            cute_vsum.clip_grad_norm_(model.parameters(), 0.1, precision="exact")
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return digest(model)


alone = train(*prepared(None, None, True), range(STEPS), 1, True) if rank == 0 else None
say(f"one process, no wrapper: {alone}")
for wrapper in ("DDP", "FSDP2"):
    for size, group in groups.items():
        if rank < size:
            plain, ours = (
                train(*prepared(wrapper, group, own), range(STEPS), size, own) for own in (False, True)
            )
            say(f"{wrapper:>5} on {size}: ordered {ours}, plain torch {plain}")
            assert rank > 0 or ours == alone

# %% [markdown]
# ## Resuming at another world size
#
# Half of the steps run under FSDP2 on all ranks, and the rest under DDP on fewer.

# %%
before, after = max(groups), max(sorted(groups)[:-1], default=1)
with tempfile.TemporaryDirectory() as own_folder:
    folder = [own_folder]
    dist.broadcast_object_list(folder)
    if rank < before:
        model, optimizer = prepared("FSDP2", groups[before], True)
        train(model, optimizer, range(STEPS // 2), before, True)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder[0], process_group=groups[before])
    if rank < after:
        model, optimizer = prepared("DDP", groups[after], True)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder[0], process_group=groups[after])
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        resumed = train(model, optimizer, range(STEPS // 2, STEPS), after, True)
        say(f"saved on {before}, resumed on {after}: {resumed}")
        assert rank > 0 or resumed == alone
    dist.barrier()
dist.destroy_process_group()
