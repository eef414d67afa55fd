"""Runs the checks in tests/sharded over real process groups on loopback. Each group is started once."""

import pytest

from tests.processes import finish, start_python
from tests.sharded import CHECKS

CPU_WORLDS = [("gloo", "cpu", size) for size in (1, 2, 3, 4)]
GPU_WORLDS = [("nccl", "cuda", 1), ("gloo", "cuda", 2), ("gloo", "cuda", 4)]


@pytest.mark.parametrize(
    ("backend", "where", "size"),
    [*CPU_WORLDS, *(pytest.param(*world, marks=pytest.mark.gpu) for world in GPU_WORLDS)],
)
def test_every_rank_passes_every_check(tmp_path, backend, where, size):
    output = finish(start_python("-m", "tests.sharded", tmp_path, backend, where, size), timeout=520)
    assert output.count("passed") == len(CHECKS) * size
