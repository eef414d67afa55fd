"""The package's surface, its layers, and what importing it does."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from types import SimpleNamespace

import pytest
import torch

import cute_vsum
from cute_vsum.device.card import card_of
from cute_vsum.jit import toolchain
from cute_vsum.support import torch_private
from tests.processes import ROOT, run_python

LAYERS = [
    "__main__", "bench", "leaderboard", "overriding", "api", "exact_sum", "distributed", "ops", "runtime",
    "cpu", "launcher", "device", "jit", "kernels", "plan", "ir", "support",
]  # fmt: skip


def imports():
    """Map each of our modules to the dotted names that it imports."""
    graph = {}
    for path in (ROOT / "cute_vsum").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        names = graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return graph


def test_public_names():
    names = ["ExactSum", "Groups", "clip_grad_norm_", "mean", "norm", "override", "reduce", "reduce_all"]
    assert cute_vsum.__all__ == names


def test_layers():
    for module, names in imports().items():
        foreign = {name.split(".")[0] for name in names} - {"cute_vsum", *sys.stdlib_module_names}
        layers = {name.split(".")[1] for name in names if name.startswith("cute_vsum.")}
        if module.startswith(("cute_vsum.plan", "cute_vsum.ir")):
            assert (foreign, layers - {"plan", "ir"}) == (set(), set()), module
        elif module.startswith("cute_vsum.kernels"):
            assert (foreign - {"cuda", "cutlass"}, layers - {"kernels", "plan", "ir"}) == (set(), set()), (
                module
            )
        elif module != "cute_vsum.jit.build":
            assert "cutlass" not in foreign, module
            assert "kernels" not in layers, module


def test_each_layer_imports_only_those_below_it():
    for module, names in imports().items():
        if layer := module.split(".")[1:2]:
            used = {name.split(".")[1] for name in names if name.startswith("cute_vsum.")}
            assert used - {"__version__"} <= set(LAYERS[LAYERS.index(layer[0]) :]), module


def test_private_torch_names_stand_in_one_file():
    private = re.compile(r"\b(torch|Tensor|forward_ad|tensor)(\.\w+)*\._[a-zA-Z]")
    sources = (ROOT / "cute_vsum").rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["torch_private.py"]


def test_this_torch_has_every_private_name():
    assert {name for name in torch_private.missing if torch.version.cuda or "_cuda_" not in name} == set()


def test_a_private_name_that_goes_costs_only_its_feature():
    lines = run_python("-m", "tests.host.without_a_name", CUDA_VISIBLE_DEVICES="").splitlines()
    assert {"tried _C._dynamo.guards.TensorGuards", "tried autograd.forward_ad._current_level"} <= {*lines}
    assert "library.Library._destroy costs override" in lines
    assert {line.split()[-1] for line in lines if "costs" in line} <= {
        "grad", "jvp", "zeros", "override", "ExactSum"
    }  # fmt: skip


def test_imports_run_one_way():
    graph = imports()
    edges = {
        module: {n if n in graph else n.rpartition(".")[0] for n in names} for module, names in graph.items()
    }
    assert set(TopologicalSorter(edges).static_order()) >= set(graph)


def test_importing_starts_nothing(tmp_path):
    script = """
import sys, torch, cute_vsum
assert cute_vsum.reduce(torch.ones(3)).item() == 3
assert not {"cutlass", "tvm_ffi", "torch._dynamo", "torch.distributed.tensor"} & set(sys.modules)
assert not torch.cuda.is_initialized()
"""
    run_python("-c", script, CUTE_VSUM_CACHE_DIR=tmp_path / "cache")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("major", "driver", "message"), [(7, 13000, "capability 8.0"), (9, 11080, "stops at CUDA 11.8")]
)
def test_an_old_gpu_or_driver_is_refused(monkeypatch, major, driver, message):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=major, minor=0, name="GPU")
    )
    monkeypatch.setattr(toolchain, "driver_version", lambda: driver)
    with pytest.raises(RuntimeError, match=message):
        card_of.__wrapped__(0)
