"""Operations on an exact sum's state, on either device and without waiting for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from cute_vsum import cpu, launcher
from cute_vsum.ir import Problem, dtypes
from cute_vsum.plan.superaccumulator import (
    LIMB_BITS,
    LIMB_COUNT,
    LOWEST_EXPONENT,
    OVERFLOW,
    STATE_WORDS,
    carry,
    limb_of,
)
from cute_vsum.runtime import memory
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.support import torch_private

HALF_LIMB = 2 ** (LIMB_BITS - 1)


def is_needed(precision: str, result: torch.dtype, dtype: torch.dtype) -> bool:
    """Tell whether the parts of a sum must meet in a state.

    Integers too are rounded only once, unless the result is an integer, which wraps in any order.
    """
    if dtypes.is_integer(NAMES[result]):
        return False
    return precision == "exact" or dtypes.is_integer(NAMES[dtype])


def zero(device: torch.device, *shape: int) -> torch.Tensor:
    """Return one state, or an array of them."""
    zeros = partial(torch.zeros, (*shape, STATE_WORDS), dtype=torch.int64, device=device)
    if torch.compiler.is_dynamo_compiling():
        return zeros()
    # So that it can be added to outside inference mode, and has an address inside torch.func.
    with torch.inference_mode(False), torch_private.without_transforms():
        return zeros()


def check(state: torch.Tensor, shape: Sequence[int] = ()) -> None:
    """A state is read and written by its address."""
    if state.dtype != torch.int64 or state.shape != (*shape, STATE_WORDS) or not state.is_contiguous():
        raise ValueError(f"an exact state is a contiguous int64 tensor of {STATE_WORDS} elements")
    memory.check_storage(state, "this ExactSum")


@contextmanager
def restored_on_failure(state: torch.Tensor) -> Iterator[None]:
    """Make several additions one: a later one's kernel may fail to build, or its build be interrupted."""
    with torch_private.without_transforms():
        before = state.clone()
        try:
            yield
        except BaseException:
            state.copy_(before)
            raise


def normalize(state: torch.Tensor) -> None:
    """Make room again after states were added word by word, and flag a total that is past the capacity."""
    carry(state)
    top = state[..., LIMB_COUNT - 1]
    state[..., OVERFLOW] += top.abs() >= HALF_LIMB
    top.clamp_(-HALF_LIMB, HALF_LIMB)
    state[..., LIMB_COUNT:].clamp_(max=1)


def of_count(count: int, device: torch.device) -> torch.Tensor:
    state, limb = zero(device), limb_of(0)
    high, low = divmod(count << (-LOWEST_EXPONENT - limb * LIMB_BITS), 2**LIMB_BITS)
    state[limb].fill_(low)
    state[limb + 1].fill_(high)
    return state


def write_result(state: torch.Tensor, dtype: torch.dtype, address: int) -> None:
    """Round the total to a real float type, and store it on the state's device."""
    write_results(state, Problem(result=NAMES[dtype]), address)


def write_results(
    states: torch.Tensor, problem: Problem, address: int, numbers: Sequence[float] = ()
) -> None:
    """Take contiguous states, with a channel's side by side. Apply the epilogue, and store each output."""
    data = states.data_ptr(), address, *[0] * len(problem.auxiliaries), *numbers
    outputs = states.numel() // (problem.channels * STATE_WORDS)
    if states.is_cuda:
        launcher.round_states(problem, data, outputs, states.get_device())
    else:
        cpu.round_states(problem, data, outputs)
