"""The functions that can be compiled, each with stand-ins for its run-time arguments."""

from collections.abc import Callable
from typing import Any

from cutlass import Int64, cute

from cute_vsum.kernels.floor import launch_floor
from cute_vsum.kernels.round_state import launch_round_state
from cute_vsum.kernels.tile import launch_sum
from cute_vsum.kernels.upload import launch_upload
from cute_vsum.plan.layout import Axis
from cute_vsum.plan.spec import Grid, KernelSpec, SpanShape, StridedShape, TableShape


def _symbolic(record: Any) -> Any:
    return record(*(Int64(0) for _ in record._fields))


def _plan_arguments(spec: KernelSpec) -> list[Any]:
    if spec.is_strided:
        shape = _symbolic(StridedShape)._replace(
            kept=tuple(_symbolic(Axis) for _ in range(spec.kept_rank)),
            summed=tuple(_symbolic(Axis) for _ in range(spec.summed_rank)),
        )
    else:
        shape = _symbolic(SpanShape if spec.source == "span" else TableShape)
    return [Int64(0), Int64(0), Int64(0), _symbolic(Grid), shape]


def _two_addresses(spec: KernelSpec) -> list[Any]:
    return [Int64(0), Int64(0)]


PROGRAMS: dict[str, tuple[Any, Callable[[KernelSpec], list[Any]]]] = {
    "sum": (launch_sum, _plan_arguments),
    "floor": (launch_floor, _plan_arguments),
    "round_state": (launch_round_state, _two_addresses),
    "upload": (launch_upload, _two_addresses),
}


def signature(spec: KernelSpec) -> tuple[Any, ...]:
    """Return the arguments of `cute.compile`. The last run-time argument is always the stream."""
    function, arguments = PROGRAMS[spec.program]
    return function, spec, *arguments(spec), cute.runtime.make_fake_stream()
