"""The disk cache of compiled kernels. Any trouble with it is a miss, never an error.

An entry is a shared object, then a line of JSON that lists the libraries it needs, then the SHA-256
of both. The dynamic loader ignores what follows the object. Entries appear by rename, so there are
no locks and a reader never sees half of one.
"""

import contextlib
import ctypes
import grp
import hashlib
import json
import os
import pwd
import stat
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from cute_vsum.jit import toolchain
from cute_vsum.plan.spec import KernelSpec

PREFIX = "kernel-"
DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("CUTE_VSUM_CACHE_DIR"):
        return Path(chosen).absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "cute_vsum").absolute()


def symbol(spec: KernelSpec) -> str:
    """Return the name of a spec's function, which is also its key."""
    return "vsum_" + hashlib.sha256(f"{spec!r}{toolchain.fingerprint()}".encode()).hexdigest()[:32]


def entries() -> list[Path]:
    """Return the entries, with whatever killed writers left behind."""
    return sorted(folder().glob(f"{PREFIX}vsum_*"))


def is_usable() -> bool:
    """Create the folder if need be, and tell whether entries can be kept in it."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        return _is_private(folder()) and os.access(folder(), os.W_OK)
    except OSError:
        return False


def load(spec: KernelSpec) -> Callable[..., None] | None:
    path = _path(spec)
    try:
        if not (_is_private(path.parent) and _is_private(path)):
            return None
        content = path.read_bytes()
        body, digest = content[:-DIGEST_BYTES], content[-DIGEST_BYTES:]
        if hashlib.sha256(body).digest() != digest:  # loading a truncated object would crash the process
            return None
        import tvm_ffi

        for library in json.loads(body.rpartition(b"\n")[2]):
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        # Streams and graphs may hold a kernel long after the last reference to its module.
        ctypes.CDLL(str(path))
        function: Callable[..., None] = tvm_ffi.load_module(str(path))[symbol(spec)]
    except (OSError, ImportError, RuntimeError):
        return None
    return function


def store(spec: KernelSpec, shared_object: bytes, libraries: list[str]) -> None:
    body = shared_object + b"\n" + json.dumps(libraries).encode()
    path = _path(spec)
    with contextlib.suppress(OSError):
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=path.stem, suffix=".part")
        try:
            with open(handle, "wb") as file:
                file.write(body + hashlib.sha256(body).digest())
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _path(spec: KernelSpec) -> Path:
    return folder() / f"{PREFIX}{symbol(spec)}.so"


def _is_private(path: Path) -> bool:
    """Entries are code, so they must be ours and closed to other users' writes."""
    status = path.stat()
    others = stat.S_IWOTH if _is_own_group(status.st_gid) else stat.S_IWOTH | stat.S_IWGRP
    return status.st_uid == os.geteuid() and not status.st_mode & others


@cache
def _is_own_group(gid: int) -> bool:
    """Where each user has a group of their own, the usual umask leaves it the right to write."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    if group.gr_name != user.pw_name or gid != user.pw_gid:
        return False
    members = {*group.gr_mem, *(other.pw_name for other in pwd.getpwall() if other.pw_gid == gid)}
    return members <= {user.pw_name}
