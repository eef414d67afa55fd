"""Operations on an exact sum's state, on either device and without waiting for it."""

import torch

from cute_vsum import launcher
from cute_vsum.checks import DTYPES
from cute_vsum.cpu import limbs, rounding
from cute_vsum.plan.fixed_point import LIMB_BITS, LIMBS, OVERFLOW, STATE_WORDS

TOP_LIMB_BOUND = 2 ** (LIMB_BITS - 1)


def zero(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # so that it can be added to outside inference mode
        return torch.zeros(STATE_WORDS, dtype=torch.int64, device=device)


def normalize(state: torch.Tensor) -> None:
    """Make room again after states were added word by word, and flag a total that is past the capacity."""
    limbs.carry(state)
    top = state[LIMBS - 1]
    state[OVERFLOW] += top.abs() >= TOP_LIMB_BOUND
    top.clamp_(-TOP_LIMB_BOUND, TOP_LIMB_BOUND)
    state[LIMBS:].clamp_(max=1)


def result(state: torch.Tensor, result_type: str) -> torch.Tensor:
    if not state.is_cuda:
        return rounding.round_limbs(state[None], DTYPES[result_type]).reshape(())
    out = torch.empty((), dtype=DTYPES[result_type], device=state.device)
    launcher.round_state(state, result_type, out)
    return out
