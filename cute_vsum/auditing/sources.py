"""Finds the line of the user's own code that led to the operator which is running."""

import inspect
import re
import site
import sysconfig
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

import torch

from cute_vsum.support import torch_private

Line = tuple[str, int]

_FRAMEWORK = (*(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent)), "<frozen")
_PACKAGES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_ENGINE = torch.autograd.graph.__file__  # where a backward pass begins


class Source(NamedTuple):
    file: str
    line: int
    is_backward: bool
    is_compiled: bool


def current() -> Source:
    stack = [(frame.f_code.co_filename, line) for frame, line in walk_stack(inspect.currentframe())]
    node = torch_private.running_node()
    inner = stack if node is None else _within_engine(stack)
    generated = [
        place for place, (file, _) in enumerate(inner) if file.endswith(torch_private.INDUCTOR_CALLER)
    ]
    inner = inner[generated[0] :] if generated else inner
    # Within a backward pass, only a checkpoint's second forward has a line of its own.
    own = _users_line(inner) if node is None or torch.is_grad_enabled() else None
    is_backward = node is not None and own is None
    found = own or _forward_line(node) or _users_line(stack[len(inner) :]) or ("an unknown file", 0)
    return Source(*found, is_backward, bool(generated))


def _forward_line(node: Any) -> Line | None:
    """Anomaly mode has noted where each node was made, and within a backward pass by which other node."""
    if node is None:
        return None
    text = "".join(node.metadata.get("traceback_", ()))
    stack = [
        (file, int(line)) for file, line in re.findall(r'^  File "(.*)", line (\d+)', text, re.MULTILINE)
    ]
    return _users_line(_within_engine(stack[::-1])) or _forward_line(node.metadata.get("parent_"))


def _within_engine(stack: Sequence[Line]) -> list[Line]:
    """Cut off the caller of any backward pass."""
    return list(takewhile(lambda own: own[0] != _ENGINE, stack))


def _users_line(stack: Sequence[Line]) -> Line | None:
    """Take the innermost line first. An installed package's will do if there is no other."""
    outside = [own for own in stack if not own[0].startswith(_FRAMEWORK)]
    return min(outside, key=lambda own: own[0].startswith(_PACKAGES), default=None)
