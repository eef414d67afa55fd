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
from cute_vsum.ir import Epilogue, epilogues
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.jit import toolchain
from cute_vsum.plan import accumulators
from cute_vsum.plan.accumulators import Accumulator
from cute_vsum.support import torch_private
from tests.processes import ROOT, run_python

LAYERS = [
    "__main__", "bench", "leaderboard", "auditing", "distributed", "inductor", "overriding", "api",
    "exact_sum", "sharding", "ops", "runtime", "cpu", "launcher", "device", "jit", "kernels", "plan", "ir",
    "support",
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
    names = "ExactSum Groups audit backend clip_grad_norm_ distributed logsumexp mean norm override"
    assert cute_vsum.__all__ == [*names.split(), "reduce", "reduce_all", "std", "var"]
    assert cute_vsum.distributed.__all__ == ["all_reduce", "order_gradients", "reduce_scatter"]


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
            assert used <= set(LAYERS[LAYERS.index(layer[0]) :]), module


def sources_with(pattern):
    package = ROOT / "cute_vsum"
    paths = sorted(package.rglob("*.py"))
    return [str(path.relative_to(package)) for path in paths if re.search(pattern, path.read_text())]


def test_one_operator_serves_every_sum():
    """The others add no terms, or are only another way to call that one."""
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("cute_vsum::")}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with_kernels = {name for name in names if not has_kernel(name, "CompositeImplicitAutograd")}
    assert {name.removeprefix("cute_vsum::") for name in with_kernels if "::twin_" not in name} == {
        "reduction", "reduction.final", "reduction.into", "uncaptured_reduction",
        "sort_index", "sort_index.wrapped", "round_state",
    }  # fmt: skip
    assert sources_with(r"\.define\(|custom_op\(") == [
        "inductor/twins.py",
        "ops/adapters.py",
        "ops/registration.py",
    ]
    assert {name for name in imports()["cute_vsum.ops.adapters"] if ".runtime" in name} == {
        "cute_vsum.runtime.checks",
        "cute_vsum.runtime.torch_types.result_name",
    }


def test_one_autograd_function_serves_every_sum():
    assert sources_with(r"def (backward|jvp|vjp)\(|register_autograd") == ["ops/autograd.py"]
    assert (ROOT / "cute_vsum/ops/autograd.py").read_text().count("def backward(") == 1


def asked_names(tree, kinds):
    """Return the lines that compare something with one of these objects, or with its name or class."""
    words = {name for name, value in vars(kinds).items() if name[0].isupper() and is_kind(value)}
    names = {getattr(kinds, word).name for word in words if word.isupper()} - set(TYPES)

    def is_name(node):
        word = getattr(node, "id", None) or getattr(node, "attr", None)
        is_field = word == "name" and re.search("epilogue|accumulator|fallback", ast.unparse(node))
        return word in words or is_field or (isinstance(node, ast.Constant) and node.value in names)

    tests = (node for node in ast.walk(tree) if is_test(node))
    return [node.lineno for node in tests if any(map(is_name, ast.walk(node)))]


def is_kind(value):
    return issubclass(value if isinstance(value, type) else type(value), (Accumulator, Epilogue))


def is_test(node):
    is_call = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
    return is_call or isinstance(node, (ast.Compare, ast.pattern))


@pytest.mark.parametrize("kinds", [accumulators, epilogues], ids=["accumulators", "epilogues"])
def test_nothing_asks_which_epilogue_or_accumulator_it_has(kinds):
    for path in (ROOT / "cute_vsum").rglob("*.py"):
        # Torch's own operators have an argument that is "sum" or "mean".
        source = re.sub(r"\breduce (==|!=|not in) ", "reduce + ", path.read_text())
        assert str(path) == kinds.__file__ or asked_names(ast.parse(source), kinds) == [], path


def test_that_check_finds_what_it_looks_for():
    asking = ["e is MEAN", "e in (ROOT, None)", "a.epilogue.name == b", "sink != 'root'"]
    assert asked_names(ast.parse("\n".join(asking)), epilogues) == [1, 2, 3, 4]
    asking = ["a == accumulators.BINS", "isinstance(a, Bins)", "match a:\n case 'limbs': pass"]
    assert asked_names(ast.parse("\n".join(asking)), accumulators) == [1, 2, 4]


def test_private_torch_names_stand_in_their_own_files():
    private = r"\b(torch|Tensor|forward_ad|tensor)(\.\w+)*\._[a-zA-Z]"
    assert sources_with(private) == ["ops/dynamo.py", "support/torch_private.py"]
    assert set(sources_with(r"\b(model|module|group|parameter|node)\._[a-zA-Z]")) == {
        "support/torch_wrappers.py"
    }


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
