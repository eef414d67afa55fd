"""Describes all that a compiled kernel depends on, without importing the compiler."""

import ctypes
import hashlib
import os
import platform
import shutil
from functools import cache
from importlib import metadata, util
from pathlib import Path

DSL = "nvidia-cutlass-dsl"
DISTRIBUTIONS = (DSL, f"{DSL}-libs-base", f"{DSL}-libs-cu12", f"{DSL}-libs-cu13", "apache-tvm-ffi")
COMPILED_FOLDERS = "ir", "jit", "kernels", "plan"
# The oldest that the DSL's own documentation allows.
SUPPORTED_DRIVER = 12090
SUPPORTED_DRIVER_NAME = "575.51.03 (CUDA 12.9)"


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def linker() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang", "ld"))), None)


@cache
def driver_version() -> int:
    """Return the newest CUDA that the driver supports, as 12090 for 12.9, or 0 if there is no driver."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def driver_name() -> str:
    version = driver_version()
    return f"CUDA {version // 1000}.{version % 1000 // 10}" if version else "none"


@cache
def fingerprint() -> str:
    """Return a digest of our kernel source, the toolchain and the host."""
    package = Path(__file__).parent.parent
    sources = sorted(path for folder in COMPILED_FOLDERS for path in (package / folder).rglob("*.py"))
    facts = (
        [version_of(name) for name in DISTRIBUTIONS],
        # An entry names the runtime libraries of one installation.
        [getattr(util.find_spec(name), "origin", None) for name in ("cutlass", "tvm_ffi")],
        sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_")),
        driver_version(),  # the DSL picks its CUDA 12 or 13 build by it
        platform.machine(),
        _processor_features(),
    )
    return hashlib.sha256(b"".join([repr(facts).encode(), *map(Path.read_bytes, sources)])).hexdigest()


def _processor_features() -> str:
    """The host half of a kernel is built for this processor, and a home folder may be shared with others."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return ""
