"""An exact running total, for data that comes in pieces or lives on many machines."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from cute_vsum import runtime, sharding
from cute_vsum.ir import Reduction, Transform
from cute_vsum.ops import exact_states
from cute_vsum.runtime import checks, states, stored_state
from cute_vsum.runtime.torch_types import FLOATS
from cute_vsum.support import torch_private

Device = torch.device | str | int


class ExactSum:
    """The real-number sum of everything added so far.

    The result depends only on the values: not on their order, their chunks, the device or the number
    of ranks. It holds at least 2**72 elements and sums over 2**29 ranks at once; past its capacity
    the result is NaN. Like a tensor, it is updated on the current stream and has no lock.
    """

    def __init__(self, device: Device | None = None) -> None:
        self._state = _zero_state(torch.get_default_device() if device is None else device)

    @property
    def device(self) -> torch.device:
        return self._state.device

    def add(
        self,
        *tensors: torch.Tensor,
        transform: Transform | None = None,
        where: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        ignore_nan: bool = False,
    ) -> Self:
        """Add every element of real tensors on this device. No gradient flows through it.

        The options are those of `reduce`, and apply to each tensor. If it fails, nothing was added.
        """
        reduction, others, extras = exact_states.adding(weights, where, transform, ignore_nan, tensors)
        if not others and (call := runtime.find(reduction, tensors, self._state, None)):
            call.run(tensors, self._state, extras)  # such tensors have passed the checks
        elif tensors:
            _check_untraced()
            self._check(reduction, tensors, others)
            exact_states.add(self._state, reduction, tensors, others, extras)
        return self

    def _check(
        self, reduction: Reduction, tensors: Sequence[torch.Tensor], others: list[torch.Tensor]
    ) -> None:
        if sharding.has_dtensor([*tensors, *others]):
            raise TypeError(
                "an ExactSum holds one rank's total, and takes no DTensor; add its .to_local() and call "
                "all_reduce over the ranks that shard it, or call reduce on it with precision='exact'"
            )
        for position, tensor in enumerate(tensors):
            name = f"tensors[{position}]" if len(tensors) > 1 else "tensor"
            checks.check_tensor(tensor, name)
            if tensor.is_complex():
                raise TypeError(f"{name} is {tensor.dtype}; add its .real and .imag to two ExactSums")
            if tensor.device != self.device:
                raise ValueError(
                    f"{name} is on {tensor.device} and this ExactSum on {self.device}; "
                    "move either with .to(), or add it to an ExactSum there and merge that"
                )
            if others:
                checks.resolve(reduction, [tensor, *others], None, None)

    def reset(self) -> Self:
        """Start again from zero."""
        self._state.zero_()
        return self

    def to(self, device: Device) -> Self:
        """Move this accumulator, in place as a module is moved."""
        moved = _zero_state(device)
        if moved.device != self.device:  # or else a captured graph would lose the state that it adds to
            self._state = moved.copy_(self._state)
        return self

    def merge(self, other: "ExactSum") -> Self:
        """Add the total of `other`, which may be on any device and stays as it is."""
        if not isinstance(other, ExactSum):
            raise TypeError(f"merge takes an ExactSum, not {type(other).__name__}; use add for tensors")
        self._state += other._state.to(self.device)
        states.normalize(self._state)
        return self

    def all_reduce(self, group: "dist.ProcessGroup | None" = None) -> Self:
        """Replace each rank's total with the sum of all ranks' totals, in one integer all-reduce."""
        sharding.add_states(self._state, [sharding.checked_group(group)])
        return self

    def result(self, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        """Return the total as a 0-d tensor on this device, rounded once, ties to even."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be torch.float64, float32, float16 or bfloat16, not {dtype!r}")
        _check_untraced()
        return exact_states.rounded(self._state, dtype)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state on the CPU, with its format version. This waits for the device."""
        return stored_state.encode(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the total with a stored one. A damaged or newer state raises and changes nothing."""
        self._state.copy_(stored_state.decode(state))

    def __repr__(self) -> str:
        return f"ExactSum(device={str(self.device)!r})"


def _zero_state(device: Device) -> torch.Tensor:
    device = torch.device(device)
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"an ExactSum lives on a CUDA device or the CPU, not on {device}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA device; use ExactSum(device='cpu')")
    return states.zero(device)


def _check_untraced() -> None:
    """Only torch.compile takes the state for an input. Other tracers would keep it as a constant."""
    if not torch.compiler.is_dynamo_compiling() and torch_private.is_recorded():
        raise RuntimeError(
            "an ExactSum cannot be traced, exported or given fake tensors, except by torch.compile; "
            "use it outside, or call reduce_all with precision='exact'"
        )
