"""Keeps our kernels in torch's dispatcher while a scope is open. What they refuse falls back to torch's."""

import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from cute_vsum.overriding.operators import OPERATORS, Operator
from cute_vsum.plan import layout
from cute_vsum.support import torch_private

# What `rules.require` and the runtime raise. A kernel writes its caller's tensors only as its last step.
REFUSALS = (TypeError, ValueError, IndexError, RuntimeError)


@dataclass(eq=False)
class Scope:
    precision: str
    strict: bool
    taken: Counter[str] = field(default_factory=Counter)
    handed_back: dict[str, Counter[str]] = field(default_factory=dict)


class Registration:
    """For one dispatch key. The scope that opened last sets the options, and every open one counts."""

    def __init__(self, key: str) -> None:
        self._key, self._lock = key, threading.Lock()
        self._library: torch.library.Library | None = None
        self._has_registered = False
        self._openings: list[Scope] = []
        self._scopes: tuple[Scope, ...] = ()  # each once, the last to open first; kernels read it unlocked

    def open(self, scope: Scope) -> None:
        with self._lock:
            if self._library is None:
                self._library = self._register()
            self._set_openings([scope, *self._openings])

    def close(self, scope: Scope) -> None:
        """Threads need not close their scopes in the order that they opened them."""
        with self._lock:
            if scope in self._openings:
                self._openings.remove(scope)
                self._set_openings(self._openings)
            if self._library is not None and not self._openings:
                torch_private.unregister(self._library)
                self._library = None

    def _set_openings(self, openings: list[Scope]) -> None:
        self._openings, self._scopes = openings, tuple(dict.fromkeys(openings))

    def _register(self) -> torch.library.Library:
        if self._has_registered:  # a filter would make Python repeat the warnings that it has shown once
            return self._new_library()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library = self._new_library()
        self._has_registered = True
        return library

    def _new_library(self) -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")
        key = getattr(torch.DispatchKey, self._key)  # by name, `get_kernel` takes five times as long
        try:
            for overload, operator in OPERATORS.items():
                original = torch.library.get_kernel(f"aten::{overload}", key)
                kernel = partial(self._serve, operator, original.call_boxed)
                library.impl(overload, kernel, self._key, with_keyset=True, allow_override=True)
        except BaseException:
            torch_private.unregister(library)
            raise
        return library

    @torch_private.hidden_from_dynamo
    def _serve(
        self, operator: Operator, original: Callable[..., Any], keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        scopes = self._scopes
        if not scopes:  # another thread has just closed the last
            return original(keys, *args, **kwargs)
        try:
            with torch_private.without_torch_function():  # which sees nothing of torch's kernels either
                result = operator.kernel(scopes[0].precision, *args, **kwargs)
        except REFUSALS as refusal:
            reason = re.split(r"; |\. |\n", str(refusal))[0]  # the rest is advice for a direct call
        else:
            if result is None:
                return original(keys, *args, **kwargs)
            for scope in scopes:
                scope.taken[operator.name] += 1
            return result
        return _fall_back(operator, reason, scopes, partial(original, keys, *args, **kwargs), args[0])


def _fall_back(
    operator: Operator, reason: str, scopes: tuple[Scope, ...], original: Callable[[], Any], first: Any
) -> Any:
    """Torch's kernel runs even in a strict scope, so that a bad call raises torch's own error."""
    is_strict = scopes[0].strict
    undo = _undo_for(first) if is_strict and operator.is_in_place else None
    result = original()
    for scope in scopes:
        scope.handed_back.setdefault(operator.name, Counter())[reason] += 1
    if not is_strict:
        return result
    if undo is not None:
        undo()
    raise RuntimeError(
        f"cute_vsum.override(strict=True) cannot take this call of {operator.name}: {reason}; "
        "without strict, torch's kernel serves it"
    )


def _undo_for(target: torch.Tensor) -> Callable[[], object]:
    if layout.may_repeat(target.shape, target.stride()):  # `copy_` would refuse it
        target = target.as_strided((layout.footprint(target.shape, target.stride()),), (1,))
    return partial(target.copy_, target.clone())
