"""Finds where FSDP would change the gradient of a single microbatch.

It passes a unit's inputs through one autograd node. The gradients of an input's uses within the unit then
meet each other first, whereas without FSDP each is added to those from later in the model.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

from torch import Tensor

from cute_vsum.support import torch_wrappers
from cute_vsum.support.torch_private import creation_order
from cute_vsum.support.torch_wrappers import Unit

Edge = tuple[Any, int]  # an autograd node and one of its outputs: a tensor
Uses = dict[Edge, list[tuple[Any, int]]]  # each is a node and one of its inputs, or has no node for the loss


def check_order(outputs: Iterable[Tensor], units: Mapping[Any, Unit]) -> None:
    uses = _uses_behind(outputs)
    for own in uses.values():
        for node, _ in own if len(own) > 1 else ():
            if (unit := units.get(torch_wrappers.group_entered_at(node))) and _is_regrouped(uses, own, node):
                raise RuntimeError(
                    f"{unit.name} uses an input several times that it also gets twice, or that later layers "
                    "use. FSDP adds those gradients in another order than one process does. Shard a larger "
                    "module in its place, or begin its forward with x = x.view_as(x) for that input"
                )


def _is_regrouped(uses: Uses, of_input: list[tuple[Any, int]], entry: Any) -> bool:
    within = [use for use in of_input if use[0] is entry]
    latest = max(inf if node is None else creation_order(node) for node, _ in of_input)
    return _count(uses, within) > 1 and (len(within) > 1 or latest > creation_order(entry))


def _count(uses: Uses, own: list[tuple[Any, int]]) -> int:
    """Count uses as they would be without FSDP."""
    return sum(
        _count(uses, uses.get(use, [])) if torch_wrappers.group_entered_at(use[0]) else 1 for use in own
    )


def _uses_behind(outputs: Iterable[Tensor]) -> Uses:
    uses: Uses = defaultdict(list)
    for output in outputs:
        uses[output.grad_fn, output.output_nr].append((None, 0))
    pending = [*(seen := {node for node, _ in uses if node is not None})]
    while pending:
        for place, edge in enumerate((node := pending.pop()).next_functions):
            if edge[0] is not None:
                uses[edge].append((node, place))
                if edge[0] not in seen:
                    seen.add(edge[0])
                    pending.append(edge[0])
    return uses
