"""The backend for torch.compile: Inductor, with a pass of ours over its forward and backward graphs."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from cute_vsum.ir import describe
from cute_vsum.support import torch_private


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Compile as Inductor does, but with our sums by index, which repeat to the bit.

    Use it as `torch.compile(model, backend=cute_vsum.backend)`, or by the name "cute_vsum". `mode` and
    `options` are Inductor's. The one further option is "precision", as in `reduce`. With "exact", dense sums
    become ours too.
    """
    from cute_vsum.inductor.sums import with_passes  # which imports the compiler

    options = dict(options or {})
    precision = describe(precision=options.pop("precision", "high")).precision
    compiler = torch_private.inductor_backend(mode, options, None)
    compiler.config = with_passes(compiler.config, precision)
    # AOTAutograd's cache may give back a graph with an old value of a float that changes.
    has_float = any(isinstance(own.meta.get("example_value"), torch.SymFloat) for own in graph.graph.nodes)
    with torch_private.without_autograd_cache() if has_float else nullcontext():
        return compiler(graph, example_inputs)


backend.reset = torch_private.reset_cuda_graphs  # type: ignore[attr-defined]
