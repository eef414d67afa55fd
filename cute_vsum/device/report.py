"""The card and the versions, for reports."""

import platform

import torch

from cute_vsum.jit import toolchain
from cute_vsum.support.version import __version__


def describe() -> dict[str, str]:
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU only",
        "driver": toolchain.driver_name(),
        "cute_vsum": __version__,
        "torch": str(torch.__version__),
        **{name: toolchain.version_of(name) or "missing" for name in (toolchain.DSL, "apache-tvm-ffi")},
        "python": platform.python_version(),
    }
