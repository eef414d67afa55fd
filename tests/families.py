"""One sum for each kernel family: every way to load, accumulate and finish."""

from typing import NamedTuple

import torch

from cute_vsum.ir import epilogues
from tests.plans import grouped_plan, meta, plan_of


class Family(NamedTuple):
    planned: str  # on an H100
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    options: dict = {}  # noqa: RUF012
    view: tuple = (...,)
    weights: tuple[int, ...] | None = None  # their shape, and the mask's
    where: tuple[int, ...] | None = None

    def plan(self, card):
        weights, where = self.weights and meta(self.weights), self.where and meta(self.where, torch.bool)
        x = meta(self.shape, self.dtype)[self.view]
        return plan_of(x, card, weights=weights, where=where, **self.options)


LONG = (70_001,)
PEELED = (slice(1, None),)
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
EXACT = {"precision": "exact"}
ROWS, COLUMNS = {"dim": 1, "dtype": F32}, {"dim": 0, "dtype": F32}
MEAN = {"epilogue": epilogues.MEAN, "dtype": F64}

FAMILIES = {
    "one block": Family("span vector float64", (1001,), view=PEELED),
    **{
        f"{precision} {strategy}": Family(
            f"span vector {accumulator} {strategy}",
            (300_001,) if (precision, strategy) == ("exact", "single_pass") else LONG,
            options={"precision": precision, "strategy": strategy},
            view=PEELED,
        )
        for precision, accumulator in (("high", "float64"), ("fast", "float32"), ("exact", "bins"))
        for strategy in ("single_pass", "two_pass", "atomic")
    },
    "claimed chunks": Family(
        "span vector bins single_pass claiming", (2**23 + 9,), options=EXACT, view=PEELED
    ),
    "float8": Family("span vector float64 single_pass", LONG, torch.float8_e4m3fn),
    "bytes": Family("span vector int64 single_pass", LONG, torch.int8),
    "complex": Family("span vector float64 single_pass", LONG, torch.complex64, view=PEELED),
    "limbs": Family("span vector limbs single_pass", LONG, F64, EXACT),
    "norm": Family(
        "span vector float64 single_pass",
        LONG,
        BF16,
        {"transform": "square", "epilogue": epilogues.ROOT, "dtype": F64},
    ),
    "dot": Family("span vector/vector float64 single_pass", LONG, weights=LONG),
    "exact dot": Family("span vector/vector limbs single_pass", LONG, options=EXACT, weights=LONG),
    "masked mean": Family(
        "span vector/scalars float64 single_pass", (70_002,), options=MEAN, view=PEELED, where=LONG
    ),
    "gather": Family("rows one by one float64 single_pass", LONG, view=(slice(None, None, 3),)),
    "atomic gather": Family(
        "rows one by one float64 atomic", LONG, options={"strategy": "atomic"}, view=(slice(None, None, 3),)
    ),
    "sliced rows": Family("rows scalars float64 single_pass", (70, 1001), view=(..., slice(1, None))),
    "tiny rows": Family("rows one by one float64 alone", (3000, 3), options=ROWS),
    "short rows": Family("rows vector float64", (300, 32), options=ROWS),
    "long rows": Family("rows vector float64 single_pass", (3, 70_000), options=ROWS),
    "odd rows": Family("rows one by one float64", (9, 4099), F16, ROWS),
    "weighted rows": Family(
        "rows vector/vector/same float64", (70, 1000), options=ROWS | MEAN, weights=(1000,), where=(70, 1)
    ),
    "few columns": Family("columns one by one float64 single_pass", (20_000, 4), options=COLUMNS),
    "odd columns": Family("columns one by one float64", (2, 2000, 37), options={"dim": 1}),
    "packed columns": Family("columns vector float64 single_pass", (16_500, 512), F32, COLUMNS),
    "short columns": Family("columns vector float64 alone", (3, 100_000), options=COLUMNS),
    "short odd columns": Family("columns scalars float64 alone", (3, 100_001), options=COLUMNS),
    "exact small total": Family("rows one by one interval or bins single_pass", LONG, options=EXACT),
    "exact tiny rows": Family("rows one by one interval or bins alone", (3000, 3), options=ROWS | EXACT),
    "exact rows": Family("rows one by one interval or bins", (70, 99), options=ROWS | EXACT),
    "exact columns": Family(
        "columns one by one interval or bins single_pass", (3000, 37), options=COLUMNS | EXACT
    ),
    "exact short columns": Family(
        "columns scalars interval or bins alone", (3, 100_001), options=COLUMNS | EXACT
    ),
    "repaired rows": Family(
        "rows vector/vector interval single_pass, then rows vector/vector limbs atomic",
        (3, 70_000),
        options=ROWS | EXACT,
        weights=(70_000,),
    ),
    "repaired columns": Family(
        "columns one by one compensated, then columns one by one limbs atomic",
        (3000, 37),
        F64,
        {"dim": 0, **EXACT},
    ),
    "repaired tiny rows": Family(
        "rows one by one compensated alone, then rows one by one limbs alone",
        (3000, 3),
        F64,
        {"dim": 1, **EXACT},
    ),
    "exact means": Family("rows one by one bins", (70, 99), options=ROWS | EXACT | MEAN, where=(70, 99)),
}


class GroupFamily(NamedTuple):
    planned: str
    by: str
    shape: tuple[int, ...]
    size: int
    dtype: torch.dtype = torch.float32
    options: dict = {}  # noqa: RUF012

    def plan(self, card):
        return grouped_plan(meta(self.shape, self.dtype), self.size, self.by, card, **self.options)


GROUP_FAMILIES = {
    "short segments": GroupFamily("segments 1 float64", "offsets", (70_001,), 9000),
    "long segments": GroupFamily("segments 1 interval, segments 1 bins", "offsets", (70_001,), 3, F32, EXACT),
    "narrow segments": GroupFamily("segments 4 float64", "offsets", (9001, 12), 70),
    "wide segments": GroupFamily("segments 4 float64", "offsets", (4200, 132), 70),
    "float64 segments": GroupFamily(
        "segments 2 compensated, segments 1 limbs", "offsets", (4200, 6), 9, F64, EXACT
    ),
    "sorted": GroupFamily("sorted 4 interval, sorted 1 bins", "index", (4200, 128), 70, F32, EXACT),
    "sorted means": GroupFamily("sorted 1 float64", "index", (900, 37), 70, F16, MEAN),
    "thin": GroupFamily("sorted 8 float64", "index", (300, 256), 500, BF16),
    "exact thin": GroupFamily("sorted 8 interval, sorted 1 bins", "index", (300, 256), 500, BF16, EXACT),
    "sparse": GroupFamily("sorted 4 float64", "index", (900, 12), 70_000),
    "exact sparse": GroupFamily("sorted 4 interval, sorted 1 bins", "index", (900, 12), 70_000, F32, EXACT),
    "scattered": GroupFamily("scatter 1 bins", "index", (20_001, 3), 3000),
    "scattered means": GroupFamily("scatter 1 limbs", "index", (20_001,), 70, F64, MEAN),
    "scattered integers": GroupFamily("scatter 1 int64", "index", (20_001,), 70, torch.int16),
}

# Terms and statistics that take arithmetic, and a family of each mapping and finish to try them in.
HEAVY = {
    "formula": {"transform": lambda a: torch.where(a > 0, a * a - 0.5, 3)},
    "variance": {"epilogue": epilogues.VARIANCE},
    "logsumexp": {"epilogue": epilogues.LOGSUMEXP},
}
HEAVY_FAMILIES = [
    *map(FAMILIES.get, ("high single_pass", "long rows", "odd rows")),
    *map(FAMILIES.get, ("few columns", "packed columns", "short columns")),
    *map(GROUP_FAMILIES.get, ("short segments", "wide segments", "thin", "scattered")),
]
