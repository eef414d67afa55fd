"""What the planner needs to know about a GPU, and whether we can run on it."""

import os
import re
from functools import cache

import torch

from cute_vsum.jit import toolchain
from cute_vsum.plan.tuning import FAST_FLOAT64_MODELS, Card

OLDEST_ARCH = 80
OLDEST_DRIVER = 12000
SLOW_FLOAT64 = "CUTE_VSUM_SLOW_FLOAT64"


@cache
def card_of(index: int) -> Card:
    if torch.version.hip:
        raise RuntimeError("cute_vsum runs on NVIDIA GPUs, and this torch is built for ROCm; use torch.sum")
    properties = torch.cuda.get_device_properties(index)
    arch = 10 * properties.major + properties.minor
    if arch < OLDEST_ARCH:
        raise RuntimeError(
            f"cute_vsum needs a GPU of compute capability 8.0 or newer, and cuda:{index} ({properties.name}) "
            f"has {properties.major}.{properties.minor}; use torch.sum on it"
        )
    if toolchain.driver_version() < OLDEST_DRIVER:
        raise RuntimeError(
            f"cute_vsum needs an NVIDIA driver for CUDA 12 or newer, and this one stops at "
            f"{toolchain.driver_name()}; update it to {toolchain.SUPPORTED_DRIVER_NAME} or later"
        )
    return Card(
        properties.name,
        arch,
        properties.multi_processor_count,
        properties.max_threads_per_multi_processor,
        properties.shared_memory_per_multiprocessor,
        is_slow_at_float64(properties.name),
    )


def is_slow_at_float64(name: str) -> bool:
    """A card that we do not know counts as slow, which costs little if it is not."""
    forced = os.environ.get(SLOW_FLOAT64, "")
    if forced not in ("", "0", "1"):
        raise ValueError(f"{SLOW_FLOAT64} must be 0 or 1, not {forced!r}; unset it to choose by the card")
    return forced == "1" if forced else FAST_FLOAT64_MODELS.isdisjoint(re.findall(r"\w+", name))
