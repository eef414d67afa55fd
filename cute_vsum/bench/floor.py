"""Kernels that only load their input. The fastest of them is the floor under any sum."""

from collections.abc import Callable
from functools import partial

import torch

from cute_vsum.device.card import card_of
from cute_vsum.launcher import Launch
from cute_vsum.plan.grids import MAX_BLOCKS, SpanTile
from cute_vsum.plan.spec import KernelSpec, Step

FLOOR = "floor"
# Threads, loads in a thread, and whether they stream. Each block takes one tile.
SHAPES = ((672, 1, True), (256, 2, True), (1024, 2, True), (512, 4, True), (1024, 2, False))


def floor_candidates(tensor: torch.Tensor) -> dict[str, Callable[[], object]]:
    if not tensor.is_cuda:
        return {}
    index = tensor.get_device()
    out = tensor.new_empty(1)
    candidates: dict[str, Callable[[], object]] = {}
    for threads, loads, streaming in SHAPES:
        spec = KernelSpec("floor", card_of(index).arch, finish="alone", max_threads=1024, loads=loads)
        plan = [Step(spec, SpanTile(threads, MAX_BLOCKS, streaming), 0)]
        candidates[f"{FLOOR} {threads}x{loads} {streaming}"] = partial(run, Launch(plan, index), tensor, out)
    return candidates


def run(launch: Launch, tensor: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    launch.run((tensor.data_ptr(), out.data_ptr(), tensor.numel()))
    return out


def keep_fastest(times: dict[str, float]) -> dict[str, float]:
    """Replace the candidates' times with the floor's."""
    floors = [time for name, time in times.items() if name.startswith(f"{FLOOR} ")]
    others = {name: time for name, time in times.items() if not name.startswith(f"{FLOOR} ")}
    return others | ({FLOOR: min(floors)} if floors else {})
