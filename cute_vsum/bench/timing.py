"""The timing protocols. docs/performance.md says what each stands for."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from cute_vsum.support import torch_private

Contenders = Mapping[str, Callable[[], object]]

DEVICE_PROTOCOLS = ("dirty", "clean", "fresh")
FLUSH_BYTES = 256 * 2**20
HEAD_START_CYCLES = 10_000_000
HOST_LOOP_CALLS = 200


def measure(
    contenders: Contenders, protocol: str, tensor: torch.Tensor, repeats: int, may_wait: bool = False
) -> dict[str, float]:
    """Return each contender's median time in microseconds, from runs interleaved in random order."""
    names = list(contenders)
    order = [name for _ in range(repeats) for name in random.sample(names, len(names))]
    calls = [contenders[name] for name in order]
    if protocol in DEVICE_PROTOCOLS:
        times = _device_times(calls, protocol, tensor, may_wait)
    else:
        times = list(map({"host": _host_time, "wall": _wall_time, "cpu": _elapsed}[protocol], calls))
    samples: dict[str, list[float]] = {name: [] for name in names}
    for name, microseconds in zip(order, times, strict=True):
        samples[name].append(microseconds)
    return {name: statistics.median(values) for name, values in samples.items()}


def peak_bytes(call: Callable[[], object]) -> int:
    """Return the most device memory that a call holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _device_times(
    calls: list[Callable[[], object]], protocol: str, tensor: torch.Tensor, may_wait: bool
) -> list[float]:
    flush = torch.empty(FLUSH_BYTES // 4, device=tensor.device)
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in calls]
    stream = torch.cuda.current_stream()
    torch_private.sleep(HEAD_START_CYCLES)  # the host stays ahead, so its time is in no measurement
    for call, (start, end) in zip(calls, events, strict=True):
        if may_wait:
            torch_private.sleep(HEAD_START_CYCLES // 4)
        flush.zero_()
        if protocol == "clean":
            flush.sum()
        elif protocol == "fresh":
            tensor.mul_(1)
        start.record(stream)
        call()
        end.record(stream)
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in events]


def _host_time(call: Callable[[], object]) -> float:
    def loop() -> None:
        for _ in range(HOST_LOOP_CALLS):
            call()

    return _wall_time(loop) / HOST_LOOP_CALLS


def _wall_time(call: Callable[[], object]) -> float:
    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return _elapsed(call_and_wait)


def _elapsed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
