"""Reads the results of exact states."""

import torch

from cute_vsum.cpu import epilogue, limbs, rounding
from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.cpu.sums import ieee_arithmetic, store
from cute_vsum.ir.problem import Problem
from cute_vsum.plan.superaccumulator import STATE_WORDS


def round_state(state: torch.Tensor, result: str, out: torch.Tensor) -> None:
    with ieee_arithmetic():
        total = rounding.value_of(limbs.leading_bits(state_at(state.data_ptr())), result)
        store(view_of(out.data_ptr(), result, (), ()), [total], result)


def divide_states(problem: Problem, states: Array, count: int, empty: float) -> list[float]:
    """Return each part of a float64 mean, from the state of each channel."""
    with ieee_arithmetic():
        return [
            part.item() for part in epilogue.of_states(problem, list(states[:, None]), count, empty).values
        ]


def state_at(address: int) -> Array:
    return view_of(address, "int64", (1, STATE_WORDS), (STATE_WORDS, 1))
