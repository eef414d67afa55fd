"""The only caller of compiled code. It finds the functions, the stream and the cached partial buffers."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial

import torch

from cute_vsum import jit
from cute_vsum.device.card import card_of
from cute_vsum.device.workspace import Workspace, workspace_for
from cute_vsum.ir.problem import Problem
from cute_vsum.plan.groups import (
    GroupedSum,
    GroupPlanner,
    Labels,
    Passes,
    ScatterClass,
    node_words,
)
from cute_vsum.plan.layout import Axis
from cute_vsum.plan.planner import Class, Planner, Sizes
from cute_vsum.plan.segments import SegmentClass
from cute_vsum.plan.sort import plan_sort
from cute_vsum.plan.spec import UPLOAD_WORDS, VECTOR_BYTES, KernelSpec, Plan, Step
from cute_vsum.support import torch_private
from cute_vsum.support.torch_private import current_device, current_stream

MAX_KEPT_JOBS = 64  # by one launcher for groups

Addresses = tuple[int, ...]


class Launch:
    """A plan that is ready to run on one device. Making it compiles its kernels if need be."""

    __slots__ = ("_among_devices", "_functions", "_index", "_workspace_words", "plan")

    def __init__(self, plan: Plan, index: int, leading: Sequence[float] = ()) -> None:
        self.plan = plan
        self._functions = [partial(jit.function_for(step.spec), *leading, *step.tile) for step in plan]
        self._workspace_words = max(step.workspace_words for step in plan)
        self._index, self._among_devices = index, torch.cuda.device_count() > 1

    def run(self, arguments: tuple[int, ...]) -> None:
        """Take the addresses and the sizes that `plan.spec.Step` lists."""
        index = self._index
        if self._among_devices and current_device() != index:
            with torch.cuda.device(index):
                return self.run(arguments)
        stream = current_stream(index)
        workspace = workspace_for(index, stream, self._workspace_words) if self._workspace_words else None
        try:
            if workspace is None:  # and so there is one step
                return self._functions[0](stream, 0, *arguments)
            with workspace.use:
                for function in self._functions:
                    function(stream, workspace.address, *arguments)
        except Exception as error:  # the DSL's errors share no public base class
            raise _launch_error(error, workspace) from error


class Launcher:
    """Keeps one problem's launches, with grids sized for one device. The classes of sizes are few."""

    def __init__(self, problem: Problem, accumulator: str, strategy: str, empty: float, index: int) -> None:
        self.planner = Planner(problem, accumulator, strategy, card_of(index))
        self._leading = (empty,) if problem.sink == "mean" else ()
        self._index = index
        self._launches: dict[Class, Launch] = {}

    def prepare(
        self,
        kept: list[Axis],
        summed: list[Axis],
        outputs: int,
        count: int,
        addresses: Sequence[int],
        is_total: bool,
    ) -> tuple[Launch, Sizes]:
        kind, sizes = self.planner.classify(kept, summed, outputs, count, addresses, is_total)
        return self._launches.get(kind) or self._add(kind), sizes

    def prepare_rows(
        self, outputs: int, count: int, addresses: Sequence[int], is_total: bool
    ) -> tuple[Launch, Sizes]:
        kind, sizes = self.planner.classify_rows(outputs, count, addresses, is_total)
        return self._launches.get(kind) or self._add(kind), sizes

    def sum_list(
        self, directory: "array[int]", entries: int, count: int, each: bool, targets: tuple[int, ...]
    ) -> None:
        """Sum the stretches in a host copy of a directory, as `plan.grids.ListTile` describes it."""
        kind, sizes = self.planner.classify_list(each, entries, count)
        launch = self._launches.get(kind) or self._add(kind)
        directory.frombytes(bytes(8 * (-len(directory) % UPLOAD_WORDS)))
        copy = allocator_for(self._index)((len(directory),), (1,), torch.int64)
        source, target = directory.buffer_info()[0], copy.data_ptr()
        upload = _helper("upload", "int64", self._index)
        for offset in range(0, 8 * len(directory), 8 * UPLOAD_WORDS):
            upload.run((target + offset, source + offset))
        launch.run((*targets, target, *sizes))

    def _add(self, kind: Class) -> Launch:
        return self._launches.setdefault(kind, Launch(self.planner.plan(kind), self._index, self._leading))


class GroupsLauncher:
    """As `Launcher`, for sums by groups. `targets` is the address of the output, then of any divisors."""

    def __init__(self, problem: Problem, accumulator: str, empty: float, index: int) -> None:
        self.planner = GroupPlanner(Planner(problem, accumulator, "auto", card_of(index)), card_of(index))
        self.scatters = self.planner.scatters
        self._leading = (empty,) if problem.sink == "mean" else ()
        self._index = index
        self._launches: dict[SegmentClass | ScatterClass, Launch] = {}
        self._segments = lru_cache(MAX_KEPT_JOBS)(self._prepare_segments)
        self._scatter = lru_cache(MAX_KEPT_JOBS)(self._prepare_scatter)

    def sum_segments(
        self,
        job: GroupedSum,
        targets: Addresses,
        addresses: Addresses,
        offsets: Labels,
        order: int | None,
        follows_sort: bool,
    ) -> None:
        """`order` is the address of a sorted index's int64 rows, perhaps from the launch just before."""
        phases = tuple([address % VECTOR_BYTES for address in addresses])
        launch, words, axes = self._segments(job, offsets.type, order is not None, phases)
        nodes = allocator_for(self._index)((words,), (1,), torch.int64)
        sizes = offsets.address, offsets.stride, order or 0, nodes.data_ptr(), job.groups, int(follows_sort)
        launch.run(targets + addresses + sizes + axes)

    def scatter(self, job: GroupedSum, targets: Addresses, addresses: Addresses, index: Labels) -> None:
        launch, passes, axes = self._scatter(job, index.type, index.negatives)
        table = allocator_for(self._index)((passes.table_words,), (1,), torch.int64)
        sizes = index.address, index.stride, job.groups, passes.padded_width
        planes = table.data_ptr(), passes.table_words, *passes.window, passes.rounds
        for part in passes.parts:
            launch.run(targets + addresses + sizes + planes + part + axes)

    def _prepare_segments(
        self, job: GroupedSum, labels: str, is_sorted: bool, phases: Addresses
    ) -> tuple[Launch, int, Sizes]:
        kind, axes = self.planner.classify_segments(job, labels, is_sorted, phases)
        launch = self._launch_for(kind)
        return launch, node_words(launch.plan, job), axes

    def _prepare_scatter(self, job: GroupedSum, labels: str, negatives: str) -> tuple[Launch, Passes, Sizes]:
        kind, axes = self.planner.classify_scatter(job, labels, negatives)
        return self._launch_for(kind), self.planner.passes(job), axes

    def _launch_for(self, kind: SegmentClass | ScatterClass) -> Launch:
        if kind not in self._launches:
            self._launches[kind] = Launch(self.planner.plan(kind), self._index, self._leading)
        return self._launches[kind]


def sort_index(
    program: str, index: Labels, order: torch.Tensor, offsets: torch.Tensor, copy: torch.Tensor | None = None
) -> None:
    """Run one of the programs of `kernels.groups.sort`."""
    addresses = order.data_ptr(), offsets.data_ptr(), 0 if copy is None else copy.data_ptr(), index.address
    sizes = index.stride, order.numel(), offsets.numel() - 1
    _sort_launch(program, index.type, index.negatives, order.get_device()).run(addresses + sizes)


def round_state(state: torch.Tensor, result: str, out: torch.Tensor) -> None:
    _helper("round_state", result, state.get_device()).run((out.data_ptr(), state.data_ptr()))


@cache
def allocator_for(index: int) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """Return the cheapest `empty_strided` for a device."""
    empty: Callable[..., torch.Tensor] = torch_private.empty_on_current_device

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if current_device() == index:
            return empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))

    return allocate if torch.cuda.device_count() > 1 else empty


@cache
def _helper(program: str, result: str, index: int) -> Launch:
    """Return a program that takes a target and a source, and needs no plan."""
    return Launch([Step(KernelSpec(program, card_of(index).arch, Problem(result=result)), (), 0)], index)


@cache
def _sort_launch(program: str, labels: str, negatives: str, index: int) -> Launch:
    return Launch(plan_sort(program, labels, negatives, card_of(index)), index)


def _launch_error(error: Exception, workspace: Workspace | None) -> RuntimeError:
    if workspace is not None:
        with suppress(RuntimeError):  # the device may be past all use
            workspace.buffer.zero_()  # of what a first pass left for a second that never came
    return RuntimeError(
        f"cute_vsum could not launch its kernel: {jit.summary_of(error)}. CUDA also reports the faults of "
        "earlier kernels here; run with CUDA_LAUNCH_BLOCKING=1 to find the one at fault"
    )
