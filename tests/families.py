"""One sum for each kernel family: every way to load, accumulate and finish."""

from typing import NamedTuple

import torch


class Family(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    options: dict = {}  # noqa: RUF012
    view: tuple = (...,)


LONG = (70_001,)
EXACT = {"precision": "exact"}
PEELED = (slice(1, None),)

FAMILIES = {
    "one block": Family((1001,), view=PEELED),
    **{
        f"{precision} {strategy}": Family(
            LONG, options={"precision": precision, "strategy": strategy}, view=PEELED
        )
        for precision in ("high", "fast", "exact")
        for strategy in ("single_pass", "two_pass", "atomic")
    },
    "float8": Family(LONG, torch.float8_e4m3fn),
    "bytes": Family(LONG, torch.int8),
    "complex": Family(LONG, torch.complex64, view=PEELED),
    "limbs": Family(LONG, torch.float64, EXACT),
    "squares": Family(LONG, torch.bfloat16, {"transform": "square", "dtype": torch.float32}),
    "gather": Family(LONG, view=(slice(None, None, 3),)),
    "sliced rows": Family((70, 1001), view=(..., slice(1, None))),
    "short rows": Family((300, 32), options={"dim": 1}),
    "long rows": Family((3, 70_000), options={"dim": 1}),
    "unaligned rows": Family((9, 4099), torch.float16, {"dim": 1, "dtype": torch.float32}),
    "interleaved": Family((20_000, 4), options={"dim": 0}),
    "columns": Family((3000, 64), torch.bfloat16, {"dim": 0, "dtype": torch.float32}),
    "unaligned columns": Family((2, 2000, 37), options={"dim": 1}),
    "exact rows": Family((70, 99), options={"dim": 1, **EXACT}),
    "exact columns": Family((3000, 37), torch.float64, {"dim": 0, **EXACT}),
}
