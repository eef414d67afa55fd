"""The other sums of a float32 vector, each as a function that binds a tensor to a call."""

import ctypes
import runpy
import shutil
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch

from cute_vsum.device.card import card_of

Call = Callable[[], torch.Tensor]
Dims = int | tuple[int, ...] | None
Peer = Callable[[torch.Tensor], Call]

TORCH = "torch.sum"


class Unavailable(Exception):
    """A peer cannot run here; the message says why."""


def find_peers(device: torch.device, files: Sequence[Path]) -> tuple[dict[str, Peer], dict[str, str]]:
    """Return the peers that work here, and the reason why each of the others is skipped."""
    makers: dict[str, Callable[[], Peer]] = {"torch.compile": _compiled, "CUB": _cub}
    makers |= {file.stem: partial(_entry, file) for file in files}
    peers: dict[str, Peer] = {TORCH: torch_sum}
    skipped = {}
    for name, make in makers.items():
        try:
            if device.type != "cuda":
                raise Unavailable("it needs a GPU")
            peer = make()
            peer(torch.ones(4096, device=device))()
            peers[name] = peer
        except Exception as error:  # other people's code: anything may go wrong, and the race goes on
            skipped[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    return peers, skipped


def torch_sum(tensor: torch.Tensor, dim: Dims = None) -> Call:
    out = tensor.sum(dim)
    return lambda: torch.sum(tensor, dim, out=out)


@contextmanager
def deterministic() -> Iterator[None]:
    """Torch's deterministic mode at its fastest."""
    settings: Any = torch.utils.deterministic
    filled, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = filled


def compiled_sum(tensor: torch.Tensor, dim: Dims = None) -> Call:
    torch.compiler.reset()  # each size gets kernels of its own, past any limit on recompiles
    return partial(torch.compile(lambda own: own.sum(dim), dynamic=False, fullgraph=True), tensor)


def cub_segments() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """Return CUB's sum of a float32 vector by int64 offsets, if nvcc can build it."""
    try:
        function = _cub_library(shutil.which("nvcc") or "nvcc").cub_segmented_sum
    except (Unavailable, OSError):
        print("skipped CUB: it needs a working nvcc")
        return None
    function.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_void_p]

    def call(tensor: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        out, stream = tensor.new_empty(len(offsets) - 1), torch.cuda.current_stream().cuda_stream
        if code := function(tensor.data_ptr(), offsets.data_ptr(), out.data_ptr(), len(out), stream):
            raise RuntimeError(f"CUB failed with CUDA error {code}")
        return out

    return call


def _compiled() -> Peer:
    if not util.find_spec("triton"):
        raise Unavailable("Triton is not installed")
    return compiled_sum


def _cub() -> Peer:
    if nvcc := shutil.which("nvcc"):
        return _cub_from_source(nvcc)
    if not util.find_spec("cupy"):
        raise Unavailable("neither nvcc nor CuPy is installed")
    cupy = import_module("cupy")  # its sum is CUB's

    def bind(tensor: torch.Tensor) -> Call:
        out = tensor.new_empty(())
        source, target = cupy.from_dlpack(tensor), cupy.from_dlpack(out)

        def call() -> torch.Tensor:
            source.sum(out=target)
            return out

        return call

    return bind


@cache
def _cub_library(nvcc: str) -> ctypes.CDLL:
    arch = card_of(torch.cuda.current_device()).arch
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(__file__).with_name("cub_sum.cu"), f"{folder}/cub_sum.so"
        command = [nvcc, "-O3", f"-arch=sm_{arch}", "--shared", "-Xcompiler=-fPIC", str(source), "-o", binary]
        if (built := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise Unavailable(f"nvcc failed: {built.stderr}")
        return ctypes.CDLL(binary)


def _cub_from_source(nvcc: str) -> Peer:
    function = _cub_library(nvcc).cub_sum
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    function.argtypes = [pointer, size, pointer, pointer, size, pointer]
    workspace = torch.empty(2**20, dtype=torch.uint8, device="cuda")

    def bind(tensor: torch.Tensor) -> Call:
        out = tensor.new_empty(())
        stream = torch.cuda.current_stream().cuda_stream

        def call() -> torch.Tensor:
            data = tensor.data_ptr(), out.data_ptr(), tensor.numel()
            if code := function(workspace.data_ptr(), workspace.nbytes, *data, stream):
                raise RuntimeError(f"CUB failed with CUDA error {code}")
            return out

        return call

    return bind


def _entry(file: Path) -> Peer:
    """Load an entry for GPU MODE's vectorsum_v2, which imports two type aliases from the harness."""
    task = types.ModuleType("task")
    vars(task).update(input_t=tuple[torch.Tensor, torch.Tensor], output_t=torch.Tensor)
    sys.modules.setdefault("task", task)
    custom_kernel = runpy.run_path(str(file))["custom_kernel"]
    return lambda tensor: partial(custom_kernel, (tensor, tensor.new_empty(1)))
