"""One rank's life. It has a time limit, whatever becomes of the process that started it."""

import faulthandler
import os
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.sharded import CHECKS
from tests.sharded.world import World

RANK_SECONDS = {"cpu": 200, "cuda": 480}  # a GPU's ranks compile kernels


def run_rank(folder, backend, device, size, names, rank):
    faulthandler.enable()
    faulthandler.dump_traceback_later(RANK_SECONDS[device], exit=True)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
        # NCCL lets ranks share a card if it takes each for a machine of its own.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    # Under the plain name "gloo", a mesh would take NCCL for CUDA tensors.
    backends = "cpu:gloo,cuda:gloo" if backend == "gloo" else backend
    store, timeout = f"file://{folder}/store", timedelta(seconds=60)
    dist.init_process_group(backends, init_method=store, rank=rank, world_size=size, timeout=timeout)
    world = World(folder, backend, device)
    failures = 0
    for name in names:
        torch.manual_seed(0)
        try:
            CHECKS[name](world)
            print(f"{name}, rank {rank}: passed", flush=True)
        except BaseException:  # pytest's own failures are no Exception
            print(f"{name}, rank {rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            failures += 1
        dist.all_reduce(torch.zeros(1, device=device))
    dist.destroy_process_group()
    sys.exit(failures)
