"""Each contender's error against the condition number, sum(|x|) / |sum(x)|."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from cute_vsum.bench import data
from cute_vsum.bench.peers import Peer
from cute_vsum.bench.setting import Setting, ours
from cute_vsum.ir.reduction import PRECISIONS

COUNT = 2**18
TRIALS = 5


def measure_accuracy(setting: Setting) -> Iterator[dict[str, Any]]:
    """Yield the worst error of a few trials, in float32 ulps from the correctly rounded sum."""
    peers: dict[str, Peer] = {precision: partial(ours, precision=precision) for precision in PRECISIONS}
    x = torch.zeros(COUNT, device=setting.device)
    calls = {name: peer(x) for name, peer in (peers | setting.peers).items()}
    for spread in range(0, 81, 8):
        conditions = []
        errors: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(TRIALS):
            values = x.copy_(data.ill_conditioned(COUNT, spread, setting.device)).tolist()
            truth = torch.tensor(math.fsum(values)).item()
            ulp = math.ulp(truth) * 2 ** (52 - 23)
            conditions.append(math.fsum(map(abs, values)) / abs(truth))
            for name, call in calls.items():
                errors[name].append(abs(call().item() - truth) / ulp)
        ulps = {name: max(values) for name, values in errors.items()}
        yield {"condition": statistics.median(conditions), "ulps": ulps}
