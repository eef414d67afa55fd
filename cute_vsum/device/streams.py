"""Tells streams apart, which their handles do not.

A new stream can get the handle of a destroyed one whose work still runs, and each context on a card has a
default stream of its own.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any

from cute_vsum.support import torch_private

DEFAULT_STREAM = 0  # never captured
PER_THREAD_STREAM = 2  # one handle that means a different stream in each thread


def id_of(stream: int) -> int | None:
    """Return what no other stream has or will have, if there is such a thing."""
    if stream == PER_THREAD_STREAM:
        return None
    error, stream_id = driver().cuStreamGetId(stream)
    return None if error else int(stream_id)


def current_place(index: int) -> Hashable:
    """Return a key for a device's current stream and any capture on it, or None. Its work runs in order."""
    stream = torch_private.current_stream(index)
    if stream != DEFAULT_STREAM:
        error, status, capture_id, *_ = driver().cuStreamGetCaptureInfo(stream)
        if error or status:  # a capturing stream refuses to give its ID
            return None if error else (index, stream, int(capture_id))
    stream_id = id_of(stream)
    return None if stream_id is None else (index, stream_id)


@cache
def driver() -> Any:
    from cuda.bindings import driver as bindings  # not at the top: CPU users need not load it

    return bindings
