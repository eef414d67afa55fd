"""The pass: replaces a graph's sums by our operator, with what can be fused into them."""

import hashlib
import logging
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

import cute_vsum
from cute_vsum.inductor import calls, scatters
from cute_vsum.inductor.by_index import SumsByIndex
from cute_vsum.inductor.nodes import Builder, arguments_of, name_of, value
from cute_vsum.ir import MEAN, ROUND, Along, describe
from cute_vsum.runtime.checks import NAMES
from cute_vsum.runtime.typed import FLOATS
from cute_vsum.support import torch_private

DEVICES = ("cuda",)  # the tests add the CPU

logger = logging.getLogger("cute_vsum.backend")
CustomGraphPass: Any = torch_private.inductor().custom_graph_pass.CustomGraphPass


class SumsPass(CustomGraphPass):  # type: ignore[misc]
    def __init__(self, precision: str, earlier: Any = None) -> None:
        self._precision, self._earlier, self._devices = precision, earlier, DEVICES

    @classmethod
    def after(cls, given: Any, precision: str) -> Any:
        """Return Inductor's setting for a user's passes and then ours. Before torch 2.13 it has one pass."""
        if torch.__version__ < "2.13" or not given:
            return cls(precision, given or None)
        return [*(given if isinstance(given, (list, tuple)) else [given]), cls(precision)]

    def __call__(self, graph: Graph) -> None:
        if self._earlier is not None:
            self._earlier(graph)
        replace_sums(graph, self._precision, self._devices)

    def uuid(self) -> bytes | None:
        """Key the compile cache. None turns it off, as Inductor does for a pass that has no key."""
        earlier = self._earlier and isinstance(self._earlier, CustomGraphPass) and self._earlier.uuid()
        if self._earlier is not None and not earlier:
            return None
        facts = repr((cute_vsum.__version__, self._precision, self._devices, earlier)).encode()
        sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        return hashlib.sha256(b"".join((facts, *sources))).digest()


def replace_sums(graph: Graph, precision: str, devices: Container[str]) -> None:
    sums = [
        node for node in graph.nodes if scatters.is_sum_by_index(node) or name_of(node) in ("sum", "mean")
    ]
    if not (taken := [node for node in sums if _is_taken(node, precision, devices)]):
        return
    build, forms, results = Builder(graph, value(taken[0]).fake_mode), {}, {}
    for node in taken:
        with graph.inserting_before(node):
            if scatters.is_sum_by_index(node):
                forms[node] = scatters.as_rows(build, node)
            else:
                results[node] = _dense(build, node)
    by_index = SumsByIndex(build, precision, forms.values())
    for node, rows in forms.items():
        with graph.inserting_before(node):
            target, fused = by_index.replacement(rows)
            results[node] = rows.restore(target)
        logger.info("%s is ours, with %s", node, fused)
    for node, result in results.items():  # only now, as the forms name the old nodes
        node.replace_all_uses_with(result)
    graph.eliminate_dead_code()


def _is_taken(node: Node, precision: str, devices: Container[str]) -> bool:
    result, is_by_index = value(node), scatters.is_sum_by_index(node)
    if result.device.type not in devices:
        reason: str | None = f"it is on {result.device}"
    elif NAMES.get(result.dtype) not in FLOATS:
        reason = f"its type is {result.dtype}"
    elif is_by_index:
        reason = scatters.why_not(node)
    else:
        reason = None if precision == "exact" else "that fuses dense sums"
    if reason:
        logger.log(logging.INFO if is_by_index else logging.DEBUG, "%s is left to Inductor: %s", node, reason)
    return reason is None


def _dense(build: Builder, node: Node) -> Node:
    (source, *others), dtype = arguments_of(node).values(), value(node).dtype
    dims, keepdim = [*others[:-1], None, None][:2]  # the last is the type
    epilogue = MEAN if name_of(node) == "mean" else ROUND
    mapping = Along(tuple(dims) if dims else None, bool(keepdim))
    reduction = describe(mapping, epilogue=epilogue, precision="exact", result=NAMES[dtype])
    logger.info("%s is ours", node)
    return calls.new_sum(build, calls.Call(reduction, [build.converted(source, dtype)]))
