"""Copies a piece of a list's directory to the device inside a launch's parameters.

Unlike a memcpy this needs no pinned buffer and no wait, and a captured graph keeps its own copy.
"""

from typing import Any

from cutlass import AddressSpace, Constexpr, Int64, cute

from cute_vsum.kernels.primitives import memory
from cute_vsum.kernels.start import start
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.spec import UPLOAD_WORDS, KernelSpec


@cute.kernel
def upload_kernel(spec: Constexpr[KernelSpec], words: Any, target: Int64) -> None:
    _write(cute.make_ptr(Int64, target, AddressSpace.gmem, assumed_align=16), words)


def _write(directory: cute.Pointer, words: list[Int64]) -> None:
    for index, word in enumerate(words):
        directory[index] = word


def launch_upload(spec: KernelSpec, given: Arguments) -> None:
    """The operand is in host memory."""
    directory = memory.host_words(given.data.operands[0])
    words = [directory[index] for index in range(UPLOAD_WORDS)]
    start(spec, upload_kernel, (words, given.data.out), 1, 1, given.stream)
