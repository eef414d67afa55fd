"""Sweeps the launch shapes of a dense sum, and prints the table for `plan.tuning`."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import mean
from typing import Any

import torch

from cute_vsum.bench import floor
from cute_vsum.bench.race import Race, expect
from cute_vsum.bench.setting import Setting
from cute_vsum.bench.timing import DEVICE_PROTOCOLS
from cute_vsum.device.card import card_of
from cute_vsum.launcher import Launch
from cute_vsum.plan.dense import plan_span, span_spec
from cute_vsum.plan.grids import SpanTile, span_grid
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.tuning import MIB, DenseRow

SIZES = tuple(2**power for power in (8, 10, 12, 14, 16, 18, *range(20, 29), 30))
THREADS = (128, 256, 512, 704, 768, 896, 1024)
BLOCKS_PER_MULTIPROCESSOR = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
TOLERANCE = 1.005  # a row grows to the next size if it is this close to the best


def measure_candidates(setting: Setting, repeats: int) -> Iterator[dict[str, Any]]:
    """Yield, for each size, every candidate row's times under the three protocols."""
    index = torch.cuda.current_device()
    card = card_of(index)
    spec = span_spec(KernelSpec("sum", card.arch), card)
    for x in setting.vectors(SIZES):
        race, expected, out = Race(f"{len(x):,}", [x], DEVICE_PROTOCOLS), expect(x), x.new_empty(())
        plans = {}
        for row in product(THREADS, BLOCKS_PER_MULTIPROCESSOR, (True, False)):
            if not _is_hopeless(candidate := DenseRow(x.nbytes, *row)):
                step = plan_span(spec, candidate, len(x), card)
                plans[row] = str((span_grid(spec, SpanTile(*step.tile), len(x)), candidate.streaming))
                race.enter({plans[row]: partial(floor.run, Launch([step], index), x, out)}, expected)
        results = [result["microseconds"] for result in race.run(repeats)]
        times = {repr(row): [own[plan] for own in results] for row, plan in plans.items()}
        yield {"bytes": x.nbytes, "times": times}


def _is_hopeless(row: DenseRow) -> bool:
    if row.max_bytes >= 256 * MIB:
        return row.threads < 512 or row.blocks_per_multiprocessor < 32
    return not row.streaming or (row.max_bytes > MIB and row.blocks_per_multiprocessor == 0)


def format_table(results: list[dict[str, Any]]) -> str:
    name = torch.cuda.get_device_name()
    return "\n".join([f'"{name}": (', *(f"    {row}," for row in table_rows(results)), "),"])


def table_rows(results: list[dict[str, Any]]) -> list[str]:
    """Cover the sizes with few rows, each within the tolerance of the best mean of the protocols."""
    rows: list[tuple[int, dict[str, float]]] = []
    for result in results:
        means = {row: mean(times) for row, times in result["times"].items()}
        good = {row: time for row, time in means.items() if time <= TOLERANCE * min(means.values())}
        if rows and (shared := {row: time for row, time in good.items() if row in rows[-1][1]}):
            rows[-1] = result["bytes"], shared
        else:
            rows.append((result["bytes"], good))
    # A boundary lies between two measured sizes.
    limits = [f"{size * 3 // 2:_}" for size, _ in rows[:-1]] + ["ANY_SIZE"]
    best = [min(good, key=good.__getitem__).strip("()") for _, good in rows]
    return [f"DenseRow({limit}, {shape})" for limit, shape in zip(limits, best, strict=True)]
