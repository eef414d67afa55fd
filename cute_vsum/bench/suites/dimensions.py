"""Sums along dimensions: the default, exact, and torch's."""

from collections.abc import Iterator
from itertools import product
from math import prod

import torch

from cute_vsum.api import Groups
from cute_vsum.bench import data
from cute_vsum.bench.peers import compiled_sum
from cute_vsum.bench.race import OURS, Race, expect
from cute_vsum.bench.setting import Setting, ours, sum_race, with_exact
from cute_vsum.bench.shapes import MODELS, random_shapes
from cute_vsum.runtime.torch_types import DTYPES

RANDOM_SHAPES = 120
MOST_CHECKED_ELEMENTS = 2**17  # without a GPU


def dims(setting: Setting) -> Iterator[Race]:
    """Round shapes of 2**26 elements."""
    count = setting.scaled(2**26)
    cases: list[tuple[tuple[int, ...], int]] = [
        ((count // columns, columns), dim)
        for columns in (4, 32, 1024, 32768, 2**22)
        if columns < count
        for dim in (0, 1)
    ]
    for name in ("float32", "bfloat16"):
        flat = data.typical(count, DTYPES[name], setting.device)
        for shape, dim in [*cases, ((64, count >> 16, 1024), 1)]:
            race = with_exact(x := flat.view(shape), "clean", f"{name} {shape} dim={dim}", dim)
            yield race.enter({"torch.compile": compiled_sum(x, dim)} if x.is_cuda else {}, expect(x, dim))


def shapes(setting: Setting) -> Iterator[Race]:
    """The shapes of real models, and random ones."""
    cases = [*MODELS, *random_shapes(setting.seed, RANDOM_SHAPES)]
    if setting.device.type != "cuda":
        cases = [case for case in cases if prod(case.extents) <= MOST_CHECKED_ELEMENTS]
    for name in ("float32", "bfloat16", "float64"):
        flat = data.typical(max(prod(case.extents) for case in cases), DTYPES[name], setting.device)
        for title, extents, summed in cases:
            x = flat[: prod(extents)].view(extents)
            yield with_exact(x, "clean", f"{name} {title} {extents} dim={summed}", summed)


def hostile(setting: Setting) -> Iterator[Race]:
    """Data over the whole exponent range, and data on which every output cancels to nearly nothing."""
    for count in map(setting.scaled, (2**20, 2**26)):
        for length in (length for length in (4, 1024, count // 16) if length < count):
            for name in ("float32", "bfloat16"):
                wide = data.whole_range(count, DTYPES[name], setting.device).view(-1, length)
                cancelling = data.cancelling(count, DTYPES[name], setting.device, length).view(-1, length)
                for kind, rows in (("whole range", wide), ("cancelling", cancelling)):
                    for x, dim in ((rows, 1), (rows.t().contiguous(), 0)):
                        yield with_exact(x, "clean", f"{name} {tuple(x.shape)} dim={dim} {kind}", dim)


def undecided(setting: Setting) -> Iterator[Race]:
    """Exact sums of normal values, and with 0.5% and with all of the outputs made too hard for bounds."""
    count = setting.scaled(2**24)
    for name, length in product(("float32", "bfloat16"), (8, 128, 4096)):
        rows = data.typical(count, DTYPES[name], setting.device).view(-1, length)
        inputs = {OURS: rows, "0.5%": data.with_hard_rows(rows, 0.005), "all": data.with_hard_rows(rows, 1)}
        columns = {share: own.t().contiguous() for share, own in inputs.items()}
        for dim, given in ((1, inputs), (0, columns)):
            race = Race(f"{name} {tuple(given[OURS].shape)} dim={dim}", [rows], ("clean",))
            for share, x in given.items():
                race.enter({share: ours(x, dim=dim, precision="exact")}, expect(x, dim))
            yield race
        if length == 8:
            race = Race(f"{name} groups of 8 x 128", [rows], ("clean",))
            by = Groups.from_offsets(torch.arange(0, count // 128 + 1, 8, device=setting.device))
            for share, own in inputs.items():
                x = own.view(-1, 128, 8).mT.contiguous()
                race.enter({share: ours(x.view(-1, 128), by=by, precision="exact")}, expect(x, 1))
            yield race


def cpu(setting: Setting) -> Iterator[Race]:
    """CPU tensors, in wall time."""
    for name in ("float32", "bfloat16", "float64"):
        flat = data.typical(2**22, DTYPES[name], torch.device("cpu"))
        for length in (1, 2, 8, 1000, 500_000):
            rows = flat[: len(flat) // length * length]
            for x, dim in ((rows.view(-1, length), 1), (rows.view(length, -1), 0)):
                calls = {OURS: ours(x, dim=dim), "exact": ours(x, dim=dim, precision="exact")}
                yield sum_race(x, ("cpu",), calls, f"{name} {tuple(x.shape)} dim={dim}", dim)
