"""From a spec to a callable: looked up in memory, then on disk, and only then compiled."""

import gc
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from cute_vsum.jit import disk
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.support.threads import in_new_thread

Function = Callable[..., None]

_functions: dict[KernelSpec, Function] = {}
_failures: dict[KernelSpec, Exception] = {}  # the compiler's, which would take as long again each time
# The compiler is not thread-safe, and a child forked in the middle of it hangs.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def function_for(spec: KernelSpec) -> Function:
    # Only the main thread gets Ctrl-C, and an import of the compiler that it cuts short cannot be repeated.
    return _functions.get(spec) or in_new_thread(partial(_load_or_build, spec))


def summary_of(error: BaseException) -> str:
    """Return the start of a message on one line, without the DSL's colours."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split())[:300] or type(error).__name__


def _load_or_build(spec: KernelSpec) -> Function:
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
    if spec in _failures:
        raise _compiler_error(spec, _failures[spec]) from _failures[spec]
    try:
        from cute_vsum.jit import build  # imports the compiler, which takes about a second

        return build.build(spec)
    except ImportError as error:
        raise RuntimeError(
            f"cute_vsum cannot import the CuTe DSL ({error}); "
            "install it with: pip install 'nvidia-cutlass-dsl>=4.6.2,<4.10'"
        ) from error
    except OSError as error:
        raise RuntimeError(
            f"cute_vsum could not build its kernel, because a file could not be used: {error}. "
            "It builds in the temporary folder; set TMPDIR to one that you can write to, with room"
        ) from error
    except Exception as error:  # the compiler's errors share no public base class
        if not isinstance(error, MemoryError):
            _failures[spec] = error
        raise _compiler_error(spec, error) from error


def _compiler_error(spec: KernelSpec, error: Exception) -> RuntimeError:
    return RuntimeError(
        f"cute_vsum could not build its kernel for sm_{spec.arch}: {summary_of(error)}. "
        "If this GPU is newer than the CuTe DSL, upgrade cute_vsum; else install the DSL again"
    )
