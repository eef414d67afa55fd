"""Launches a kernel, with the name and the attributes that its spec asks for."""

from typing import Any

from cutlass import Int32

from cute_vsum.plan.spec import KernelSpec

DRIVER_DEFAULT = -1


def start(
    spec: KernelSpec, kernel: Any, args: Any, blocks: Any, threads: Any, stream: Any, dependent: Any = False
) -> None:
    """A programmatic dependent launch may start before the one ahead of it ends, and must wait for it."""
    name = spec.kernel_name(kernel.__name__.removesuffix("_kernel"))
    # ptxas schedules a kernel differently if its name has "cutlass", as it had when the plans were tuned.
    kernel.set_name_prefix(f"{name}_cutlass", remove_cutlass_symbol=True, keep_mangled_name=False)
    kernel(spec, *args).launch(
        grid=(Int32(blocks), 1, 1),
        block=(Int32(threads), 1, 1),
        max_number_threads=(spec.max_threads, 1, 1),
        min_blocks_per_mp=spec.min_blocks,
        preferred_smem_carveout=DRIVER_DEFAULT,  # or the DSL derives one from the compiling machine's GPU
        use_pdl=spec.arch >= 90 and dependent,
        stream=stream,
    )
