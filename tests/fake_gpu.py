"""Runs the GPU's host code on CPU tensors, with a stand-in for every compiled function."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from cute_vsum import jit, launcher
from cute_vsum.device import streams, workspace
from cute_vsum.runtime import sorting, typed
from cute_vsum.support import torch_private
from tests import caches
from tests.cards import CARDS

STREAM = 0x5EA


def _forget():
    caches.forget()
    sorting.shared_sorter.cache_clear()
    for cached in (launcher.allocator_for, launcher._helper, launcher._sort_launch, launcher._ordered_launch):
        cached.cache_clear()


def _empty(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


@contextmanager
def fake_gpu(function_for, empty=_empty, card=CARDS[90]):
    """Give the workspace. `function_for` takes a spec, and returns what is called in its kernel's place."""
    buffer = workspace._with_lock(torch.zeros(1, dtype=torch.int64))
    with ExitStack() as stack:
        for owner, name, value in (
            (torch.Tensor, "is_cuda", True),
            (torch.Tensor, "get_device", lambda _: 0),
            (torch.cuda, "device_count", lambda: 1),
            (jit, "function_for", function_for),
            (torch_private, "empty_on_current_device", empty),
            (launcher, "current_stream", lambda _: STREAM),
            (launcher, "workspace_for", lambda *_: buffer),
            (streams, "current_place", lambda _: STREAM),
            *((module, "card_of", lambda _: card) for module in (launcher, typed)),
        ):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.callback(_forget)
        _forget()
        yield buffer
