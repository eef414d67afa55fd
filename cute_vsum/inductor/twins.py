"""Inductor leaves some gradients to torch's atomics. A *twin* of each operator runs the override's code."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from cute_vsum.inductor.nodes import Builder, arguments_of, aten, name_of, value
from cute_vsum.ops.registration import library
from cute_vsum.overriding.grouped import BY_MAXIMUM
from cute_vsum.overriding.operators import ATOMIC_GRADIENTS
from cute_vsum.overriding.rules import Attempt
from cute_vsum.support.torch_private import ANY_BAGS_BACKWARD, BAGS_BACKWARD, schema_of, tree_map_only


def call_of(node: Node) -> tuple[str, dict[str, Any]] | None:
    """Return the name and arguments of the operator with a twin that a node comes to, if any."""
    name = name_of(node)
    if name != ANY_BAGS_BACKWARD and name not in ATOMIC_GRADIENTS:
        return None
    given = arguments_of(node)
    if name == ANY_BAGS_BACKWARD and not given.pop("sparse"):  # so it only passes its arguments on
        name, _ = BAGS_BACKWARD, given.pop("offsets")
    is_ours = name in ATOMIC_GRADIENTS and (name != BAGS_BACKWARD or given["mode"] == BY_MAXIMUM)
    return (str(name), given) if is_ours else None


def replacement(build: Builder, node: Node, precision: str) -> Node:
    name, given = call_of(node)  # type: ignore[misc]
    twin = build.call(getattr(torch.ops.cute_vsum, f"twin_{name}").default, precision, *given.values())
    return build.laid_out_like(twin, node) if isinstance(value(node), Tensor) else twin


def _run(name: str, precision: str, *args: Any) -> Any:
    operator = ATOMIC_GRADIENTS[name]
    if reason := operator.why_not(precision, *args):
        raise RuntimeError(
            f"cute_vsum's backend cannot take {name}: {reason}; compile this call with Inductor"
        )
    return tree_map_only(Tensor, Tensor.contiguous, operator.run(Attempt(precision), *args))


def _fake(name: str, precision: str, *args: Any) -> Any:
    return tree_map_only(Tensor, Tensor.contiguous, getattr(aten, name).default(*args))


for _name in ATOMIC_GRADIENTS:
    _signature = str(schema_of(getattr(aten, _name).default)).partition("(")[2]
    library.define(f"twin_{_name}(str precision, {_signature}")
    library.impl(f"twin_{_name}", partial(_run, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"cute_vsum::twin_{_name}", partial(_fake, _name), lib=library)
