"""Torch's ways to record a function without compiling it."""

from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx


def tracers_of(function):
    """Each takes an example input. Torch 2.16 has no `torch.jit.trace`."""
    scripted = [partial(torch.jit.trace, function)] if hasattr(torch.jit, "trace") else []
    return [make_fx(function), make_fx(function, pre_dispatch=True), *scripted]
