"""Sums one tensor that has memory, now. A call like an earlier one reuses its checks and its plan."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version

from cute_vsum import aliasing, checks, cpu, launcher
from cute_vsum.checks import DTYPES, Options
from cute_vsum.launcher import view_of
from cute_vsum.memo import Memo
from cute_vsum.plan import layout
from cute_vsum.plan.planner import Request, View
from cute_vsum.plan.spec import PACKET_BYTES


class Call(NamedTuple):
    request: Request
    launch: launcher.Launch | None  # None on the CPU, and where the result has no elements
    aligned: bool | None  # whether the plan is for input that starts on a packet; None if it is for any
    allocate: Callable[[], Tensor]
    input_bytes: int
    out_bytes: int
    requires_grad: bool
    needs_care: bool  # whether it is refused in some of torch's modes


_calls: Memo[Call] = Memo(max_keys=4096)


def repeat(tensor: Tensor, out: Tensor | None, options: tuple[Any, ...]) -> Tensor | None:
    """Write the sum if `reduce` has seen such a call. `options` has the fields of `Options`."""
    operands = (tensor,) if out is None else (tensor, out)
    try:
        call = _calls.find((options, tensor.numel(), out is None), operands)
    except TypeError:  # an option that cannot be hashed; `reduce` will say which
        return None
    if call is None or (call.requires_grad and torch.is_grad_enabled()):
        return None
    return _execute(call, tensor, out)


def reduce(tensor: Tensor, out: Tensor | None, options: Options) -> Tensor:
    """Check the arguments and write the sum."""
    if (total := repeat(tensor, out, options)) is not None:
        return total
    request, shape = checks.check_reduce(tensor, out, options)
    tensor = aliasing.with_memory(tensor, "tensor")
    operands = (tensor,) if out is None else (tensor, out)
    if out is not None:
        aliasing.check_out(out)

    dtype = DTYPES[request.result]
    target = view_of(torch.empty(shape, device="meta") if out is None else out)
    out_bytes = layout.footprint(target.shape, target.strides, dtype.itemsize)
    launch = _launch(request, tensor, target) if tensor.is_cuda and out_bytes else None
    call = Call(
        request,
        launch,
        _is_aligned(tensor) if launch and launch.spec.is_strided else None,
        partial(torch.empty_strided, shape, target.strides, dtype=dtype, device=tensor.device),
        layout.footprint(tensor.shape, tensor.stride(), tensor.element_size()),
        out_bytes,
        any(operand.requires_grad for operand in operands),
        request.strategy == "atomic" or (out is not None and out.is_inference()),
    )
    _calls.remember((options, tensor.numel(), out is None), operands, call)
    return _execute(call, tensor, out)


def run(request: Request, tensor: Tensor, out: Tensor) -> None:
    """Write a total that is already checked. Its result may be `dtypes.STATE`."""
    if tensor.is_cuda:
        _launch(request, tensor, view_of(out)).run(tensor.data_ptr(), out.data_ptr())
    else:
        cpu.reduce(request, tensor, out)


def _execute(call: Call, tensor: Tensor, out: Tensor | None) -> Tensor:
    """Check what no earlier call can vouch for, which is addresses and modes, and run."""
    request, launch, aligned, allocate, input_bytes, out_bytes, _, needs_care = call
    address = tensor.data_ptr()
    if not address:
        aliasing.check_storage(tensor, "tensor")
    if needs_care:
        checks.check_modes(request.strategy, out)
    if out is None:
        out = allocate()
        out_address = out.data_ptr()
    else:
        out_address = out.data_ptr()
        if not out_address:
            aliasing.check_storage(out, "out")
        if out_address < address + input_bytes and address < out_address + out_bytes:
            aliasing.check_disjoint(tensor, out, "the input")
        _increment_version((out,))

    if launch is None:
        if out_bytes:
            cpu.reduce(request, tensor, out)
    elif aligned is not None and aligned != _is_aligned(tensor):
        _launch(request, tensor, view_of(out)).run(address, out_address)
    else:
        launch.run(address, out_address)
    return out


def _launch(request: Request, tensor: Tensor, target: View) -> launcher.Launch:
    return launcher.prepare(request, view_of(tensor), target, _is_aligned(tensor), tensor.get_device())


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % PACKET_BYTES == 0
