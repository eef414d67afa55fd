"""Sums one tensor that has memory, now. A call like an earlier one reuses its checks and its plan."""

from functools import partial
from typing import Any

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


class Call:
    """A checked and planned sum, for tensors like the ones that it was made with."""

    def __init__(self, request: Request, shape: tuple[int, ...], tensor: Tensor, out: Tensor | None) -> None:
        dtype = DTYPES[request.result]
        target = view_of(torch.empty(shape, device="meta") if out is None else out)
        self.request = request
        self.allocate = partial(torch.empty_strided, shape, target.strides, dtype=dtype, device=tensor.device)
        self.input_bytes = layout.footprint(tensor.shape, tensor.stride(), tensor.element_size())
        self.out_bytes = layout.footprint(target.shape, target.strides, dtype.itemsize)
        self.launch = _launch(request, tensor, target) if tensor.is_cuda and self.out_bytes else None
        # None where the plan does not depend on whether the input starts on a packet.
        self.aligned = _is_aligned(tensor) if self.launch and self.launch.spec.is_strided else None
        self.requires_grad = tensor.requires_grad or (out is not None and out.requires_grad)
        self.depends_on_modes = request.strategy == "atomic" or (out is not None and out.is_inference())

    def execute(self, tensor: Tensor, out: Tensor | None) -> Tensor:
        """Check what no earlier call can vouch for, which is addresses and modes, and run."""
        address = tensor.data_ptr()
        if not address:
            aliasing.check_storage(tensor, "tensor")
        if self.depends_on_modes:
            checks.check_modes(self.request.strategy, out)
        if out is None:
            out = self.allocate()
            out_address = out.data_ptr()
        else:
            out_address = out.data_ptr()
            if not out_address:
                aliasing.check_storage(out, "out")
            if -self.out_bytes < out_address - address < self.input_bytes:
                aliasing.check_disjoint(tensor, out, "the input")
            _increment_version((out,))

        if self.launch is None:
            if self.out_bytes:
                cpu.reduce(self.request, tensor, out)
        elif self.aligned is None or self.aligned == _is_aligned(tensor):
            self.launch.run(address, out_address)
        else:
            _launch(self.request, tensor, view_of(out)).run(address, out_address)
        return out


_calls: Memo[Call] = Memo(max_keys=4096)


def repeat(tensor: Tensor, out: Tensor | None, options: tuple[Any, ...]) -> Tensor | None:
    """Write the sum if `reduce` has seen such a call. `options` has the fields of `Options`."""
    try:
        candidates = _calls.candidates((options, tensor.numel(), out is None), ())
    except TypeError:  # an option that cannot be hashed; `reduce` will say which
        return None
    for matches, call in candidates:
        if matches(tensor) if out is None else matches(tensor, out):
            return None if call.requires_grad and torch.is_grad_enabled() else call.execute(tensor, out)
    return None


def reduce(tensor: Tensor, out: Tensor | None, options: Options) -> Tensor:
    """Check the arguments and write the sum."""
    if (total := repeat(tensor, out, options)) is not None:
        return total
    request, shape = checks.check_reduce(tensor, out, options)
    tensor = aliasing.with_memory(tensor, "tensor")
    if out is not None:
        aliasing.check_out(out)
    call = Call(request, shape, tensor, out)
    _calls.remember((options, tensor.numel(), out is None), [tensor] if out is None else [tensor, out], call)
    return call.execute(tensor, out)


def run(request: Request, tensor: Tensor, out: Tensor) -> None:
    """Write a total that is already checked. Its result may be `dtypes.STATE`."""
    if tensor.is_cuda:
        _launch(request, tensor, view_of(out)).run(tensor.data_ptr(), out.data_ptr())
    else:
        cpu.reduce(request, tensor, out)


def _launch(request: Request, tensor: Tensor, target: View) -> launcher.Launch:
    return launcher.prepare(request, view_of(tensor), target, _is_aligned(tensor), tensor.get_device())


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % PACKET_BYTES == 0
