"""Lengths around every tile and grid boundary, and past 32 bits."""

import pytest
import torch

from cute_vsum import jit, mean, norm, reduce, reduce_all
from cute_vsum.device.card import card_of
from cute_vsum.plan.spec import RELAY_SPLITS
from cute_vsum.plan.tuning import BOUNDED_TOTALS
from tests.oracle import PRECISIONS, STRATEGIES
from tests.plans import meta, planner_for

pytestmark = pytest.mark.gpu


def boundaries(precision):
    """Return the float32 lengths at which a tile, a grid, a relay or a row of the tuning table fills."""
    card = card_of(0)
    planner = planner_for([meta(1)], 1, card, precision=precision)
    lengths = {row.max_bytes // 4 for row in planner._rows} | {BOUNDED_TOTALS.start, BOUNDED_TOTALS.stop}
    for _, threads, blocks, *_ in planner._rows:
        tiles = (1, 2, threads, 4 * threads, RELAY_SPLITS, 2 * RELAY_SPLITS, blocks * card.multiprocessors)
        lengths |= {4 * threads, *(4 * threads * planner._span_spec.loads * count for count in tiles)}
    return sorted(length for length in lengths if 64 <= length <= 2**28)


def need_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[1] < gibibytes * 2**30:
        pytest.skip(f"needs a GPU with {gibibytes} GiB")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_lengths_around_every_boundary(precision):
    lengths = boundaries(precision)
    x = torch.empty(lengths[-1] + 64, device="cuda").random_(2).mul_(2).sub_(1)  # any subset sums exactly
    for length in lengths:
        for view in (x[offset : length + step] for offset in (0, 1) for step in (-32, -1, 0, 1, 32)):
            totals = torch.stack([reduce(view, precision=precision, strategy=name) for name in STRATEGIES])
            expected = sum(chunk.long().sum() for chunk in view.split(2**25)).item()
            assert totals.tolist() == [expected] * len(STRATEGIES), (len(view), view.storage_offset())


def test_a_new_length_does_not_compile():
    x = torch.ones(2**26, device="cuda")
    reduce(x[:5])
    compiled = set(jit._functions)
    for length in (0, 1, 4097, 10**5, 10**6, 10**7, 2**26 - 4):
        assert reduce(x[3 : 3 + length]).item() == length
    assert set(jit._functions) == compiled


def test_past_32_bits():
    need_memory(24)
    buffer = torch.zeros(2**32 + 5, device="cuda")
    for length in (2**31 - 1, 2**31, 2**32 + 5):
        x = buffer[:length]
        x[0], x[length // 2], x[-1] = 1, 2, 4
        for precision in PRECISIONS:
            assert [reduce(x, precision=precision, strategy=name).item() for name in STRATEGIES] == [7] * 4
        assert reduce(x, dim=0).item() == reduce_all([x[:3], x[3:]]).item() == 7
        x.zero_()

    counts = buffer.view(torch.uint8)[: 2**33 + 2].fill_(1)
    assert reduce(counts[::2]).item() == 2**32 + 1
    assert reduce(counts.view(-1, 2), dim=0).tolist() == [2**32 + 1] * 2
    one = buffer.new_ones(())
    assert reduce(counts, dtype=torch.float64, weights=one, precision="exact").item() == 2**33 + 2
    pairs = buffer.view(torch.uint8)[-(2**32 + 1) :]
    reduce(counts.view(-1, 2), pairs, dim=1)
    assert (pairs.min().item(), pairs.max().item()) == (2, 2)
    assert mean(counts, where=counts.view(torch.bool), weights=counts).item() == 1
    del buffer, x, counts, pairs
    torch.cuda.empty_cache()


def test_more_partials_than_the_workspace_holds():
    row = torch.arange(40_000, device="cuda").float() % 7
    for precision in ("high", "exact"):
        totals = reduce(row.expand(50_000, -1), dim=1, precision=precision)
        assert totals.unique().tolist() == [sum(row.tolist())]


def test_more_tensors_than_one_launch_takes():
    tensors = list(torch.arange(20_000, dtype=torch.float64, device="cuda"))
    assert reduce_all(tensors).item() == 20_000 * 19_999 // 2
    for precision in ("high", "exact"):
        assert reduce_all(tensors, each=True, precision=precision).tolist() == list(range(20_000))
    assert norm(tensors, each=True).tolist() == list(range(20_000))
