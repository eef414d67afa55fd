"""The functions that can be compiled. Each takes the arguments that `plan.arguments` declares."""

from itertools import count
from typing import Any

from cutlass import Constexpr, Float64, Int64, cute

from cute_vsum.kernels.groups.scatter import launch_scatter
from cute_vsum.kernels.groups.segments import launch_segments
from cute_vsum.kernels.groups.sort import launch_sort
from cute_vsum.kernels.launch import launch_tiles
from cute_vsum.kernels.ordered import launch_ordered
from cute_vsum.kernels.round_state import launch_round_state
from cute_vsum.kernels.upload import launch_upload
from cute_vsum.plan.arguments import bind, flattened
from cute_vsum.plan.spec import KernelSpec

PROGRAMS = {
    **dict.fromkeys(("sum", "repair", "floor"), launch_tiles),
    **dict.fromkeys(("segments", "repair_segments"), launch_segments),
    "sort": launch_sort,
    "scatter": launch_scatter,
    "ordered": launch_ordered,
    "round_state": launch_round_state,
    "upload": launch_upload,
}


@cute.jit
def run_program(spec: Constexpr[KernelSpec], *values: Any) -> None:
    PROGRAMS[spec.program](spec, bind(spec, values))


def signature(spec: KernelSpec) -> tuple[Any, ...]:
    """Return the arguments of `cute.compile`, with a stand-in for each run-time value."""
    places = bind(spec, count())
    others = {places.stream: cute.runtime.make_fake_stream()}
    others |= {place: Float64(0) for place in places.data.term_numbers + places.data.numbers}
    return run_program, spec, *(others.get(place, Int64(0)) for place in flattened(places))
