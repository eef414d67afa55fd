"""What a new process's first sum adds, with an empty disk cache and with a warm one."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

FIRST_CALL = """
import time, torch
x = torch.ones(2**20, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
import cute_vsum
assert cute_vsum.reduce(x).item() == 2**20
print(time.perf_counter() - start)
"""


def measure_startup() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            environment = os.environ | {"CUTE_VSUM_CACHE_DIR": folder}
            seconds = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment, text=True)
            yield {"cache": cache, "seconds": float(seconds)}
