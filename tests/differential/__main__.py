"""Runs the random differential test for as long as you like, on the GPU if there is one."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from tests.differential.trial import failure_of


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--kinds", type=int, default=200, help="combinations of types and options")
    parser.add_argument("--cases", type=int, default=150, help="shapes, layouts and data for each kind")
    parser.add_argument("--first", type=int, default=1000, help="the first kind's seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kinds, failures = range(arguments.first, arguments.first + arguments.kinds), 0
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.processes, spawn, torch.set_num_threads, (1,)) as pool:
        runs = [pool.submit(failure_of, kind, range(arguments.cases), device) for kind in kinds]
        for done, run in enumerate(as_completed(runs), 1):
            if error := run.result():
                failures += 1
                print(error)
            if error or done % 10 == 0 or done == len(kinds):
                print(f"{done} kinds of {arguments.cases} cases on {device}: {failures} failed", flush=True)
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
