"""The ordered sum, against the additions that gradient accumulation makes."""

import random

import pytest
import torch

from cute_vsum.runtime.ordered import add_in_order
from tests.oracle import FLOATS, bits, fenced, random_bits, random_values

PAIRS = [(dtype, dtype) for dtype in FLOATS] + [
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
]


@pytest.mark.parametrize(("sent", "kept"), PAIRS, ids=str)
def test_each_step_is_rounded(device, sent, kept):
    for seed in range(30):
        rng = random.Random(seed)
        count, length = rng.choice([0, 1, 2, 4, 5, 63]), rng.choice([0, 1, 7, 8, 4096, 4104, 10_001])
        pitch, offset = length + rng.choice([0, 0, 1, 8]), rng.choice([0, 0, 1])
        draw, divisor = rng.choice([random_values, random_bits]), rng.choice([1, 1, 3, 4])
        rows, expected = draw(count * pitch, sent).view(count, pitch), draw(length, kept)
        rows[:, :1], expected[:1] = -0.0, -0.0
        first = fenced(expected.to(device), offset)
        out = rng.choice([first, fenced(first)])
        add_in_order(out, first, fenced(rows.to(device))[:, :length], divisor)
        real = torch.promote_types(kept, torch.float32)
        for row in rows[:, :length].to(kept):
            expected = (expected.to(real) + row.to(real) * torch.tensor(1 / divisor, dtype=real)).to(kept)
        assert bits(out) == bits(expected)
        assert torch.empty(0, dtype=kept, device=device).set_(out.untyped_storage()).isnan().sum() >= 256
