"""Races our collectives and ordered gradients against torch's, with a rank on each card.

    torchrun --nproc-per-node=8 -m cute_vsum.bench.cards

Without a GPU it runs small inputs over gloo, and its times mean nothing.
"""

import copy
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from cute_vsum import distributed
from cute_vsum.bench import report
from cute_vsum.bench.race import OURS, Calls
from cute_vsum.bench.setting import Setting

REPEATS = 11
MEBIBYTES = 1, 25, 200
LAYERS, WIDTH, TOKENS = 12, 1024, 4096  # of the model, and of a microbatch


def collectives(setting: Setting) -> Iterator[tuple[str, int, Calls]]:
    ranks = dist.get_world_size()
    for size in MEBIBYTES:
        whole = torch.empty(ranks, setting.scaled(size * 2**19 // ranks), device=setting.device).bfloat16()
        own = torch.empty_like(whole[0])
        for name, result, ours, torchs in (
            ("all_reduce", whole, partial(distributed.all_reduce, whole), partial(dist.all_reduce, whole)),
            (
                "reduce_scatter",
                own,
                partial(distributed.reduce_scatter, own, whole),
                partial(_scatter, own, whole),
            ),
        ):
            calls: Calls = {OURS: ours, "exact": partial(ours, precision="exact"), "torch": torchs}
            for contender, call in calls.items():
                own.zero_(), whole.fill_(1), call()
                if not (result == ranks).all():
                    raise SystemExit(f"{contender} is wrong on {name} of {size} MiB")
            yield f"{name} of {size} MiB of bfloat16", whole.nbytes, calls


def steps(setting: Setting) -> Iterator[tuple[str, int, Calls]]:
    """Torch's loop communicates only in its last microbatch."""
    width, is_real = max(setting.scaled(WIDTH), 16), setting.device.type == "cuda"
    layer = partial(nn.TransformerEncoderLayer, width, 16, 4 * width, batch_first=True, device=setting.device)
    model = nn.Sequential(*(layer() for _ in range(LAYERS if is_real else 1)))
    batch = torch.randn(4, setting.scaled(TOKENS // 4), width, device=setting.device)
    size = sum(parameter.nbytes for parameter in model.parameters())
    for wrap in (DistributedDataParallel, _fully_shard)[
        : 1 + hasattr(FSDPModule, "set_custom_reduce_scatter")
    ]:
        ordered, plain = wrap(copy.deepcopy(model)), wrap(copy.deepcopy(model))
        distributed.order_gradients(ordered)
        for count in (1, 4):
            calls: Calls = {
                OURS: partial(_step, ordered, batch, count),
                "torch": partial(_step, plain, batch, count),
            }
            yield f"{wrap.__name__.strip('_')}, {count} microbatches on each rank", size, calls


def _scatter(own: Tensor, whole: Tensor) -> None:
    dist.reduce_scatter(own, list(whole))


def _fully_shard(model: Any) -> Any:
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _step(model: Any, batch: Tensor, count: int) -> None:
    model.zero_grad()
    for left in reversed(range(count)):
        if is_sharded := isinstance(model, FSDPModule):
            model.set_requires_gradient_sync(not left)
        with model.no_sync() if left and not is_sharded else nullcontext():
            with torch.autocast(batch.device.type, torch.bfloat16):
                loss = model(batch).square().mean()
            loss.backward()


def _microseconds(call: Callable[[], object], device: torch.device) -> float:
    """Return the median wall time from a barrier on. Every rank must make the same calls, in one order."""
    wait, times = torch.get_device_module(device).synchronize, []
    for _ in range(REPEATS if device.type == "cuda" else 1):
        dist.barrier()
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(
            "start this with torchrun, as in: torchrun --nproc-per-node=8 -m cute_vsum.bench.cards"
        )
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(
            device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        )
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for suite in (collectives, steps):
        rows = []
        for case, size, calls in suite(Setting(device, {}, None)):
            times = {name: _microseconds(call, device) for name, call in calls.items()}
            rows.append({"case": case, "bytes": size, "protocol": "wall", "microseconds": times})
        if dist.get_rank() == 0:
            print(report.format_suite(f"{suite.__name__} on {dist.get_world_size()} ranks", rows), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
