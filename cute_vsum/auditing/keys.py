"""Gives a call the dispatch keys that it would have had without the audit.

A mode hides all keys above its own, so a kernel's own calls would miss conjugate bits, autocast and `vmap`.
Torch notes the keys of the outermost call, and they hold unless something has changed them since.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from traceback import walk_stack
from typing import Any

import torch

from cute_vsum.support import torch_private
from cute_vsum.support.torch_private import AUTOCAST_RULE, COMPOSITE, has_kernel

AUTOCAST = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}

is_in_subclass = ContextVar("is_in_subclass", default=False)
# The autocast blocks that began since the keys were noted, the innermost last, with whether each is enabled.
_blocks = ContextVar[tuple[tuple[Any, bool], ...]]("blocks", default=())


@contextmanager
def as_in_kernel_of(operator: Any) -> Iterator[None]:
    callers = {(own.f_code.co_filename, own.f_code.co_name) for own, _ in walk_stack(inspect.currentframe())}
    handlers = {os.path.dirname(file) for file, name in callers if name == "__torch_dispatch__"}
    if is_in_subclass.get() or handlers - {os.path.dirname(__file__)}:  # which hide them, audit or not
        yield
        return
    enabled = {torch.device(block.device).type: is_enabled for block, is_enabled in _blocks.get()}
    off = [
        key
        for device, key in AUTOCAST.items()
        if has_kernel(operator, key) or AUTOCAST_RULE in callers or not enabled.get(device, True)
    ]
    with torch_private.with_noted_keys(but=off), _below_what_has_run(operator):
        yield


def enter_autocast(enter: Callable[[Any], Any], block: Any) -> Any:
    result = enter(block)
    if torch_private.has_noted_keys():
        _blocks.set((*_blocks.get(), (block, torch.is_autocast_enabled(block.device))))
    return result


def exit_autocast(leave: Callable[..., Any], block: Any, *error: Any) -> Any:
    if (blocks := _blocks.get()) and blocks[-1][0] is block:
        _blocks.set(blocks[:-1])
    return leave(block, *error)


def _below_what_has_run(operator: Any) -> Any:
    """Some operators leave their gradients, or their views and versions, to those that they call."""
    has = [key for key in ("Autograd", "AutogradCPU", "AutogradCUDA", COMPOSITE) if has_kernel(operator, key)]
    if not has and operator.namespace != "aten":
        return nullcontext()
    delegates = COMPOSITE in has or "::_foreach_" in operator.name()
    if delegates and not has_kernel(operator, "ADInplaceOrView"):
        return torch_private.below_autograd()
    return torch_private.below_views()
