"""Sums one real tensor, now. Checks and plans are cached by signature, which keeps a warm call short."""

from typing import Any, NamedTuple

import torch

from cute_vsum import aliasing, checks, cpu, launcher
from cute_vsum.checks import DTYPES, Options
from cute_vsum.plan import layout
from cute_vsum.plan.planner import Request, View
from cute_vsum.plan.spec import PACKET_BYTES

MAX_CACHED_CALLS = 4096


class Call(NamedTuple):
    request: Request
    launch: launcher.Launch | None  # None on the CPU, and where the result has no elements
    shape: tuple[int, ...]
    dtype: torch.dtype
    input_bytes: int
    out_bytes: int


_calls: dict[tuple[Any, ...], Call] = {}


def reduce(tensor: torch.Tensor, out: torch.Tensor | None, options: tuple[Any, ...]) -> torch.Tensor:
    """Check the arguments and write the sum. `options` has the fields of `Options`."""
    try:
        address = tensor.data_ptr()
        device = tensor.device
        key: tuple[Any, ...] = (
            options, tensor.shape, tensor.stride(), tensor.dtype, device,
            tensor.is_neg(), tensor.is_conj(), address % PACKET_BYTES,
        )  # fmt: skip
        if out is not None:
            out_address = out.data_ptr()
            key += (out.shape, out.stride(), out.dtype, out.device, out.is_neg(), out.is_conj())
        call = _calls.get(key)
    except (RuntimeError, TypeError):
        checks.check_reduce(tensor, out, Options(*options))  # names the cause
        raise
    if call is None:
        call = _prepare(tensor, out, Options(*options))
        if len(_calls) >= MAX_CACHED_CALLS:
            _calls.clear()
        _calls[key] = call

    request, launch, shape, dtype, input_bytes, out_bytes = call
    if request.strategy == "atomic":
        checks.check_repeatable(request.strategy)
    if input_bytes and not address:
        return reduce(_stand_in(tensor), out, options)
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=device)
        out_address = out.data_ptr()
    else:
        if out_address < address + input_bytes and address < out_address + out_bytes:
            aliasing.check_disjoint(tensor, out, "the input")
        if not out_address:
            aliasing.check_storage(out, "out")
        mark_written(out)

    if launch is not None:
        launch(address, out_address)
    elif out_bytes:
        cpu.reduce(request, tensor, out)
    return out


def run(request: Request, tensor: torch.Tensor, out: torch.Tensor) -> None:
    """Write a total that is already checked. Its result may be `dtypes.STATE`."""
    if tensor.numel() and not tensor.data_ptr():
        tensor = _stand_in(tensor)
    if tensor.is_cuda:
        _launch(request, tensor, View((), (), out.is_neg(), out.is_conj()))(tensor.data_ptr(), out.data_ptr())
    else:
        cpu.reduce(request, tensor, out)


def mark_written(out: torch.Tensor) -> None:
    checks.check_writable(out)
    torch._C._increment_version((out,))


def _prepare(tensor: torch.Tensor, out: torch.Tensor | None, options: Options) -> Call:
    request, shape = checks.check_reduce(tensor, out, options)
    dtype = DTYPES[request.result]
    for name, operand in (("tensor", tensor), ("out", out)):
        if operand is not None and operand.data_ptr():
            aliasing.check_storage(operand, name)
    target = _view(torch.empty(shape, device="meta") if out is None else out)
    out_bytes = layout.footprint(target.shape, target.strides, dtype.itemsize)
    launch = _launch(request, tensor, target) if tensor.is_cuda and out_bytes else None
    input_bytes = layout.footprint(tensor.shape, tensor.stride(), tensor.element_size())
    return Call(request, launch, shape, dtype, input_bytes, out_bytes)


def _launch(request: Request, tensor: torch.Tensor, target: View) -> launcher.Launch:
    aligned = tensor.data_ptr() % PACKET_BYTES == 0
    return launcher.prepare(request, _view(tensor), target, aligned, tensor.get_device())


def _view(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), tensor.is_neg(), tensor.is_conj())


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd makes zeros that have no memory. Any other tensor without memory is an error."""
    if not tensor._is_zerotensor():
        raise RuntimeError("tensor has no memory: its storage was freed or never allocated")
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
