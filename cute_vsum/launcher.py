"""Runs plans: finds the compiled function, the stream and the cached partial buffers, and calls."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch

from cute_vsum import jit, workspace
from cute_vsum.device import card_of
from cute_vsum.plan import planner
from cute_vsum.plan.planner import Request, View
from cute_vsum.plan.spec import UPLOAD_WORDS, KernelSpec, Plan


class Launch:
    """A plan that is ready to run on one device, with the addresses of the input and the output."""

    def __init__(self, plan: Plan, index: int) -> None:
        self.function = jit.function_for(plan.spec)
        import tvm_ffi  # not at the top: importing it can start a compile

        # Converted once, because converting a tuple costs as much as the rest of the call.
        self.grids = [tvm_ffi.convert(grid) for grid in plan.grids]
        self.shape = tvm_ffi.convert(plan.shape)
        self.spec = plan.spec
        self.scratch_words = plan.scratch_words
        self.index = index
        self.among_devices = torch.cuda.device_count() > 1

    def run(self, address: int, out_address: int) -> None:
        index = self.index
        if self.among_devices and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self.run(address, out_address)
        stream = torch._C._cuda_getCurrentRawStream(index)
        function = self.function
        if not self.scratch_words:
            for grid in self.grids:
                function(address, out_address, 0, grid, self.shape, stream)
            return
        scratch = workspace.scratch_for(index, stream, self.scratch_words)
        with scratch.lock:  # compiled calls release the GIL, and two passes must stay adjacent
            for grid in self.grids:
                function(address, out_address, scratch.address, grid, self.shape, stream)


def view_of(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), tensor.is_neg(), tensor.is_conj())


@lru_cache(1024)
def prepare(request: Request, source: View, target: View, aligned: bool, index: int) -> Launch:
    """Plan a sum with a grid sized for device `index`, and compile its kernel if need be."""
    return Launch(planner.plan_sum(request, source, target, aligned, card_of(index)), index)


@lru_cache(1024)
def _prepare_spans(request: Request, count: int, size: int, target: View, index: int) -> Launch:
    return Launch(planner.plan_many(request, count, size, target, card_of(index)), index)


class SpanTable:
    """Many stretches of dense memory, given by their sizes in bytes, laid out as `TableShape` says."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.count, self.size = len(sizes), sum(sizes)
        used = 2 * (self.count + 1)
        self.template = array("q", [0]) * (used + -used % UPLOAD_WORDS)
        self.template[1:used:2] = array("q", accumulate(sizes, initial=0))

    def sum(self, request: Request, addresses: list[int], out: torch.Tensor) -> None:
        """Write one total over the stretches at these addresses."""
        index = out.get_device()
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self.sum(request, addresses, out)
        launch = _prepare_spans(request, self.count, self.size, view_of(out), index)
        upload = jit.function_for(KernelSpec("upload", card_of(index).arch))
        words = self.template[:]
        words[0 : 2 * self.count : 2] = array("q", addresses)
        table = out.new_empty(len(words), dtype=torch.int64)
        source, target = words.buffer_info()[0], table.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(index)
        for offset in range(0, 8 * len(words), 8 * UPLOAD_WORDS):
            upload(source + offset, target + offset, stream)
        launch.run(target, out.data_ptr())


def round_state(state: torch.Tensor, result: str, out: torch.Tensor) -> None:
    index = state.get_device()
    function = jit.function_for(KernelSpec("round_state", card_of(index).arch, result=result))
    with torch.cuda.device(index):
        function(state.data_ptr(), out.data_ptr(), torch._C._cuda_getCurrentRawStream(index))
