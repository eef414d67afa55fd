"""python -m tests.sharded FOLDER BACKEND DEVICE RANKS [CHECK ...]

FOLDER is an empty one. Ranks on the CPU are forked, so that torch is imported once.
"""

import multiprocessing
import os
import sys
from pathlib import Path

from tests.processes import LOOPBACK
from tests.sharded import CHECKS
from tests.sharded.rank import run_rank


def main(folder, backend, device, size, *names):
    os.environ |= LOOPBACK
    setting = Path(folder).resolve(), backend, device, int(size), names or list(CHECKS)
    start = multiprocessing.get_context("spawn" if device == "cuda" else "fork").Process
    ranks = [start(target=run_rank, args=(*setting, rank)) for rank in range(int(size))]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    statuses = [rank.exitcode for rank in ranks]
    sys.exit(f"the ranks ended with {statuses}" if any(statuses) else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
