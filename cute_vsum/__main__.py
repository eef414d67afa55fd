"""Reports on the installation, runs a self-check, and manages the kernel cache."""

import argparse
import sys
from collections.abc import Iterator
from itertools import product

import torch
from tqdm import tqdm

from cute_vsum.api import mean, norm, reduce
from cute_vsum.device.report import describe
from cute_vsum.exact_sum import ExactSum
from cute_vsum.ir.reduction import PRECISIONS
from cute_vsum.jit import disk, toolchain
from cute_vsum.overriding import override
from cute_vsum.runtime.torch_types import DTYPES

USUAL_WIDTHS = 1, 3, 64, 128  # each has kernels of its own


def advice(facts: dict[str, str]) -> Iterator[str]:
    for name in (name for name, version in facts.items() if version == "missing"):
        yield f"{name} is missing, and CUDA tensors need it. Install cute_vsum with its dependencies."
    if not torch.cuda.is_available():
        if not toolchain.driver_version():
            yield "No NVIDIA driver was found: only CPU tensors can be summed until one is installed."
        elif torch.version.cuda is None:
            yield "This torch is a CPU build. Install a CUDA build to use the GPU."
        else:
            yield "torch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    else:
        yield from card_advice(torch.cuda.get_device_capability(), toolchain.driver_version())
    if not toolchain.linker():
        yield "No linker was found, so every process compiles its kernels anew. Install gcc or binutils."
    if not disk.is_usable():
        yield (
            "The cache folder cannot be written, or other users can write to it, so every process compiles "
            "its kernels anew. Set CUTE_VSUM_CACHE_DIR to a folder of your own."
        )


def card_advice(capability: tuple[int, int], driver: int) -> Iterator[str]:
    if driver < toolchain.SUPPORTED_DRIVER:
        yield f"The CuTe DSL asks for driver {toolchain.SUPPORTED_DRIVER_NAME} or later; yours is untested."
    if capability == (11, 0) and not toolchain.version_of(f"{toolchain.DSL}-libs-cu13"):
        yield "This GPU needs the CuTe DSL's CUDA 13 build. Install cute_vsum with its cu13 extra."


def self_check(device: torch.device) -> bool:
    count = 2**21 + 1
    x = torch.arange(count + 1, dtype=torch.float32, device=device)[1:]
    totals = [reduce(x, dtype=torch.float64, precision=precision) for precision in ("high", "exact")]
    return all(total.item() == count * (count + 1) // 2 for total in totals)


def fill_cache(device: torch.device) -> None:
    """Compile every type's dense total, and the usual other kernels of float32 and bfloat16."""
    for dtype in tqdm(DTYPES.values(), "compiling"):
        x = torch.ones(2**16, device=device).to(dtype)
        reduce(x)
        if dtype in (torch.float32, torch.bfloat16):
            large = x.repeat(2**9)  # an exact total has one kernel for each
            for precision, vector in product(PRECISIONS, (x, large)):
                reduce(vector, precision=precision)
            for function in (mean, norm):
                function(x)
            norm([x, large])
            ExactSum(device).add(x).result()
    if hasattr(torch.library, "get_kernel"):
        kinds = list(product((torch.float32, torch.bfloat16), USUAL_WIDTHS))
        with override() as switch:
            for dtype, width in tqdm(kinds, "override"):
                _usual_sums(torch.ones(2**16, width, dtype=dtype, device=device))
        switch.uninstall()


def _usual_sums(x: torch.Tensor) -> None:
    """Make the calls of torch that most training steps have."""
    index = torch.arange(len(x), device=x.device) // 16
    for rows in (x, x[:1024]):
        rows.sum(0), rows.sum(1), rows.sum(), rows.mean(), rows.norm(dim=1)
    torch.zeros_like(x[::16]).index_add_(0, index, x).index_put_((index,), x, accumulate=True)
    torch.ops.aten.embedding_dense_backward(x, index, len(x) // 16, -1, False)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m cute_vsum", description=__doc__)
    parser.add_argument("--clear-cache", action="store_true", help="delete the compiled kernels")
    parser.add_argument("--fill-cache", action="store_true", help="compile the common kernels for this GPU")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.fill_cache and device.type != "cuda":
        parser.error("--fill-cache needs the GPU that the kernels are for, and torch finds none")

    try:
        if arguments.clear_cache:
            for entry in (entries := disk.entries()):
                entry.unlink(missing_ok=True)
            print(f"deleted {len(entries)} files from {disk.folder()}")
            if not arguments.fill_cache:
                return 0
        facts = describe()
        print(*(f"{name}: {value}" for name, value in facts.items()), *advice(facts), sep="\n")
        passed = self_check(device)
        if arguments.fill_cache:
            fill_cache(device)
    except (OSError, RuntimeError) as error:
        print(*filter(None, [error.__cause__, f"failed: {error}"]), sep="\n", file=sys.stderr)
        return 1
    print(f"cache: {disk.folder()} ({len(disk.entries())} kernels)")
    print(f"self-check on the {'GPU' if device.type == 'cuda' else 'CPU'}:", "passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
