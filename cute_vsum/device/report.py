"""The card and the versions, for reports."""

import platform

import torch

from cute_vsum.device.card import SLOW_FLOAT64, is_slow_at_float64
from cute_vsum.jit import toolchain
from cute_vsum.support.version import __version__


def describe() -> dict[str, str]:
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU only",
        **({"float64": _use_of_float64()} if torch.cuda.is_available() else {}),
        "driver": toolchain.driver_name(),
        "cute_vsum": __version__,
        "torch": str(torch.__version__),
        **{name: toolchain.version_of(name) or "missing" for name in (toolchain.DSL, "apache-tvm-ffi")},
        "python": platform.python_version(),
    }


def _use_of_float64() -> str:
    if is_slow_at_float64(torch.cuda.get_device_name()):
        return f"taken as slow and avoided ({SLOW_FLOAT64}=0 uses it)"
    return f"taken as fast and used ({SLOW_FLOAT64}=1 avoids it)"
