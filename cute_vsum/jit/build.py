"""Compiles a spec. Outside `kernels`, only this module imports the compiler."""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cutlass import cute

from cute_vsum.jit import disk, toolchain
from cute_vsum.kernels.programs import signature
from cute_vsum.plan.spec import KernelSpec

_modules: list[Any] = []  # streams and graphs may hold a kernel for as long as the process lives


def compile_spec(spec: KernelSpec, options: str = "") -> Any:
    options = f"--enable-tvm-ffi --gpu-arch sm_{spec.arch} {options}"
    return cute.compile(*signature(spec), options=options, no_jit_engine=True)  # it is only exported


def build(spec: KernelSpec) -> Callable[..., None]:
    """Compile a spec, leave it in the disk cache if possible, and load it."""
    # Always by way of an object file: the compiler's own callable works only on a card like device 0.
    with tempfile.TemporaryDirectory(prefix="cute_vsum-") as workshop:
        object_file = Path(workshop, "kernel.o")
        compile_spec(spec).export_to_c(str(object_file), function_name=disk.symbol(spec))
        if disk.is_usable() and (shared_object := _link(object_file)):
            disk.store(spec, shared_object, cute.runtime.find_runtime_libraries(enable_tvm_ffi=True))
            if cached := disk.load(spec):
                return cached
        module = cute.runtime.load_module(str(object_file), enable_tvm_ffi=True)
    _modules.append(module)
    function: Callable[..., None] = module[disk.symbol(spec)]
    return function


def _link(object_file: Path) -> bytes | None:
    if not (linker := toolchain.linker()):
        return None
    shared_object = object_file.with_suffix(".so")
    try:
        subprocess.run([linker, "-shared", object_file, "-o", shared_object], check=True, capture_output=True)
        return shared_object.read_bytes()
    except (OSError, subprocess.CalledProcessError):
        return None
