"""Random programs under the compile backend, against eager torch. GRAPH_SEEDS=100:200 runs others."""

import os

import pytest
import torch

from tests.inductor.programs import Program
from tests.inductor.test_backend import Leftovers

SEEDS = range(*map(int, os.environ.get("GRAPH_SEEDS", "0:12").split(":")))


def strides_of(tensor):
    return [stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True) if extent > 1]


def layouts_of(run):
    return {
        (part, name): strides_of(own) for part in ("outputs", "inputs") for name, own in run[part].items()
    }


def assert_agree(found, expected, has_mean):
    """Small integers leave nothing to round, but for a mean."""
    for part, tensors in expected.items():
        for name, want in tensors.items():
            got, is_rounded = found[part][name], has_mean and want.is_floating_point()
            slack = 8 * torch.finfo(want.dtype).eps * max(want.abs().max().item(), 1) if is_rounded else 0
            torch.testing.assert_close({part: {name: got}}, {part: {name: want}}, rtol=0, atol=slack)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(compiled, device, monkeypatch, seed):
    """Any twelve seeds in a row have every type with every precision, static and dynamic."""
    program = Program(seed, (torch.float32, torch.float64, torch.bfloat16)[seed % 3])
    precision, is_dynamic, left = ("high", "exact")[seed % 2], seed % 4 > 1, Leftovers(monkeypatch)
    print(program)
    function = program.function()
    own = compiled(function, dynamic=is_dynamic, options={"precision": precision})
    for which in (0, is_dynamic):
        found, expected = (program.run(call, which, device) for call in (own, function))
        assert_agree(found, expected, program.has_mean)
        if layouts_of(found) != layouts_of(expected):  # as Inductor's do after some transposed indices
            plain = torch.compile(function, dynamic=is_dynamic, fullgraph=True)
            assert layouts_of(found) == layouts_of(program.run(plain, which, device))
    assert [node for node in left.nodes if node.meta["val"].is_floating_point()] == []
