"""Who owns which workspace. Every kernel finds its workspace zero and leaves it zero.

A stream's calls run in order, so they share one buffer for good. A call that is being captured gets its
own, because graphs captured on one stream can be replayed on several at once. Once many streams have
come, a call borrows a buffer that no unfinished work uses.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from cute_vsum.device import streams
from cute_vsum.plan.spec import WORKSPACE_WORDS
from cute_vsum.support.threads import in_new_thread

MAX_OWNERS = 128


class Workspace(NamedTuple):
    buffer: torch.Tensor
    address: int
    use: AbstractContextManager[Any]  # enter it for as long as one call's launches take


class _Loan(NamedTuple):
    buffer: torch.Tensor
    finished: torch.cuda.Event
    stream_id: int | None


_owned: dict[tuple[int, int | None], Workspace] = {}
_returned: dict[tuple[int, int], list[_Loan]] = defaultdict(list)  # by device and size, oldest first
_lock = threading.Lock()


def workspace_for(index: int, stream: int, words: int) -> Workspace:
    """Return at least `words` of workspace for the current device and stream."""
    if stream != streams.DEFAULT_STREAM and torch.cuda.is_current_stream_capturing():
        return _with_lock(_zeros(index, words))
    owner = streams.id_of(stream)
    return _owned.get((index, owner)) or _adopt(index, stream, owner) or _borrow(index, owner, words)


def buffers() -> list[torch.Tensor]:
    """Return every buffer that is kept between calls."""
    loans = [loan for loans in _returned.values() for loan in loans]
    return [workspace.buffer for workspace in _owned.values()] + [loan.buffer for loan in loans]


def _adopt(index: int, stream: int, stream_id: int | None) -> Workspace | None:
    if stream_id is None or (len(_owned) >= MAX_OWNERS and stream != streams.DEFAULT_STREAM):
        return None
    return _owned.setdefault((index, stream_id), _with_lock(_lasting_zeros(index, WORKSPACE_WORDS)))


def _borrow(index: int, stream_id: int | None, words: int) -> Workspace:
    size = min(1 << (words - 1).bit_length(), WORKSPACE_WORDS)
    loans = _returned[index, size]
    with _lock:
        free = (place for place, loan in enumerate(loans) if _is_free(loan, stream_id))
        place = next(free, None)
        loan = None if place is None else loans.pop(place)
    buffer, finished, _ = loan or (_lasting_zeros(index, size), torch.cuda.Event(), None)
    return Workspace(buffer, buffer.data_ptr(), _then_return(loans, _Loan(buffer, finished, stream_id)))


def _is_free(loan: _Loan, stream_id: int | None) -> bool:
    return (stream_id is not None and loan.stream_id == stream_id) or loan.finished.query()


@contextmanager
def _then_return(loans: list[_Loan], loan: _Loan) -> Iterator[None]:
    yield
    loan.finished.record()
    loans.append(loan)


def _with_lock(buffer: torch.Tensor) -> Workspace:
    # Compiled calls release the GIL, and one call's launches must stay adjacent.
    return Workspace(buffer, buffer.data_ptr(), threading.Lock())


def _zeros(index: int, words: int) -> torch.Tensor:
    return torch.zeros(words, dtype=torch.int64, device=torch.device("cuda", index))


def _lasting_zeros(index: int, words: int) -> torch.Tensor:
    # This thread's allocations may be going to a private pool, as when torch.compile warms up a CUDA
    # graph. Such a pool's owner reuses or releases memory that it does not know to be ours.
    stream, context = torch.cuda.current_stream(index), streams.driver().cuCtxGetCurrent()[1]

    def allocate() -> torch.Tensor:
        with torch.cuda.device(index), torch.cuda.stream(stream):
            streams.driver().cuCtxSetCurrent(context)  # a new thread starts in the primary one
            return _zeros(index, words)

    return in_new_thread(allocate)
