"""Finds where FSDP would change the gradient of a single microbatch.

It passes a unit's inputs through one autograd node. The gradients of an input's uses within the unit then
meet each other first, whereas without FSDP each is added to those from later in the model.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor

from cute_vsum.support.torch_wrappers import Unit, group_entered_at

Edge = tuple[Any, int]  # an autograd node and one of its outputs: a tensor
Uses = dict[Edge, list[Edge]]  # each is a node and one of its inputs, or has no node for the unit's output


def watch(unit: Unit, outputs: Iterable[Tensor]) -> None:
    """Refuse an input that a unit has used several times, once it proves to have other uses too."""
    uses = _uses_within(unit, outputs)
    for entry in {node for node, _ in uses if group_entered_at(node) is unit.group}:
        slots = defaultdict(list)
        for slot, source in enumerate(entry.next_functions):
            slots[source].append((entry, slot))
        for source, own in slots.items():
            if _count(uses, own) > 1:
                if len(own) > 1:
                    _refuse(unit)
                _expect_alone(unit, source, own[0])


def _expect_alone(unit: Unit, source: Edge, use: Edge) -> None:
    """A gradient that meets no other reaches its source as the same tensor."""
    (node, output), (entry, slot) = source, use
    passed: list[Tensor] = []

    def check(gradients: tuple[Tensor, ...]) -> None:
        if passed and gradients[output] is not passed.pop():
            _refuse(unit)

    entry.register_hook(lambda gradients, _: passed.append(gradients[slot]))
    node.register_prehook(check)


def _refuse(unit: Unit) -> NoReturn:
    raise RuntimeError(
        f"{unit.name} uses an input several times that it also gets twice, or that is used outside it. FSDP "
        "adds those gradients in another order than one process does. Shard a larger module in its place, or "
        "begin its forward with x = x.view_as(x) for that input"
    )


def _count(uses: Uses, own: list[Edge]) -> int:
    """Count uses as they would be without FSDP."""
    return sum(_count(uses, uses.get(use, [])) if group_entered_at(use[0]) else 1 for use in own)


def _uses_within(unit: Unit, outputs: Iterable[Tensor]) -> Uses:
    uses: Uses = defaultdict(list)
    for output in outputs:
        uses[output.grad_fn, output.output_nr].append((None, 0))
    pending = [*(seen := {node for node, _ in uses})]
    while pending:
        if (node := pending.pop()) is None or group_entered_at(node) is unit.group:
            continue
        for place, edge in enumerate(node.next_functions):
            uses[edge].append((node, place))
            if edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
    return uses
