"""Who owns which scratch. Every kernel finds its scratch zero and leaves it zero.

A stream's calls run in order, so they share one buffer. A call that is being captured gets its own,
because graphs captured on one stream can be replayed on several at once.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch

from cute_vsum.plan.spec import SCRATCH_WORDS

MAX_CACHED_STREAMS = 128
PER_THREAD_STREAM = 2  # cudaStreamPerThread: one handle that means a different stream in each thread


class Scratch:
    """A zeroed buffer on the current stream. Hold `lock` to keep a call's launches together."""

    def __init__(self, index: int, words: int) -> None:
        self.buffer = torch.zeros(words, dtype=torch.int64, device=torch.device("cuda", index))
        self.address = self.buffer.data_ptr()
        self.lock = threading.Lock()


def scratch_for(index: int, stream: int, words: int) -> Scratch:
    if torch._C._cuda_isCurrentStreamCapturing() or stream == PER_THREAD_STREAM:
        return Scratch(index, words)
    return _stream_scratch(index, stream)


# Eviction is safe: torch hands freed memory only to later work on the stream it was allocated on.
@lru_cache(MAX_CACHED_STREAMS)
def _stream_scratch(index: int, handle: int) -> Scratch:
    stream = torch.cuda.current_stream(index)

    def allocate() -> Scratch:
        with torch.cuda.device(index), torch.cuda.stream(stream):
            return Scratch(index, SCRATCH_WORDS)

    # This thread's allocations may be going to a private pool, as when torch.compile warms up a CUDA
    # graph. Such a pool's owner reuses or releases memory that it does not know to be ours.
    with ThreadPoolExecutor(1) as elsewhere:
        try:
            allocation = elsewhere.submit(allocate)
        except RuntimeError:  # no new threads while the interpreter shuts down
            return allocate()
        return allocation.result()
