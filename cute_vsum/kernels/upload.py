"""Copies a piece of a host table to the device inside a launch's parameters.

Unlike a memcpy this needs no pinned buffer and no wait, and a captured graph keeps its own copy.
"""

from typing import Any

import cuda.bindings.driver as cuda
import cutlass
from cutlass import Constexpr, Int64, cute

from cute_vsum.plan.spec import UPLOAD_WORDS, KernelSpec


@cute.kernel
def upload_kernel(words: Any, target: Int64) -> None:
    _write(cute.make_ptr(Int64, target, cutlass.AddressSpace.gmem, assumed_align=16), words)


def _write(table: cute.Pointer, words: list[Int64]) -> None:
    for index, word in enumerate(words):
        table[index] = word


@cute.jit
def launch_upload(
    spec: Constexpr[KernelSpec], host_address: Int64, target: Int64, stream: cuda.CUstream
) -> None:
    table = cute.make_ptr(Int64, host_address, cutlass.AddressSpace.generic, assumed_align=8)
    words = [table[index] for index in range(UPLOAD_WORDS)]
    upload_kernel(words, target).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)
