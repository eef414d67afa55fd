"""The public override touches CUDA alone. The same kernels are put under the CPU's key to test them there."""

import pytest
import torch

import cute_vsum
from cute_vsum.overriding.registration import Registration
from cute_vsum.overriding.switch import Override

CPU = Registration("CPU")


@pytest.fixture
def override(device):
    """Return `cute_vsum.override` for the device under test."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this torch is too old for the override")
    if device.type == "cuda":
        return cute_vsum.override
    return lambda precision="high", strict=False: Override(CPU, precision, strict)
