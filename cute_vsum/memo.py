"""Remembers what was worked out for a call, for the next call with tensors like its own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch

Value = TypeVar("Value")

MAX_VARIANTS = 32  # under one key


class Memo(Generic[Value]):
    """Tensors are alike if their class, dtype, device, shape, strides, lazy signs and requires_grad agree,
    and autocast, inference mode and torch.jit.trace treat them alike.

    torch.compile's guards compare all that in one call, for less than reading any two of them costs.
    """

    def __init__(self, max_keys: int) -> None:
        self._max_keys = max_keys
        self._entries: dict[Hashable, list[tuple[Callable[..., bool], Value]]] = {}
        # Pairs of a test on tensors and the value for those that pass. Bound here to spare a Python call.
        self.candidates = self._entries.get

    def remember(self, key: Hashable, tensors: Sequence[torch.Tensor], value: Value) -> None:
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        if len(self._entries) >= self._max_keys:
            self._entries.clear()
        self._entries[key] = [(guards.check, value), *self._entries.get(key, ())][:MAX_VARIANTS]
