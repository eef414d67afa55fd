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
        self.scratch_words = plan.scratch_words
        self.index = index

    def __call__(self, address: int, out_address: int) -> None:
        index = self.index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self(address, out_address)
        stream = torch._C._cuda_getCurrentRawStream(index)
        if not self.scratch_words:
            for grid in self.grids:
                self.function(address, out_address, 0, grid, self.shape, stream)
            return
        scratch = workspace.scratch_for(index, stream, self.scratch_words)
        with scratch.lock:  # compiled calls release the GIL, and two passes must stay adjacent
            for grid in self.grids:
                self.function(address, out_address, scratch.address, grid, self.shape, stream)


@lru_cache(1024)
def prepare(request: Request, source: View, target: View, aligned: bool, index: int) -> Launch:
    """Plan a sum with a grid sized for device `index`, and compile its kernel if need be."""
    return Launch(planner.plan_sum(request, source, target, aligned, card_of(index)), index)


@lru_cache(1024)
def _prepare_spans(request: Request, count: int, size: int, target: View, index: int) -> Launch:
    return Launch(planner.plan_many(request, count, size, target, card_of(index)), index)


def sum_spans(request: Request, addresses: Sequence[int], sizes: Sequence[int], out: torch.Tensor) -> None:
    """Write one total over many stretches of dense memory, given by address and size in bytes."""
    index = out.get_device()
    count = len(addresses)
    offsets = array("q", accumulate(sizes, initial=0))
    target = View((), (), out.is_neg(), out.is_conj())
    launch = _prepare_spans(request, count, offsets[-1], target, index)

    words = 2 * len(offsets) + -2 * len(offsets) % UPLOAD_WORDS
    host_table = array("q", bytes(8 * words))
    host_table[0 : 2 * count : 2] = array("q", addresses)
    host_table[1 : 2 * count + 2 : 2] = offsets
    table = torch.empty(words, dtype=torch.int64, device=out.device)
    upload = jit.function_for(KernelSpec("upload", card_of(index).arch))
    with torch.cuda.device(index):
        stream = torch._C._cuda_getCurrentRawStream(index)
        for offset in range(0, 8 * words, 8 * UPLOAD_WORDS):
            upload(host_table.buffer_info()[0] + offset, table.data_ptr() + offset, stream)
        launch(table.data_ptr(), out.data_ptr())


def round_state(state: torch.Tensor, result: str, out: torch.Tensor) -> None:
    index = state.get_device()
    function = jit.function_for(KernelSpec("round_state", card_of(index).arch, result=result))
    with torch.cuda.device(index):
        function(state.data_ptr(), out.data_ptr(), torch._C._cuda_getCurrentRawStream(index))
