"""From a spec to a callable: looked up in memory, then on disk, and only then compiled."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cute_vsum.jit import disk
from cute_vsum.plan.spec import KernelSpec

Function = Callable[..., None]

_functions: dict[KernelSpec, Function] = {}
# The compiler is not thread-safe, and a child forked in the middle of it hangs.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def function_for(spec: KernelSpec) -> Function:
    if spec not in _functions:
        with _lock:
            if spec not in _functions:
                _functions[spec] = disk.load(spec) or _build(spec)
    return _functions[spec]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collections over all of torch's objects would take a fifth of the first build."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def _build(spec: KernelSpec) -> Function:
    try:
        from cute_vsum.jit import build  # imports the compiler, which takes about a second
    except ImportError as error:
        raise RuntimeError(
            f"cute_vsum cannot import the CuTe DSL ({error}); "
            "install it with: pip install 'nvidia-cutlass-dsl>=4.8.1,<4.10'"
        ) from error
    try:
        return build.build(spec)
    except Exception as error:  # the compiler's errors share no public base class
        raise RuntimeError(
            f"cute_vsum could not build its kernel for sm_{spec.arch}; the cause is above. "
            "If this GPU is newer than the CuTe DSL, upgrade cute_vsum; else install the DSL again"
        ) from error
