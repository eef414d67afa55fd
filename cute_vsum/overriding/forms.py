"""Makes an operator's new-result, in-place and `out=` kernels from one function.

Torch counts a write above the kernel and the runtime would count it again, so the runtime always gets a new
tensor to write.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_vsum.overriding.rules import INEXACT, require
from cute_vsum.runtime import memory

Kernel = Callable[..., Tensor | None]
Update = Callable[[Tensor], None]  # of an operator's first argument, or of a copy of it
Prepare = Callable[..., Update | None]  # checks a call, as a kernel does


def in_place(prepare: Prepare) -> Kernel:
    def kernel(precision: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if (update := prepare(precision, tensor, *args, **kwargs)) is None:
            return None
        _check_target(tensor, args)
        update(tensor)
        return tensor

    return kernel


def on_a_copy(prepare: Prepare) -> Kernel:
    def kernel(precision: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if (update := prepare(precision, tensor, *args, **kwargs)) is None:
            return None
        update(result := tensor.clone(memory_format=torch.contiguous_format))
        return result

    return kernel


def into_out(make: Kernel) -> Kernel:
    def kernel(precision: str, tensor: Tensor, *args: Any, out: Tensor, **kwargs: Any) -> Tensor | None:
        if (result := make(precision, tensor, *args, **kwargs)) is None:
            return None
        require(out.dtype == result.dtype and out.device == result.device, "out has another type or device")
        _check_target(out, args if out is tensor else (tensor, *args))
        if out.shape == result.shape:
            return out.copy_(result)
        return torch.alias_copy(result, out=out)  # which resizes by torch's rule, with torch's warning

    return kernel


def typed_by_out(make: Kernel, takes_integers: bool = True) -> Kernel:
    """As `into_out`, for an operator whose `dtype` is by default that of `out`."""
    write = into_out(make)

    def kernel(
        precision: str, tensor: Tensor, *args: Any, out: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor | None:
        require(takes_integers or dtype is not None or tensor.dtype in INEXACT, "integers need a dtype")
        return write(precision, tensor, *args, out=out, dtype=dtype or out.dtype)

    return kernel


def _check_target(target: Tensor, arguments: Sequence[Any]) -> None:
    """Torch raises for some overlaps and warns of others, but looks for them only within one storage."""
    memory.check_out(target)
    for argument in arguments:
        for tensor in argument if isinstance(argument, list) else (argument,):
            if isinstance(tensor, Tensor) and tensor.untyped_storage() is target.untyped_storage():
                memory.check_disjoint(tensor, target, "an input")
