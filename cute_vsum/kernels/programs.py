"""The functions that can be compiled, each with stand-ins for its run-time arguments."""

from typing import Any

from cutlass import Int64, cute

from cute_vsum.kernels import arguments, launch
from cute_vsum.kernels.groups.scatter import launch_scatter
from cute_vsum.kernels.groups.segments import launch_segments
from cute_vsum.kernels.groups.sort import launch_sort
from cute_vsum.kernels.round_state import launch_round_state
from cute_vsum.kernels.upload import launch_upload
from cute_vsum.plan.spec import KernelSpec


def _target_and_source(spec: KernelSpec) -> list[Any]:
    """Return what a step's arguments come to where there is no tile and no size."""
    return [cute.runtime.make_fake_stream(), Int64(0), Int64(0), Int64(0)]


def _sort_arguments(spec: KernelSpec) -> list[Any]:
    return [Int64(0), cute.runtime.make_fake_stream(), *(Int64(0) for _ in range(8))]


PROGRAMS = {
    "sum": (launch.launch_step, arguments.stand_ins),
    "repair": (launch.launch_step, arguments.stand_ins),
    "floor": (launch.launch_step, arguments.stand_ins),
    "segments": (launch_segments, arguments.stand_ins),
    "repair_segments": (launch_segments, arguments.stand_ins),
    "scatter": (launch_scatter, arguments.stand_ins),
    "short_sort": (launch_sort, _sort_arguments),
    "copy_index": (launch_sort, _sort_arguments),
    "refresh_sort": (launch_sort, _sort_arguments),
    "round_state": (launch_round_state, _target_and_source),
    "upload": (launch_upload, _target_and_source),
}


def signature(spec: KernelSpec) -> tuple[Any, ...]:
    """Return the arguments of `cute.compile`."""
    function, stand_ins = PROGRAMS[spec.program]
    return function, spec, *stand_ins(spec)
