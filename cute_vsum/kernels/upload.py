"""Copies a piece of a list's directory to the device inside a launch's parameters.

Unlike a memcpy this needs no pinned buffer and no wait, and a captured graph keeps its own copy.
"""

from typing import Any

import cuda.bindings.driver as cuda
from cutlass import AddressSpace, Constexpr, Int64, cute

from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.spec import UPLOAD_WORDS, KernelSpec


@cute.kernel
def upload_kernel(words: Any, target: Int64) -> None:
    _write(cute.make_ptr(Int64, target, AddressSpace.gmem, assumed_align=16), words)


def _write(directory: cute.Pointer, words: list[Int64]) -> None:
    for index, word in enumerate(words):
        directory[index] = word


@cute.jit
def launch_upload(
    spec: Constexpr[KernelSpec], stream: cuda.CUstream, workspace: Int64, target: Int64, host_address: Int64
) -> None:
    directory = memory.host_words(host_address)
    words = [directory[index] for index in range(UPLOAD_WORDS)]
    upload_kernel(words, target).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)
