"""The planner's promises for sums by groups, at sizes that no test could run."""

import random

import pytest
import torch

from cute_vsum.ir.epilogues import MEAN, ROUND
from cute_vsum.plan import groups
from cute_vsum.plan.accumulators import BINS
from cute_vsum.plan.grids import MAX_BLOCKS, ceil_div
from tests.plans import grouped_job, meta


def draw(seed):
    rng = random.Random(seed)
    rows, size = (int(2 ** rng.uniform(0, 33)) for _ in range(2))
    width = rng.choice([1, 3, 8, 12, 64, 1000, 4096])
    x = meta((rows, width), rng.choice([torch.float64, torch.float32, torch.bfloat16, torch.int8]))
    options = {"precision": rng.choice(["high", "exact"]), "epilogue": rng.choice([ROUND, MEAN])}
    return x, *grouped_job(x, size, dtype=rng.choice([torch.float32, torch.float64]), **options)


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_temporary_memory_and_grids(first):
    for x, planner, job in map(draw, range(first, first + 500)):
        limit = max(2**28, x.nbytes)
        plan = planner.plan(planner.classify_segments(job, "int64", True, [0])[0])
        nodes = 8 * groups.node_words(plan, job)
        assert nodes <= x.nbytes / 7
        if not planner.scatters(job):
            assert (
                nodes + groups.SORT_BYTES_PER_ROW * len(x) + groups.SORT_BYTES_PER_GROUP * job.groups < limit
            )
        elif job.groups * job.width < 2**34:
            passes = planner.passes(job)
            assert 8 * passes.table_words < limit
            assert sum(count for _, count in passes.parts) == job.groups * passes.padded_width
        for spec, tile, _ in plan:
            tasks = job.groups * ceil_div(job.width // spec.items, 2**tile.log_lanes)
            assert spec.wide or max(tasks, len(x)) <= MAX_BLOCKS // 2 + 1
            assert (
                spec.accumulator is not BINS or 2 << tile.log_leaf + tile.log_lanes - 5 <= spec.most_vectors
            )


@pytest.mark.parametrize(
    ("rows", "size", "rounds"), [(2**24, 2**20, 2), (2**24, 256, 1), (2**24 + 1, 2**20, 1)], ids=str
)
def test_only_a_large_table_without_carries_takes_two_rounds(rows, size, rounds):
    planner, job = grouped_job(meta((rows,)), size)
    assert planner.passes(job)[0].rounds == rounds
