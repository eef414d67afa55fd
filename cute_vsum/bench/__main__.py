"""Checks every contender's result, then races them."""

import argparse
import json
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cute_vsum.bench import report, tune
from cute_vsum.bench.accuracy import measure_accuracy
from cute_vsum.bench.peers import find_peers
from cute_vsum.bench.setting import Setting
from cute_vsum.bench.startup import measure_startup
from cute_vsum.bench.suites import SUITES
from cute_vsum.device.report import describe

ALL_SUITES = [*SUITES, "accuracy", "startup"]
USUAL = ["main", "host"]
WITH_PEERS = {"main", "sweep", "accuracy"}
CPU_REPEATS = 5
DRAWN = {*WITH_PEERS, "shapes"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m cute_vsum.bench", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=[*ALL_SUITES, "all"], default=USUAL, help=f"default: {' '.join(USUAL)}")
    add("--peer", type=Path, action="append", default=[], metavar="FILE", help="a vectorsum_v2 entry to race")
    add("--sizes", type=positive, nargs="+", metavar="N", help="lengths of the float32 vectors")
    add("--repeats", type=positive, metavar="N", help="runs behind each median; default: 200, or 25 to tune")
    add("--seed", type=int, default=0, metavar="N", help="of the random shapes; default: 0")
    add("--json", type=Path, metavar="FILE", help="write the results here")
    add("--plot", type=Path, metavar="FILE", help="draw the main, sweep, shapes and accuracy suites here")
    add("--tune", action="store_true", help="sweep launch shapes instead, and print this card's tuning table")
    arguments = parser.parse_args()
    if arguments.tune or "all" in arguments.suite:
        arguments.suite = ["tune"] if arguments.tune else ALL_SUITES
    arguments.repeats = arguments.repeats or (25 if arguments.tune else 200)

    for file in arguments.peer:
        if not file.is_file():
            parser.error(f"--peer {file}: no such file")
    if len({file.stem for file in arguments.peer}) < len(arguments.peer):
        parser.error("two --peer files have one name, which is what the results show; rename one")
    for file in filter(None, (arguments.json, arguments.plot)):
        if not file.parent.is_dir():
            parser.error(f"cannot write {file}: no such folder")
    if arguments.tune and not torch.cuda.is_available():
        parser.error("--tune needs a CUDA device")
    drawn = DRAWN if torch.cuda.is_available() else {"accuracy"}
    if arguments.plot and not drawn.intersection(arguments.suite):
        parser.error(
            f"--plot has nothing to draw; here it needs one of the suites {', '.join(sorted(drawn))}"
        )
    if arguments.plot and not util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib; install it with: pip install matplotlib")
    return arguments


def run_suite(suite: str, setting: Setting, repeats: int) -> Iterator[dict[str, Any]]:
    timed = setting.device.type == "cuda" or suite == "cpu"
    if suite == "accuracy":
        yield from measure_accuracy(setting)
    elif suite == "tune":
        yield from tune.measure_candidates(setting, repeats)
    elif suite == "startup":
        yield from measure_startup() if timed else ()
    else:
        for race in SUITES[suite](setting):
            if timed:
                yield from race.run(min(repeats, CPU_REPEATS) if suite == "cpu" else repeats)
            else:
                print(f"{suite}, {race.name}: right on the CPU: {', '.join(race.calls)}")


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    results: dict[str, Any] = {"environment": describe(), "repeats": arguments.repeats, "suites": {}}
    print(", ".join(f"{name}: {value}" for name, value in results["environment"].items()))
    if device.type == "cpu":
        print("No CUDA device: results are checked on small CPU inputs, and only the cpu suite is timed.")

    has_peers = WITH_PEERS.intersection(arguments.suite)
    peers, results["skipped"] = find_peers(device, arguments.peer) if has_peers else ({}, {})
    for name, reason in results["skipped"].items():
        print(f"skipped {name}: {reason}")
    setting = Setting(device, peers, arguments.sizes, arguments.seed)
    for suite in arguments.suite:
        pending = run_suite(suite, setting, arguments.repeats)
        if rows := list(tqdm(pending, suite, unit=" results", leave=False, disable=device.type == "cpu")):
            results["suites"][suite] = rows
            table = tune.format_table(rows) if suite == "tune" else report.format_suite(suite, rows)
            print(table, flush=True)
        if arguments.json:  # after each suite, so that an interrupted run keeps what it has
            arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.plot:
        from cute_vsum.bench import plots

        plots.draw(results, arguments.plot)


if __name__ == "__main__":
    main()
