"""Runs the user's own call, and tells whether it did something that must not be done twice."""

import pickle
import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from cute_vsum.auditing.replay import Call
from cute_vsum.support.torch_private import call_unwatched, tree_leaves

COLLECTIVE, RANDOM = "it is a collective", "it draws random numbers"

_COLLECTIVES = re.compile(r"\w*c10d\w*|_dtensor|symm_mem|fsdp")


def foreseen(call: Call) -> str | None:
    """Return any reason not to run a call again that shows before its first run."""
    if _COLLECTIVES.fullmatch(call.operator.namespace):
        return COLLECTIVE
    if any(isinstance(own, torch.ScriptObject) for own in tree_leaves((call.args, call.kwargs))):
        return "it has an argument that cannot be copied"
    if _is_custom(call) and torch.Tag.nondeterministic_seeded in call.operator.tags:
        return RANDOM
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return None


def watched(call: Call) -> tuple[Any, str | None]:
    """Return a call's result, and any such reason that its run has shown."""
    before, watcher = _random_states(call), _Watcher()
    if _is_custom(call):
        with watcher:
            result = call_unwatched(call.operator, *call.args, **call.kwargs)
    else:
        result = call.run()
    return result, RANDOM if _random_states(call) != before else watcher.reason


class _Watcher(TorchFunctionMode):
    """Sees what a custom operator calls from Python."""

    reason: str | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if _COLLECTIVES.fullmatch(str(getattr(function, "__module__", "")).rpartition(".")[2]):
            self.reason = COLLECTIVE
        elif _generators_in((args, kwargs)):
            self.reason = RANDOM
        return function(*args, **kwargs or {})


def _is_custom(call: Call) -> bool:
    return call.operator.namespace not in ("aten", "prims", "cute_vsum")


def _generators_in(tree: Any) -> list[torch.Generator]:
    return [own for own in tree_leaves(tree) if isinstance(own, torch.Generator)]


def _random_states(call: Call) -> list[bytes]:
    """A tag would not do: attention has it even without dropout, and custom operators seldom have it."""
    given = _generators_in((call.args, call.kwargs))
    generators = torch.default_generator, *torch.cuda.default_generators, *given
    states = [generator.get_state().numpy().tobytes() for generator in generators]
    if _is_custom(call):
        states.append(pickle.dumps((random.getstate(), np.random.get_state())))
    return states
