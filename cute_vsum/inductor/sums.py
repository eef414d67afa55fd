"""The pass: replaces a graph's sums by our operator, with what can be fused into them."""

import hashlib
import logging
from collections.abc import Callable, Container
from math import nan
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cute_vsum.inductor import calls, fusion, scatters, twins
from cute_vsum.inductor.by_index import SumsByIndex
from cute_vsum.inductor.nodes import (
    Builder,
    arguments_of,
    base_of,
    bases_read_by,
    name_of,
    value,
    writes_to_inputs,
)
from cute_vsum.ir import MEAN, ROUND, Along, describe
from cute_vsum.plan.groups import MOST_SCATTERED_COLUMNS
from cute_vsum.runtime.torch_types import FLOATS, NAMES
from cute_vsum.support import torch_private, version

DEVICES = ("cuda",)  # the tests add the CPU
HIDDEN = torch_private.ANY_BAGS_BACKWARD, torch_private.BAGS_BACKWARD, "put"
DENSE = {"sum": ROUND, "mean": MEAN}

logger = logging.getLogger("cute_vsum.backend")
CustomGraphPass: Any = torch_private.inductor().custom_graph_pass.CustomGraphPass


class Pass(CustomGraphPass):  # type: ignore[misc]
    """Runs one of our two functions of a graph, after any pass of the user's that has the same place."""

    def __init__(self, run: Callable[..., None], precision: str, earlier: Any = None) -> None:
        self._run, self._precision, self._earlier, self._devices = run, precision, earlier, DEVICES

    def __call__(self, graph: Graph) -> None:
        if self._earlier is not None:
            self._earlier(graph)
        self._run(graph, self._precision, self._devices)

    def uuid(self) -> bytes | None:
        """Key the compile cache. None turns it off, as Inductor does for a pass that has no key."""
        earlier = self._earlier and isinstance(self._earlier, CustomGraphPass) and self._earlier.uuid()
        if self._earlier is not None and not earlier:
            return None
        facts = repr((version.__version__, self._precision, self._devices, earlier)).encode()
        sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
        return hashlib.sha256(b"".join((facts, *sources))).digest()


def with_passes(patches: dict[str, Any], precision: str) -> dict[str, Any]:
    """Add ours to Inductor's options. Before torch 2.13 a place takes no list."""
    patches = patches.copy()
    for place, run in (
        ("joint_custom_post_pass", spare_saving),
        ("post_grad_custom_post_pass", replace_sums),
    ):
        given = patches.get(place, getattr(torch_private.inductor().config, place))
        if torch.__version__ < "2.13" or not given:
            patches[place] = Pass(run, precision, given or None)
        else:
            patches[place] = [*(given if isinstance(given, (list, tuple)) else [given]), Pass(run, precision)]
    return patches


def spare_saving(graph: Graph, precision: str, devices: Container[str]) -> None:
    """Keep the backward pass from asking for what a sum would never write: gathered rows, or zeros."""
    sums = [
        own for own in graph.nodes if scatters.is_sum_by_index(own) and not _why_not(own, precision, devices)
    ]
    for node in graph.nodes:
        if sums and name_of(node) == "full":  # all of them, since equal ones are merged after this
            _mark(node, CheckpointPolicy.MUST_RECOMPUTE)
    # Backward may read only what nobody can have changed: tensors that the caller never sees, and the indices
    # that it needs anyway.
    indices = bases_read_by(filter(torch_private.is_in_backward, sums))
    exposed = _exposed(graph)
    for node in sums:
        is_wide = scatters.width_of(node) > MOST_SCATTERED_COLUMNS
        for gather in fusion.gathers_behind(node.all_input_nodes[-1]) if is_wide else ():
            rows, *others = map(base_of, gather.all_input_nodes)
            if rows not in exposed and indices.issuperset(others):
                _mark(gather, CheckpointPolicy.MUST_RECOMPUTE)
                _mark(rows, CheckpointPolicy.MUST_SAVE)


def _exposed(graph: Graph) -> set[Node]:
    """Return the tensors whose memory the caller may see. A changed input's may hold whatever comes of it."""
    writes = writes_to_inputs(graph)
    changed = {base_of(write.all_input_nodes[0]) for write in writes}
    for node in graph.nodes:
        if not changed.isdisjoint(node.all_input_nodes):
            changed.add(node)
    return changed | bases_read_by([graph.output_node(), *writes]) | {*graph.find_nodes(op="placeholder")}


def _mark(node: Node, policy: CheckpointPolicy) -> None:
    """Tell the partitioner, as activation checkpointing does, unless that already has."""
    node.meta = {"recompute": policy, "ac_graph_id": 0} | node.meta


def replace_sums(graph: Graph, precision: str, devices: Container[str]) -> None:
    for node in graph.nodes:
        if name_of(node) in HIDDEN and not twins.call_of(node):
            logger.info("%s is left to Inductor: its sum is inside a kernel of torch's", node)
    sums = [node for node in graph.nodes if _is_by_index(node) or name_of(node) in DENSE]
    if not (taken := [node for node in sums if _is_taken(node, precision, devices)]):
        return
    build, forms, results = Builder(graph, _terms(taken[0]).fake_mode), {}, {}
    for node in taken:
        with graph.inserting_before(node):
            if scatters.is_sum_by_index(node):
                forms[node] = scatters.as_rows(build, node)
            else:
                logger.info("%s is ours", node)
                is_dense = name_of(node) in DENSE
                results[node] = _dense(build, node) if is_dense else twins.replacement(build, node, precision)
    by_index = SumsByIndex(build, precision, forms.values())
    for node, rows in forms.items():
        with graph.inserting_before(node):
            target, fused = by_index.replacement(node, rows)
            results[node] = build.laid_out_like(rows.restore(target), node)
        logger.info("%s is ours, with %s", node, fused)
    for node, result in results.items():  # only now, as the forms name the old nodes
        node.replace_all_uses_with(result)
    graph.eliminate_dead_code()


def _is_taken(node: Node, precision: str, devices: Container[str]) -> bool:
    if reason := _why_not(node, precision, devices):
        level = logging.INFO if _is_by_index(node) else logging.DEBUG
        logger.log(level, "%s is left to Inductor: %s", node, reason)
    return reason is None


def _why_not(node: Node, precision: str, devices: Container[str]) -> str | None:
    if _terms(node).device.type not in devices:
        return f"it is on {_terms(node).device}"
    if _terms(node).dtype not in FLOATS:
        return f"its type is {_terms(node).dtype}"
    if scatters.is_sum_by_index(node):
        return scatters.why_not(node)
    return None if precision == "exact" or twins.call_of(node) else "that fuses dense sums"


def _is_by_index(node: Node) -> bool:
    return scatters.is_sum_by_index(node) or twins.call_of(node) is not None


def _terms(node: Node) -> Any:
    """Return a fake tensor of the sum's type and device."""
    return value(node.args[0] if twins.call_of(node) else node)


def _dense(build: Builder, node: Node) -> Node:
    source, given, dtype = node.all_input_nodes[0], arguments_of(node), value(node).dtype
    dims, keepdim = given.get("dim"), given.get("keepdim")
    epilogue = DENSE[str(name_of(node))]
    mapping = Along(tuple(dims) if dims else None, bool(keepdim))
    reduction = describe(mapping, epilogue=epilogue, precision="exact", result=NAMES[dtype])
    return calls.new_sum(
        build, calls.Call(reduction, [build.converted(source, dtype)], (nan,) * epilogue.numbers)
    )
