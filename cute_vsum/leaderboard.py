"""The entry point for GPU MODE's vectorsum_v2 harness."""

import torch

from cute_vsum.api import reduce


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """Sum a float32 vector into a one-element tensor, and return that as a 0-d view."""
    tensor, out = data
    return reduce(tensor, out).view(())
