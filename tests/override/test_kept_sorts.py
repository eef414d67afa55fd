"""A sort that the override keeps belongs to one index, and follows it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cute_vsum.runtime import kept_sorts
from tests.caches import new_sorts
from tests.oracle import small_integers

ROWS, WIDTH, GROUPS = 60, 32, 5


@pytest.fixture(autouse=True)
def sorts(monkeypatch):
    """Keep the sort of any index, and list those that are made anew."""
    monkeypatch.setattr(kept_sorts, "LEAST_KEPT_ROWS", 0)
    return new_sorts(monkeypatch)


def scattered(index, source):
    return source.new_zeros(GROUPS, source.shape[1]).scatter_add_(0, index.expand_as(source), source)


def by_product(index, source):
    return torch.nn.functional.one_hot(index, GROUPS).t().float() @ source


def test_views_that_start_together_keep_their_own_sorts(device):
    index = torch.zeros(2 * ROWS, dtype=torch.int64, device=device)
    first, other, again = map(kept_sorts.sorts_of, (index[:ROWS], index[::2], index[:ROWS]))
    assert first is again is not other


def test_operators_share_a_kept_sort(override, device, sorts):
    index, source = torch.randint(GROUPS, (ROWS,), device=device), torch.ones(ROWS, WIDTH, device=device)
    with override(strict=True):
        for _ in range(2):
            scattered(index[:, None], source).index_add_(0, index, source)
    assert len(sorts) == 1


def test_a_kept_sort_is_never_stale(override, device, sorts):
    edges, source = torch.randint(GROUPS, (2, ROWS), device=device), small_integers(ROWS, WIDTH).to(device)

    def check():
        for index in edges:
            with override(strict=True):
                result = scattered(index[:, None], source)
            assert torch.equal(result, by_product(index, source))

    check(), check()
    assert len(sorts) == 2
    edges.data[1, 7] = (edges[1, 7] + 1) % GROUPS  # no version counts this
    check()
    edges[0, 7] = (edges[0, 7] + 1) % GROUPS
    check()


def test_a_kept_sort_goes_with_its_index(override, device):
    index = torch.zeros(ROWS, 1, dtype=torch.int64, device=device)
    gc.collect()
    before = len(kept_sorts._kept)
    with override(strict=True):
        scattered(index, torch.ones(ROWS, WIDTH, device=device))
    assert len(kept_sorts._kept) == before + 1
    del index
    assert len(kept_sorts._kept) == before


def test_uninstall_frees_the_kept_sorts(override, device):
    index = torch.zeros(ROWS, 1, dtype=torch.int64, device=device)
    with override(strict=True) as switch:
        scattered(index, torch.ones(ROWS, WIDTH, device=device))
    assert kept_sorts._kept
    switch.uninstall()
    assert not kept_sorts._kept


def test_threads_scatter_by_views_of_one_storage(override, device):
    storage = torch.randint(GROUPS, (ROWS * 2,), device=device)

    def mistakes(columns):
        index = storage[: ROWS * columns].view(columns, ROWS).t()
        source = torch.ones(ROWS, columns, WIDTH, device=device)
        expected = torch.stack([by_product(own, source[:, 0]) for own in index.t()], 1)
        wide = index[..., None].expand_as(source)
        results = (torch.zeros_like(expected).scatter_add_(0, wide, source) for _ in range(200))
        return sum(not torch.equal(result, expected) for result in results)

    with override(strict=True), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(mistakes, [1, 2, 1, 2])) == [0] * 4
