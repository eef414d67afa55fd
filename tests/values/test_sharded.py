"""Runs the checks in tests/sharded over real process groups on loopback."""

import pytest

from tests.processes import finish, start_python
from tests.sharded import CHECKS

GPU_PARTS = 2  # side by side, since compiling their kernels is what takes the time


def run_checks(folder, backend, device, size, names):
    output = finish(start_python("-m", "tests.sharded", folder, backend, device, size, *names), timeout=520)
    assert output.count("passed") == len(names) * size


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_on_the_cpu(tmp_path, size):
    run_checks(tmp_path, "gloo", "cpu", size, list(CHECKS))


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(GPU_PARTS))
@pytest.mark.parametrize(
    ("backend", "size"), [("nccl", 1), ("nccl", 2), ("nccl", 3), ("nccl", 4), ("gloo", 2)]
)
def test_on_one_card(tmp_path, backend, size, part):
    names = [name for name in CHECKS if not name.startswith("drawn.")]  # those draw CPU tensors
    run_checks(tmp_path, backend, "cuda", size, names[part::GPU_PARTS])
