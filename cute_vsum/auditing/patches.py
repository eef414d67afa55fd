"""What stands in torch while any thread has an audit. It only passes on the calls of other threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from operator import attrgetter
from typing import Any

import torch

from cute_vsum.auditing import keys, unwatched
from cute_vsum.support import torch_private
from cute_vsum.support.dispatcher import replace_kernel
from cute_vsum.support.torch_private import COMPOSITE, has_kernel


class Patches:
    def __init__(self) -> None:
        self._lock, self._audits, self._undo = threading.Lock(), 0, ExitStack()
        self._kernels: list[object] = []  # a call in another thread may outlast its kernel's removal

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self._audits += 1
                if self._audits == 1:
                    self._apply()
            yield
        finally:
            with self._lock:
                self._audits -= 1
                if not self._audits:
                    self._undo.close()

    def _apply(self) -> None:
        # Anomaly mode notes where each node was made. Its switch is the process's.
        checks_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        self._undo.enter_context(torch.autograd.set_detect_anomaly(True, checks_nan))
        # Autocast switches itself off for the calls that these composites make.
        cast = {name for key in keys.AUTOCAST.values() for name in torch_private.names_with_kernel(key)}
        cast &= {*torch_private.names_with_kernel(COMPOSITE)}
        for name in cast | {*filter(unwatched.OPERATORS.fullmatch, torch_private.operator_names())}:
            path = name.replace("::", ".") + ".default" * ("." not in name)
            self._wrap_operator(attrgetter(path)(torch.ops))
        self._wrap(torch.autograd, torch_private.RUN_BACKWARD, unwatched.run_backward)
        self._wrap(torch.autocast, "__enter__", keys.enter_autocast)
        self._wrap(torch.autocast, "__exit__", keys.exit_autocast)

    def _wrap_operator(self, operator: Any) -> None:
        # A kernel for many keys can be fetched only by one of them, which must have none of its own.
        is_composite = has_kernel(operator, COMPOSITE)
        key, one = (COMPOSITE, "PrivateUse3") if is_composite else ("Autograd", "AutogradCPU")
        if torch_private.has_python_kernel(operator, key):  # torch would lose it for good
            return
        library = torch.library.Library(operator.namespace, "IMPL")
        self._undo.callback(torch_private.unregister, library)
        kernel = partial(unwatched.run_operator, operator, torch.library.get_kernel(operator, one))
        replace_kernel(library, operator, kernel, key)
        self._kernels.append(torch.library.get_kernel(operator, one))

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)  # TorchScript compiles `autocast` from its source
        @torch_private.hidden_from_dynamo
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, wrapped)


patches = Patches()
