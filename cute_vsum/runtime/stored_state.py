"""The stored form of an exact sum's state. docs/exact.md documents it."""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from cute_vsum.plan.superaccumulator import LIMB_BITS, LIMB_COUNT, STATE_WORDS

VERSION = 1
KEYS = ("version", "words", "checksum")
MISMATCH = "its checksum does not match"
PER_RANK_ADVICE = (
    ". torch.distributed.checkpoint mixes up the states of ranks that save different totals under one key: "
    "give each rank a key of its own, as in {f'total.{rank}': total}, or call all_reduce before saving"
)


def encode(state: torch.Tensor) -> dict[str, Any]:
    words = _canonical(state.tolist())
    return {
        "version": VERSION,
        "words": torch.tensor(words, dtype=torch.int64, device="cpu"),
        "checksum": _checksum(words),
    }


def decode(stored: Mapping[str, Any]) -> torch.Tensor:
    """Return the state in a `state_dict`, or raise."""
    if not isinstance(stored, Mapping):
        raise TypeError(f"expected the dict that ExactSum.state_dict() returns, not {type(stored).__name__}")
    version = stored.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"this ExactSum state has format version {version}, and this cute_vsum reads up to {VERSION}; "
            "upgrade cute_vsum"
        )
    if damage := _find_damage(stored):
        advice = PER_RANK_ADVICE if damage == MISMATCH else ""
        raise ValueError(f"this ExactSum state is damaged: {damage}; restore it from another copy{advice}")
    state: torch.Tensor = stored["words"]
    return state


def _find_damage(stored: Mapping[str, Any]) -> str | None:
    if set(stored) != set(KEYS):
        return f"its keys are {list(stored)} rather than {list(KEYS)}"
    version, state, checksum = (stored[key] for key in KEYS)
    if type(version) is not int or version != VERSION:
        return f"{version!r} is not a format version"
    is_dense = isinstance(state, torch.Tensor) and state.layout == torch.strided and not state.is_meta
    if not is_dense or state.dtype != torch.int64 or state.shape != (STATE_WORDS,):
        return f"'words' is not an int64 tensor of {STATE_WORDS} elements"
    words = state.tolist()
    if type(checksum) is not int or checksum != _checksum(words):
        return MISMATCH
    if words != _canonical(words) or abs(words[LIMB_COUNT - 1]) > 2**LIMB_BITS:
        return "its words are out of range"
    return None


def _canonical(words: list[int]) -> list[int]:
    """Pass all carries, so that equal sums are stored alike. With a flag up, the limbs mean nothing."""
    flags = [int(flag != 0) for flag in words[LIMB_COUNT:]]
    limbs = [] if any(flags) else words[:LIMB_COUNT]
    total = sum(limb << (LIMB_BITS * index) for index, limb in enumerate(limbs))
    lower = [(total >> (LIMB_BITS * index)) % 2**LIMB_BITS for index in range(LIMB_COUNT - 1)]
    return [*lower, total >> (LIMB_BITS * (LIMB_COUNT - 1)), *flags]


def _checksum(words: list[int]) -> int:
    return zlib.crc32(struct.pack(f"<{STATE_WORDS}q", *words))
