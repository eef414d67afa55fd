"""The planner's promises for sums by groups, at sizes that no test could run."""

import math
import random
from unittest.mock import Mock

import pytest
import torch

from cute_vsum import Groups, reduce
from cute_vsum.ir.epilogues import MEAN, ROUND
from cute_vsum.launcher import GroupsLauncher
from cute_vsum.plan.accumulators import BINS
from cute_vsum.plan.arguments import bind
from cute_vsum.plan.grids import MAX_BLOCKS, ceil_div
from cute_vsum.plan.groups import MEMORY_LIMIT_PER_ROW, Labels, Order
from tests.cards import CARDS
from tests.fake_gpu import fake_gpu
from tests.plans import grouped_job, meta


def draw(seed):
    rng = random.Random(seed)
    rows, size = (int(2 ** rng.uniform(0, 33)) for _ in range(2))
    width = rng.choice([1, 3, 8, 12, 64, 1000, 4096])
    x = meta((rows, width), rng.choice([torch.float64, torch.float32, torch.bfloat16, torch.int8]))
    options = {"precision": rng.choice(["high", "exact"]), "epilogue": rng.choice([ROUND, MEAN])}
    return x, *grouped_job(x, size, dtype=rng.choice([torch.float32, torch.float64]), **options)


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_the_launcher_keeps_to_the_memory_limit_and_serves_each_output_once(first):
    passes, allocated = [], []

    def function_for(spec):
        return lambda *values: passes.append(bind(spec, values).sizes)

    def allocate(shape, strides, dtype):
        allocated.append(meta(shape, dtype))
        return allocated[-1]

    with fake_gpu(function_for, allocate):
        for x, planner, job in map(draw, range(first, first + 500)):
            passes.clear(), allocated.clear()
            launcher, labels = GroupsLauncher(planner, 0), Labels("int64")
            data = [0] * (4 if planner._planner.spec.problem.epilogue.divides else 2)
            launcher.segments(job, labels, Order(True), [0])(data, 0, 8, tuple)
            assert allocated.pop().nbytes <= x.nbytes / 7
            if launcher.scatters(job) and job.groups * job.width < 2**34:
                passes.clear()
                launcher.scatter(job, labels)(data, 0, 0, tuple)
                (table,) = allocated
                limit = max(2**28, x.nbytes, MEMORY_LIMIT_PER_ROW * len(x))
                assert 8 * max(own.table_words for own in passes) <= table.nbytes < limit
                ends = [own.first_output + own.outputs for own in passes]
                assert [own.first_output for own in passes] == [0, *ends[:-1]]
                assert ends[-1] == job.groups * passes[0].padded_width >= job.groups * job.width


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_tasks_fit_their_grids_and_leaves_their_cells(first):
    for x, planner, job in map(draw, range(first, first + 500)):
        plan = planner.plan(planner.classify_segments(job, "int64", Order(True), [0])[0])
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


@pytest.mark.parametrize("arch", CARDS)
def test_the_nodes_of_a_gathered_sum_are_small_beside_the_rows(arch):
    sizes, index = [], torch.zeros(2**18, dtype=torch.int64)

    def empty(shape, strides, dtype):
        sizes.append(math.prod(shape) * dtype.itemsize)
        return torch.empty_strided(shape, strides, dtype=dtype)

    by = Groups.from_index(index, 2**10, rows=index.clone())
    with fake_gpu(lambda spec: Mock(), empty, CARDS[arch]):
        reduce(torch.empty(2**10, 4, 64), weights=torch.empty(2**18, 4, 1), by=by)
    assert 2**20 < max(sizes) <= 2**28 / 16
