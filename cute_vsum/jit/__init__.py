"""From a spec to a callable: looked up in memory, then on disk, and only then compiled."""

import gc
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic

from cute_vsum.jit import disk
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.support.threads import in_new_thread

Function = Callable[..., None]

RETRY_DELAY = 100  # in multiples of a failed build's time, so that retries take 1% of a program's at most

logger = logging.getLogger(__name__)

_functions: dict[KernelSpec, Function] = {}
_failures: dict[KernelSpec, tuple[str, float]] = {}  # a message, and the time of the next try
# The compiler is not thread-safe, and a child forked in the middle of it hangs.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class BuildError(RuntimeError):
    """A kernel could not be had, so nothing of it has run."""


def function_for(spec: KernelSpec) -> Function:
    if function := _functions.get(spec):
        return function
    _check_not_failed(spec)
    # Only the main thread gets Ctrl-C, and an import of the compiler that it cuts short cannot be repeated.
    return in_new_thread(partial(_load_or_build, spec))


def summary_of(error: BaseException) -> str:
    """Return the start of a message on one line, without the DSL's colours."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split())[:300] or type(error).__name__


def _check_not_failed(spec: KernelSpec) -> None:
    if (failure := _failures.get(spec)) and monotonic() < failure[1]:
        raise BuildError(failure[0])


def _load_or_build(spec: KernelSpec) -> Function:
    with _lock:
        if spec not in _functions:
            _check_not_failed(spec)  # in the thread that held the lock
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
    logger.info("compiling %s for sm_%d", spec.kernel_name(spec.program), spec.arch)
    start = monotonic()
    try:
        from cute_vsum.jit import build  # imports the compiler, which takes about a second

        return build.build(spec)
    except Exception as error:  # the compiler's errors share no public base class
        _failures[spec] = (message := _explain(spec, error)), start + RETRY_DELAY * (monotonic() - start)
        raise BuildError(message) from error


def _explain(spec: KernelSpec, error: Exception) -> str:
    if isinstance(error, ImportError):
        return (
            f"cute_vsum cannot import the CuTe DSL ({error}); "
            "install it with: pip install 'nvidia-cutlass-dsl>=4.6.2,<4.10'"
        )
    if isinstance(error, OSError):
        return (
            f"cute_vsum could not build its kernel, because a file could not be used: {error}. "
            "It builds in the temporary folder; set TMPDIR to one that you can write to, with room"
        )
    return (
        f"cute_vsum could not build its kernel for sm_{spec.arch}: {summary_of(error)}. "
        "If this GPU is newer than the CuTe DSL, upgrade cute_vsum; else install the DSL again"
    )
