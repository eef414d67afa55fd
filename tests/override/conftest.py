"""The public override touches CUDA alone. The same kernels are put under the CPU's key to test them there."""

import pytest
import torch

import cute_vsum
from cute_vsum.overriding.operators import OPERATORS
from cute_vsum.overriding.registration import Registration
from cute_vsum.overriding.switch import Override

CPU = Registration("CPU", {name: own for name, own in OPERATORS.items() if "cudnn" not in name})


@pytest.fixture
def override(device):
    """Give `cute_vsum.override` for the device under test, and leave none of its kernels behind."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this torch is too old for the override")
    yield (make := cute_vsum.override if device.type == "cuda" else on_the_cpu)
    make().uninstall()


def on_the_cpu(precision="high", strict=False, only=None):
    return Override(CPU, precision, strict, only)
