"""Launches a kernel, with the attributes that its spec asks for."""

from typing import Any

from cutlass import Int32

from cute_vsum.plan.spec import KernelSpec

DRIVER_DEFAULT = -1


def start(
    spec: KernelSpec, kernel: Any, blocks: Any, threads: Any, stream: Any, is_dependent: Any = False
) -> None:
    """A sequel may start before the launch ahead of it has ended, and must wait for that itself."""
    kernel.launch(
        grid=(Int32(blocks), 1, 1),
        block=(Int32(threads), 1, 1),
        max_number_threads=(spec.max_threads, 1, 1),
        min_blocks_per_mp=spec.min_blocks,
        preferred_smem_carveout=DRIVER_DEFAULT,  # or the DSL derives one from the compiling machine's GPU
        use_pdl=spec.arch >= 90 and is_dependent,
        stream=stream,
    )
