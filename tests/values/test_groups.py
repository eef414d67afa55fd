"""Sums by offsets and by index."""

import copy
import math
import pickle
from fractions import Fraction

import pytest
import torch

from cute_vsum import Groups, mean, norm, reduce
from tests import caches, oracle
from tests.caches import new_sorts
from tests.oracle import small_integers
from tests.processes import ROOT

WIDTHS = [1, 3, 32]  # on a GPU, narrow rows go by atomics and wide ones by a sort


def by_index(index, size, device):
    return Groups.from_index(torch.as_tensor(index, device=device), size)


def by_offsets(offsets, device):
    return Groups.from_offsets(torch.as_tensor(offsets, device=device))


def added(x, index, size):
    """Return torch's sums, of values that add up exactly."""
    x, index = x.cpu().double(), index.cpu().long()
    return x.new_zeros(size, *x.shape[1:]).index_add(0, index[index >= 0], x[index >= 0])


@pytest.fixture
def sorts(monkeypatch):
    return new_sorts(monkeypatch)


def test_rows_of_no_group_and_empty_groups(device):
    x = torch.tensor([math.nan, 3, 4, 12, math.inf], device=device, requires_grad=True)
    for by in (by_offsets([1, 3, 3, 4], device), by_index([-1, 0, 0, 2, -100], 3, device)):
        oracle.assert_is(reduce(x, by=by), [7, 0, 12])
        oracle.assert_is(mean(x, by=by), [3.5, math.nan, 12])
        oracle.assert_is(mean(x, by=by, empty=-1), [3.5, -1, 12])
        oracle.assert_is(norm(x, by=by), [5, 0, 12])
        for function, gradient in ((reduce, [1, 1, 1]), (mean, [0.5, 0.5, 1]), (norm, [0.6, 0.8, 1])):
            (found,) = torch.autograd.grad(function(x, by=by), x, x.new_ones(3))
            oracle.assert_is(found, [0, *gradient, 0])


@pytest.mark.parametrize("shape", [(0,), (0, 32), (4, 0)])
@pytest.mark.parametrize("size", [0, 2])
def test_nothing_to_sum(device, shape, size):
    x = torch.ones(shape, device=device)
    for by in (by_offsets([0] * (size + 1), device), by_index(torch.full(shape[:1], -1), size, device)):
        assert torch.equal(reduce(x, by=by), x.new_zeros(size, *shape[1:]))


@pytest.mark.parametrize("width", WIDTHS)
def test_narrow_types_are_added_wide(device, width):
    x = torch.ones(3000, width, dtype=torch.bfloat16, device=device)
    for by in (by_offsets([0, 3000], device), by_index([0] * 3000, 1, device)):
        assert reduce(x, by=by, dtype=torch.float32).tolist() == [[3000] * width]


@pytest.mark.parametrize("size", [126, 127, 128, 32766, 32767, 32768])
def test_sizes_around_the_sort_keys_types(device, size):
    index = torch.tensor([size - 1, -(2**40), 0, size - 1, -256])
    x = small_integers(5, 16)
    assert torch.equal(
        reduce(x.to(device), by=by_index(index, size, device)).cpu(), added(x, index, size).float()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_exact_whatever_the_order_and_the_packing(device, dtype, width):
    """Each group is large values that cancel, a tie, and a tiny term that decides it."""
    lengths, info = [1, 2, 40, 700, 0, 3], torch.finfo(dtype)
    groups = []
    for length in lengths:
        large = oracle.random_bits(length * width, dtype).view(length, width)
        rest = torch.tensor([1, info.eps / 2, info.smallest_normal * info.eps], dtype=dtype)
        groups.append(torch.cat([large, rest[:, None].expand(3, width), -large]))
    x, counts = torch.cat(groups), torch.tensor(list(map(len, groups)))
    expected = [[1 + info.eps] * width] * len(lengths)
    index, order = torch.repeat_interleave(counts), torch.randperm(len(x))
    packed = torch.cat([torch.full((77, width), math.nan, dtype=dtype), x])
    offsets = 77 + torch.cat([counts[:1] * 0, counts.cumsum(0)])
    oracle.assert_is(reduce(packed.to(device), by=by_offsets(offsets, device), precision="exact"), expected)
    shuffled = by_index(index[order], len(lengths), device)
    oracle.assert_is(reduce(x[order].to(device), by=shuffled, precision="exact"), expected)


@pytest.mark.parametrize("value", [(2 - 2.0**-23) / 2, -(2 - 2.0**-23) * 2.0**127, 2.0**-149])
@pytest.mark.parametrize("size", [1, 5000])
def test_many_full_mantissas(device, value, size):
    count = 60 * size if size > 1 else 50_000
    x, index = torch.full((count,), value, device=device), torch.arange(count) % size
    total = reduce(x, by=by_index(index, size, device), dtype=torch.float64, precision="exact")
    assert set(total.tolist()) == {Fraction(value) * (count // size)}


@pytest.mark.parametrize("width", [1, 128])
def test_a_hub_among_short_groups(device, width):
    count = 2**17 // width + 5000
    x, index = small_integers(count, width), torch.randint(count // 8, (count,))
    index[::2] = 7
    expected = added(x, index, count // 8).float()
    assert torch.equal(reduce(x.to(device), by=by_index(index, count // 8, device)).cpu(), expected)
    keys, order = index.sort()
    offsets = torch.searchsorted(keys, torch.arange(count // 8 + 1))
    assert torch.equal(reduce(x[order].to(device), by=by_offsets(offsets, device)).cpu(), expected)


def test_an_index_is_sorted_once_for_tensors_of_any_width(device, sorts):
    index = torch.randint(9, (50,), device=device)
    by = Groups.from_index(index, 9)
    for width in (16, 40, 16):
        x = small_integers(50, width)
        assert torch.equal(reduce(x.to(device), by=by).cpu(), added(x, index, 9).float())
    assert len(sorts) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("width", WIDTHS)
def test_changes_in_place_are_followed(device, mode, width):
    with mode():
        x, labels = small_integers(6, width).to(device), torch.tensor([0, 1, 1, 2, 2, 2], device=device)
        by, offsets = Groups.from_index(labels, 4), Groups.from_offsets(labels[:3])
        for change in (lambda: None, lambda: labels.add_(1), lambda: labels[3:].zero_()):
            change()
            assert torch.equal(reduce(x, by=by).cpu(), added(x, labels, 4).float())
            assert torch.equal(reduce(x, by=offsets)[0], x[labels[0]])


@pytest.mark.parametrize("size", [5, 70_000])  # our sort, and torch's
def test_writes_that_torch_does_not_count_are_followed(device, size):
    x, index = small_integers(1500, 12).to(device), torch.randint(size, (1500,), device=device)
    by = Groups.from_index(index, size)
    for changed in (slice(0), slice(-1, None), slice(0), slice(None)):
        index.data[changed] = (index[changed] + 2) % size - 1
        assert torch.equal(reduce(x, by=by).cpu(), added(x, index, size).float())


def test_copies_leave_the_sort_behind(device):
    x, by = torch.ones(3, 16, device=device), by_index([1, 1, 0], 2, device)
    expected = reduce(x, by=by)
    for other in (copy.deepcopy(by), pickle.loads(pickle.dumps(by))):
        assert torch.equal(reduce(x, by=other), expected)
    assert b"Sorted" not in pickle.dumps(by)
    assert repr(by).startswith("<Groups: 2 by index")


@pytest.mark.parametrize("width", [1, 32])
@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (IndexError, "the number of groups; size is 2", lambda: by_index([0, 2, 1], 2, "cpu")),
        (IndexError, "out of range", lambda: by_index([0, 2**32, 1], 2, "cpu")),
        (IndexError, "out of range", lambda: by_index([-1, 0, -1], 0, "cpu")),
        (ValueError, "must not fall", lambda: by_offsets([0, 2, 1], "cpu")),
        (ValueError, "the input has 3 rows", lambda: by_offsets([0, 2, 4], "cpu")),
        (ValueError, "between 0 and", lambda: by_offsets([-1, 2, 3], "cpu")),
    ],
)
def test_bad_labels_on_the_cpu(error, message, make, width):
    by = make()
    out = torch.full((by._count(), width), 7.0)
    with pytest.raises(error, match=message):
        reduce(torch.ones(3, width), out, by=by)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "by must be a Groups", lambda x, i: reduce(x, by=i)),
        (TypeError, "from_offsets", lambda x, i: Groups(i)),
        (TypeError, "index must be a torch.Tensor", lambda x, i: Groups.from_index([0], 1)),
        (TypeError, "offsets must be int32 or int64", lambda x, i: Groups.from_offsets(i.float())),
        (ValueError, "one dimension", lambda x, i: Groups.from_index(i[None], 3)),
        (ValueError, "offsets is empty", lambda x, i: Groups.from_offsets(i[:0])),
        (TypeError, "not a tensor", lambda x, i: Groups.from_index(i, i.max())),
        (TypeError, "size must be an int, not bool", lambda x, i: Groups.from_index(i, True)),
        (ValueError, "not be negative", lambda x, i: Groups.from_index(i, -1)),
        (ValueError, r"at most 2\*\*48 groups", lambda x, i: Groups.from_index(i, 2**63)),
        (ValueError, "index has 2 elements", lambda x, i: reduce(x, by=Groups.from_index(i[:2], 3))),
        (ValueError, "index is on meta", lambda x, i: reduce(x, by=Groups.from_index(i.to("meta"), 3))),
        (ValueError, "one dimension", lambda x, i: reduce(x, dim=(0, 1), by=Groups.from_offsets(i))),
        (ValueError, "one dimension", lambda x, i: reduce(x[0, 0], by=Groups.from_offsets(i))),
        (ValueError, "only 'auto'", lambda x, i: reduce(x, strategy="atomic", by=Groups.from_offsets(i))),
        (ValueError, "for one tensor", lambda x, i: norm([x], by=Groups.from_offsets(i))),
        (ValueError, "real types only", lambda x, i: norm(x * 1j, by=Groups.from_offsets(i))),
        (ValueError, r"shape \(2, 4\)", lambda x, i: reduce(x, x.clone(), by=Groups.from_offsets(i))),
        (ValueError, "out overlaps tensor", lambda x, i: reduce(x, x, by=Groups.from_index(i, 3))),
        (ValueError, "out overlaps index", lambda x, i: reduce(i + 0, i, by=Groups.from_index(i, 3))),
        (RuntimeError, "tensor has no memory", lambda x, i: reduce(freed(x), by=Groups.from_index(i, 3))),
        (RuntimeError, "index has no memory", lambda x, i: reduce(x, by=Groups.from_index(freed(i), 3))),
    ],
)
def test_refusals(device, error, message, call):
    x, index = torch.ones(3, 4, device=device), torch.arange(3, device=device)
    caches.forget()
    for _ in range(2):  # cold, and then warm
        with pytest.raises(error, match=message):
            call(x, index)
        for out in (None, x.clone()):
            assert caches.warm(reduce, x, out, by=Groups.from_index(index, 3)).sum() == 12


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def test_meta_tensors():
    x, index = torch.empty(5, 7, device="meta"), torch.empty(7, dtype=torch.int32, device="meta")
    assert mean(x, dim=1, by=Groups.from_index(index, 3)).shape == (5, 3)


@pytest.mark.parametrize(("release", "sums"), [("0_2", [[2, 5], [1, 6]]), ("0_3", [[4, 5], [8, 1]])])
def test_opens_the_stored_pickle_of_a_release(release, sums):
    both = pickle.loads((ROOT / f"tests/data/groups_{release}.pickle").read_bytes())
    assert [reduce(torch.tensor([1.0, 2, 4]), by=by).tolist() for by in both] == sums
