"""Our radix sort, against torch's stable one."""

import random

import pytest
import torch

import cute_vsum
from cute_vsum.device import workspace
from cute_vsum.plan.groups import Labels
from cute_vsum.plan.sort import DIGITS, SORT_LOADS, carried_start, row_bits
from cute_vsum.runtime import sorting

pytestmark = pytest.mark.gpu

TILE = DIGITS * SORT_LOADS


def sort(index, request, kept=None):
    labels = Labels(str(index.dtype).removeprefix("torch."), index.stride(0), request.negatives)
    return sorting.Sorter(labels, request, index.get_device()).sort(index, index.data_ptr(), kept)


def assert_sorts(found, index, request):
    _, groups, negatives, is_sparse = request
    words, offsets = found[0], found[1][: (request.rows if is_sparse else groups) + 1]
    index = index.long().where((index >= 0) | (negatives != "wrapped"), index.long() + groups)
    keys, order = index.clamp(-1, groups).sort(stable=True)
    assert torch.equal(words, (keys + 1) << row_bits(groups) | order)
    sought = (
        torch.cat([keys.clamp(min=0), keys.new_tensor([groups])]) if is_sparse else torch.arange(groups + 1)
    )
    assert torch.equal(offsets, torch.searchsorted(keys, sought.cuda(), out_int32=True))


@pytest.mark.parametrize("seed", range(40))
def test_a_new_sort_and_a_kept_one(seed):
    rng = random.Random(seed)
    rows = rng.choice([0, 1, 2, 31, TILE - 1, TILE, TILE + 1, 70_001, 2**20, 3_000_001])
    groups = rng.choice([1, 2, 510, 511, 2**18, 5_000_000])
    negatives, dtype = rng.choice([("skipped", torch.int64), ("wrapped", torch.int32)])
    request, kept = sorting.Request(rows, groups, negatives, rows > 0 and rng.random() < 0.4), {}
    index = torch.empty(rows, 2, dtype=dtype, device="cuda")[:, 0]
    index.random_(-rng.choice([0, 1, groups]), rng.choice([1, groups, groups + 3]))
    assert_sorts(sort(index, request), index, request)
    for changed in (0, 0, 1, rows, 0):
        index.data[rows - changed :].random_(groups)
        assert_sorts(sort(index, request, kept), index, request)
    assert len(kept) == 1
    assert not any(buffer.any() for buffer in workspace.buffers())


@pytest.mark.parametrize("seed", range(12))
def test_what_a_sort_carries_follows_either_vector(seed):
    rng = random.Random(seed)
    rows, groups = rng.choice([2, TILE + 1, 70_001, 2_000_001]), rng.choice([1, 510, 511, 5_000_000])
    request, kept = sorting.Request(rows, groups, is_sparse=rng.random() < 0.4), {}
    index = torch.randint(-1, groups, (rows,), device="cuda")
    name, reach = rng.choice([("int32", 2**20), ("int64", 2**32)])
    carried = torch.randint(-reach, reach, (rows, 3), dtype=getattr(torch, name), device="cuda")[:, 1]
    sorter = sorting.Sorter(Labels("int64"), request, index.get_device(), Labels(name, 3))
    for changed in (index[:0], index[:0], carried[-1:], index[:1], carried):
        changed.data.random_(groups)
        found = sorter.sort(index, index.data_ptr(), kept, carried.data_ptr())
        assert_sorts(found, index, request)
        start = carried_start(rows if request.is_sparse else groups) // 4
        expected = carried[index.sort(stable=True).indices].clamp(1 - 2**31, 2**31 - 1)
        assert torch.equal(found[1][start : start + rows], expected.int())
    assert not any(buffer.any() for buffer in workspace.buffers())


def test_keys_that_reach_into_the_rows_half_of_a_word():
    size = 2**31 + 5
    index = torch.tensor([size - 1, 1, size - 1, 2**31 - 1], device="cuda")
    x = torch.tensor([1, 2, 4, 8], dtype=torch.float16, device="cuda")
    sums = cute_vsum.reduce(x, by=cute_vsum.Groups.from_index(index, size))
    assert (sums[index].tolist(), sums.sum().item()) == ([5, 2, 5, 8], 15)


def test_sorts_on_many_streams_wait_for_no_block_that_cannot_start():
    index, request = torch.randint(2**20, (2**22,), device="cuda"), sorting.Request(2**22, 2**20)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(8)] * 3:
        with torch.cuda.stream(stream):
            results.append(sort(index, request))
    torch.cuda.synchronize()
    for found in results:
        assert_sorts(found, index, request)
