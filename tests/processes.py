"""Runs Python in a new process, with this checkout importable."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def start_python(*arguments, cwd=None, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process, status=0, timeout=240):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output if status == 0 else errors


def run_python(*arguments, status=0, **options):
    return finish(start_python(*arguments, **options), status)


def torchrun(ranks, *arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node={ranks} --master-addr=127.0.0.1 --master-port={port}"
    )
    return run_python(*launcher.split(), *arguments, **LOOPBACK, **options)
