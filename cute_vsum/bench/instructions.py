"""Counts each kind of sum's instructions with Nsight Compute, and models their time on other cards.

CUTE_VSUM_SLOW_FLOAT64=1 python -m cute_vsum.bench.instructions
"""

import argparse
import csv
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.api import Groups, mean, norm, reduce, reduce_all
from cute_vsum.bench import data, report
from cute_vsum.plan.spec import WARP_THREADS
from cute_vsum.support import torch_private

ELEMENTS = 2**24
OPCODES, LOGIC = "sass__inst_executed_per_opcode", "sm__inst_executed_pipe_alu.sum"
# Float64 arithmetic, and the conversions that run at its rate or at an eighth of float32's.
SLOW = frozenset(("DADD", "DMUL", "DFMA", "DSETP", "DMNMX", "DMMA", "F2F", "I2F", "F2I", "FRND"))
SEPARATOR = "spin_kernel"  # what `sleep` launches


class Rates(NamedTuple):
    """As published: TFLOPS, where a fused multiply-add counts twice, and GB/s."""

    float32: float
    float64: float
    memory: float


CARDS = {
    "RTX 3060": Rates(12.7, 0.2, 360),
    "RTX 4090": Rates(82.6, 1.29, 1008),
    "L4": Rates(30.3, 0.49, 300),
    "H20": Rates(44, 1, 4000),
    "B300": Rates(75, 1.2, 7700),
}


class Case(NamedTuple):
    name: str
    call: Callable[[], Tensor]
    bytes_read: int


def cases(dtype: torch.dtype, device: torch.device, count: int) -> Iterator[Case]:
    x, y = (data.typical(count, dtype, device) for _ in range(2))
    mask, parts, index = y > -1, x.chunk(64), partial(data.even_index, device=device)
    short, wide = x.view(-1, 8), x.view(-1, 128)

    def case(name: str, function: Any, given: Any, *others: Tensor, **options: Any) -> Case:
        read = [x, *others, *(own for own in options.values() if isinstance(own, Tensor))]
        return Case(name, partial(function, given, **options), sum(own.nbytes for own in read))

    yield case("total", reduce, x)
    yield case("dot product", reduce, x, weights=y)
    yield case("masked mean", mean, x, where=mask)
    yield case("squared error", reduce, (x, y), y, transform=lambda a, b: (a - b) ** 2)
    yield case("list", reduce_all, parts)
    yield case("norm of a list", norm, parts)
    for length in (8, 4096):
        yield case(f"rows of {length}", reduce, x.view(-1, length), dim=1)
        yield case(f"columns of {length}", reduce, x.view(length, -1), dim=0)
    yield case("masked means of 8", mean, short, dim=1, where=mask.view_as(short))
    yield case("weighted rows of 8", reduce, short, dim=1, weights=y.view_as(short))
    yield case("norms of 8", norm, short, dim=1)
    size, even = len(wide) // 8, torch.arange(0, count + 1, 8, device=device)
    for name, offsets in (
        ("offsets", even),
        ("ragged offsets", data.random_offsets(count, count // 8, device)),
    ):
        yield case(f"{name}, 8 x 1", reduce, x, offsets, by=Groups.from_offsets(offsets))
    yield case(
        "index, 8 x 1",
        reduce,
        x,
        labels := index(count, count // 8),
        by=Groups.from_index(labels, count // 8),
    )
    labels, rows = index(len(wide), size), index(len(wide), len(wide))
    yield case("index, 8 x 128", reduce, wide, labels, by=Groups.from_index(labels, size))
    yield case("gather, 8 x 128", reduce, wide, labels, rows, by=Groups.from_index(labels, size, rows=rows))


def run_cases(precision: str) -> None:
    """This is what the profiler runs. It prints each case's name and bytes."""
    for dtype in (torch.float32, torch.bfloat16):
        for name, call, read in cases(dtype, torch.device("cuda"), ELEMENTS):
            call = partial(call, precision=precision)  # type: ignore[call-arg]
            print(f"case\t{str(dtype).removeprefix('torch.')} {name}\t{read + call().nbytes}", flush=True)
            with torch.cuda.profiler.profile():
                call()
                torch_private.sleep(1)


def counts_in(output: str) -> Iterator[Counter[str]]:
    """Yield each case's instructions by opcode, as whole warps issue them."""
    counts: Counter[str] = Counter()
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        metric, value = row["Metric Name"], row["Metric Value"].replace(",", "")
        if SEPARATOR in row["Kernel Name"]:
            if counts:
                yield counts
            counts = Counter()
        else:
            found = re.findall(r"(\w+): (\d+)", value) if metric == OPCODES else [(LOGIC, value)]
            counts.update({name: WARP_THREADS * int(number) for name, number in found})


def modelled(counts: Counter[str], size: int, card: Rates) -> float:
    """Return the busiest unit's time over the memory's. Integer and logic instructions run at half rate."""
    slow, issued = _slow_and_all(counts)
    slots = max(issued, 2 * counts[LOGIC], 8 * counts["MUFU"], slow * card.float32 / card.float64)
    return slots / (card.float32 / 2 * 1e12) / (size / (card.memory * 1e9))


def table_of(output: str) -> str:
    named = (line.split("\t")[1:] for line in output.splitlines() if line.startswith("case\t"))
    body = []
    for (name, size), counts in zip(named, counts_in(output), strict=True):
        slow, issued = (count / ELEMENTS for count in _slow_and_all(counts))
        models = (f"{modelled(counts, int(size), card):.2f}" for card in CARDS.values())
        body.append([name, f"{slow:.3f}", f"{issued:.1f}", *models])
    title = "instructions for each element, and a model of their time over the memory's"
    return report.table(title, ["case", "float64", "all", *CARDS], body)


def _slow_and_all(counts: Counter[str]) -> tuple[int, int]:
    return sum(counts[name] for name in SLOW), counts.total() - counts[LOGIC]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cute_vsum.bench.instructions", description=__doc__)
    parser.add_argument("--precision", choices=["high", "exact"], default="high")
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() and shutil.which("ncu")):
        parser.error("this needs a GPU, and Nsight Compute's ncu on the PATH")
    if arguments.profiled:
        return run_cases(arguments.precision)
    options = f"--csv --metrics {OPCODES},{LOGIC} --print-metric-instances details --profile-from-start off"
    options += " --clock-control none --cache-control none"
    program = sys.executable, "-m", __spec__.name, "--profiled", "--precision", arguments.precision
    done = subprocess.run(["ncu", *options.split(), *program], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.stdout)
    print(table_of(done.stdout))


if __name__ == "__main__":
    main()
