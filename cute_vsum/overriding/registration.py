"""Our kernels in torch's dispatcher. Each asks its predicate, and then runs our sum or else torch's kernel.

Torch does not lock its dispatch table against calls. So a kernel that is registered stays, and while no
scope is open it only passes its calls on.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from cute_vsum.jit import BuildError
from cute_vsum.overriding.operators import OPERATORS, Operator
from cute_vsum.overriding.rules import NO_SUM, Attempt
from cute_vsum.plan import layout
from cute_vsum.runtime import kept_sorts
from cute_vsum.support import torch_private
from cute_vsum.support.dispatcher import replace_kernel
from cute_vsum.support.torch_private import without_torch_function

STALE_KERNEL = "SafeKernelFunction has been invalidated"  # torch's words, for one that has been dropped

logger = logging.getLogger(__name__)
_has_warned = threading.Event()


@dataclass(eq=False)
class Scope:
    precision: str
    strict: bool
    names: frozenset[str]  # of the operators that it replaces
    taken: Counter[str] = field(default_factory=Counter)
    handed_back: dict[str, Counter[str]] = field(default_factory=dict)


Scopes = tuple[Scope, ...]


class _Thread(threading.local):
    is_in_torchs_kernel = False


class Registration:
    """For one dispatch key. The newest scope with an operator sets its options, and every open one counts."""

    def __init__(self, key: str, operators: Mapping[str, Operator] = OPERATORS) -> None:
        self._operators, self._key, self._lock, self._thread = operators, key, threading.RLock(), _Thread()
        self._names: set[str] = set()
        self._libraries: dict[str, torch.library.Library] = {}  # by overload, as is the next
        self._originals: dict[str, Callable[..., Any]] = {}
        self._own_kernels: list[object] = []  # a call in another thread may outlast its kernel's removal
        self._openings: list[Scope] = []
        self._scopes: Scopes = ()  # each once, the last to open first; kernels read it unlocked

    def open(self, scope: Scope) -> None:
        with self._lock:
            if not scope.names <= self._names:
                for overload, operator in self._operators.items():
                    if operator.name in scope.names and overload not in self._libraries:
                        self._register(overload)
                self._names |= scope.names
            self._set_openings([scope, *self._openings])

    def close(self, scope: Scope) -> None:
        """Threads need not close their scopes in the order that they opened them."""
        with self._lock:
            if scope in self._openings:
                self._openings.remove(scope)
                self._set_openings(self._openings)

    def replaces(self, name: str) -> bool:
        return any(name in scope.names for scope in self._scopes)

    def uninstall(self) -> None:
        with self._lock:
            if self._openings:
                raise RuntimeError("an override is still on; leave or disable every one before uninstall()")
            self._names.clear()
            kept_sorts.forget()
            while self._libraries:
                torch_private.unregister(self._libraries.popitem()[1])

    def _set_openings(self, openings: list[Scope]) -> None:
        self._openings, self._scopes = openings, tuple(dict.fromkeys(openings))

    def _register(self, overload: str) -> None:
        name, library = f"aten::{overload}", torch.library.Library("aten", "IMPL")
        self._originals[overload] = torch.library.get_kernel(name, self._key).call_boxed
        replace_kernel(
            library, overload, partial(self._serve, overload, self._operators[overload]), self._key
        )
        self._libraries[overload] = library
        self._own_kernels.append(torch.library.get_kernel(name, self._key))

    @torch_private.hidden_from_dynamo
    def _serve(self, overload: str, operator: Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        scopes = self._scopes
        for ruling in scopes:
            if operator.name in ruling.names and not self._thread.is_in_torchs_kernel:
                break
        else:
            return self._call_torch_alone(overload, keys, args, kwargs)
        attempt = Attempt(ruling.precision)
        with without_torch_function():  # which sees nothing of torch's kernels either
            if (reason := operator.why_not(attempt.precision, *args, **kwargs)) is None:
                try:
                    result = operator.run(attempt, *args, **kwargs)
                except (BuildError, torch.OutOfMemoryError) as error:
                    if attempt.is_committed or (reason := _lack_of(error)) is None:
                        raise
                else:
                    for scope in scopes:
                        scope.taken[operator.name] += 1
                    return result
        if reason is NO_SUM:  # it may call an operator that has one
            return self._call_torch(overload, keys, args, kwargs)
        original = partial(self._call_torch_alone, overload, keys, args, kwargs)
        return _fall_back(operator, reason, ruling.strict, scopes, original, args[0])

    def _call_torch_alone(self, *call: Any) -> Any:
        """Leave torch the sums that its kernel calls too: a mean's count must stall where its sum does."""
        thread = self._thread
        before = thread.is_in_torchs_kernel
        try:
            thread.is_in_torchs_kernel = True
            return self._call_torch(*call)
        finally:
            thread.is_in_torchs_kernel = before

    def _call_torch(self, overload: str, keys: Any, args: Any, kwargs: Any) -> Any:
        original = self._originals[overload]
        try:
            return original(keys, *args, **kwargs)
        except RuntimeError as error:
            if not str(error).startswith(STALE_KERNEL):
                raise
        # It was another library's. What lay below that can be seen only from an empty place.
        with self._lock:
            if self._originals[overload] is original and overload in self._libraries:
                torch_private.unregister(self._libraries.pop(overload))
                self._register(overload)
        return self._originals[overload](keys, *args, **kwargs)


def _lack_of(error: BaseException) -> str | None:
    """Return the reason, if it is the compiler's or the allocator's own error."""
    if isinstance(error, BuildError):
        if not _has_warned.is_set():
            _has_warned.set()
            logger.warning("the override leaves some sums to torch: %s", error)
        return "our kernel could not be built"
    if "Tried to allocate" not in str(error):
        return None
    kept_sorts.forget()  # torch's kernel may need their memory
    return "there is too little memory"


def _fall_back(
    operator: Operator, reason: str, is_strict: bool, scopes: Scopes, original: Callable[[], Any], first: Any
) -> Any:
    """Torch's kernel runs even in a strict scope, so that a bad call raises torch's own error."""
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
