"""What a rank adds up in one exchange, beside a kernel that only loads the bytes that it reads and writes."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from cute_vsum.bench.floor import floor_candidates
from cute_vsum.bench.race import OURS, Calls, Race, expect
from cute_vsum.bench.setting import Setting, ours
from cute_vsum.runtime.ordered import add_in_order

BUCKET_BYTES = 25 * 2**20, 200 * 2**20  # DDP's default, and a block of a large transformer


def additions(setting: Setting) -> Iterator[Race]:
    """Ours is the ordered sum, and "rounded once" that of the collectives."""
    for size, dtype, ranks in product(BUCKET_BYTES, (torch.float32, torch.bfloat16), (2, 8, 64)):
        length = setting.scaled(size // dtype.itemsize // ranks)
        yield _race(f"{size >> 20} MiB of {str(dtype).removeprefix('torch.')}", setting, dtype, ranks, length)
    yield _race("200 MiB of bfloat16, odd chunks", setting, torch.bfloat16, 8, setting.scaled(25 * 2**19) + 1)


def _race(name: str, setting: Setting, dtype: torch.dtype, ranks: int, length: int) -> Race:
    rows = torch.empty(ranks, length, dtype=dtype, device=setting.device).random_(4)
    calls: Calls = {
        OURS: partial(_in_order, torch.empty_like(rows[0]), rows[0], rows[1:]),
        "rounded once": ours(rows, dim=0),
        "exact": ours(rows, dim=0, precision="exact"),
    }
    race = Race(f"{name}, {ranks} ranks", [rows], ("clean",)).enter(calls, expect(rows, 0))
    moved = rows.new_zeros((rows.nbytes + rows[0].nbytes) // 4, dtype=torch.float32)
    race.calls |= floor_candidates(moved)
    return race


def _in_order(out: Tensor, first: Tensor, rows: Tensor) -> Tensor:
    add_in_order(out, first, rows, 1)
    return out
