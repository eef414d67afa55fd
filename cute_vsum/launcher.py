"""The only caller of compiled code. It finds the functions, the stream and the cached partial buffers."""

import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import methodcaller
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from cute_vsum import jit
from cute_vsum.device.allocator import allocator_for
from cute_vsum.device.card import card_of
from cute_vsum.device.workspace import workspace_for
from cute_vsum.ir import Problem
from cute_vsum.plan.arguments import (
    OrderedSizes,
    ScatterBuffers,
    SegmentBuffers,
    SegmentSizes,
    SortBuffers,
    SortSizes,
)
from cute_vsum.plan.groups import GroupedSum, GroupPlanner, Labels, Order, mark_words, tree_words
from cute_vsum.plan.ordered import classify_ordered, plan_ordered
from cute_vsum.plan.planner import Planner
from cute_vsum.plan.sort import alternate_words, key_bits, offset_cells, plan_sort, row_bits
from cute_vsum.plan.spec import UPLOAD_WORDS, KernelSpec, Plan, Step
from cute_vsum.support.torch_private import current_device, current_stream

Directory: TypeAlias = "array[int]"
Sorted = tuple[Tensor, Tensor]  # an order and its offsets
Values = Sequence[Any]  # some of a compiled function's arguments
# Takes a flattened `plan.arguments.Data`, the addresses of the labels and of any order, and `before_write`.
Write = Callable[[Values, int, int, Callable[[], object]], None]

_loading = threading.RLock()


class Launch:
    """A plan that is ready to run on one device. Making it compiles its kernels if need be."""

    __slots__ = ("_among_devices", "_function", "_index", "_workspace_words", "plan")

    def __init__(self, plan: Plan, index: int) -> None:
        self.plan = plan
        steps = [partial(jit.function_for(step.spec), *step.tile) for step in plan]
        function = steps[0] if len(steps) == 1 else partial(_call_all, steps)
        self._function: jit.Function = partial(self._call_first, function)
        self._workspace_words = max(step.workspace_words for step in plan)
        self._index, self._among_devices = index, torch.cuda.device_count() > 1

    def run(self, arguments: Values) -> None:
        """Take `plan.arguments.Arguments` from the data on."""
        index = self._index
        if self._among_devices and current_device() != index:
            with torch.cuda.device(index):
                return self.run(arguments)
        stream = current_stream(index)
        workspace = workspace_for(index, stream, self._workspace_words) if self._workspace_words else None
        if workspace is None:  # and so there is one step
            try:
                return self._function(stream, 0, *arguments)
            except Exception as error:
                _reraise(error)
        with workspace.use:
            try:
                self._function(stream, workspace.address, *arguments)
            except BaseException as error:
                with suppress(RuntimeError):  # the device may be past all use
                    workspace.buffer.zero_()  # of what a first pass left for a second that never came
                _reraise(error)

    def _call_first(self, function: jit.Function, *arguments: Any) -> None:
        """A first call loads the kernels. Before DSL 4.8, two at once leave its lock held for good."""
        with _loading:
            function(*arguments)
        self._function = function


class Launches(dict[Any, Launch]):
    """One problem's launches on one device, by the planner's classes of sizes, which are few."""

    def __init__(self, planner: Any, index: int) -> None:
        self.planner, self._index = planner, index

    def __missing__(self, kind: Any) -> Launch:
        return self.setdefault(kind, Launch(self.planner.plan(kind), self._index))


class Launcher(Launches):
    def __init__(self, planner: Planner, index: int) -> None:
        super().__init__(planner, index)
        self.classify, self.classify_rows = planner.classify, planner.classify_rows

    def sum_list(self, directory: Directory, entries: int, count: int, each: bool, targets: Values) -> None:
        """Sum the stretches in a host copy of a directory, as `plan.grids.ListTile` describes it."""
        kind, sizes = self.planner.classify_list(each, entries, count)
        directory.frombytes(bytes(8 * (-len(directory) % UPLOAD_WORDS)))
        copy = allocator_for(self._index)((len(directory),), (1,), torch.int64)
        source, target = directory.buffer_info()[0], copy.data_ptr()
        upload = _helper("upload", "none", Problem(), self._index)
        for offset in range(0, 8 * len(directory), 8 * UPLOAD_WORDS):
            upload.run((source + offset, target + offset))
        self[kind].run((target, *targets, *sizes))


class GroupsLauncher(Launches):
    """Its methods compile what a sum needs. What they return allocates, calls `before_write` and launches."""

    def __init__(self, planner: GroupPlanner, index: int) -> None:
        super().__init__(planner, index)
        self.scatters, self.is_sparse = planner.scatters, planner.is_sparse

    def segments(self, job: GroupedSum, offsets: Labels, order: Order, addresses: Sequence[int]) -> Write:
        """It serves operands that start where these do in a vector."""
        kind, axes = self.planner.classify_segments(job, offsets.type, order, addresses)
        launch, allocate = self[kind], allocator_for(self._index)
        for_nodes, for_marks = tree_words(launch.plan, job), mark_words(launch.plan, job)
        entries = job.rows[0] if order.is_sparse else job.groups
        sizes = SegmentSizes(offsets.stride, row_bits(job.groups), entries, int(order.is_fresh))
        settled = *sizes, *axes

        def write(data: Values, offsets: int, order: int, before_write: Callable[[], object]) -> None:
            nodes = allocate((for_nodes,), (1,), torch.int64)
            marks = allocate((for_marks,), (1,), torch.int64).zero_() if for_marks else nodes
            before_write()
            launch.run((*data, *SegmentBuffers(offsets, order, nodes.data_ptr(), marks.data_ptr()), *settled))

        return write

    def scatter(self, job: GroupedSum, index: Labels) -> Write:
        kind, axes = self.planner.classify_scatter(job, index.type, index.negatives)
        launch, allocate = self[kind], allocator_for(self._index)
        passes = self.planner.passes(job, index.stride)
        names, words = passes[0].name_words, passes[0].table_words

        def write(data: Values, index: int, order: int, before_write: Callable[[], object]) -> None:
            table = allocate((names + words,), (1,), torch.int64)
            buffers = ScatterBuffers(index, table.data_ptr() + 8 * names)
            before_write()
            for sizes in passes:
                launch.run((*data, *buffers, *sizes, *axes))

        return write


class Sort:
    """Sorts indexes that differ only in their values. `plan.sort` describes the results."""

    def __init__(
        self, index: Labels, carried: Labels | None, rows: int, groups: int, is_sparse: bool, device: int
    ) -> None:
        self._run = _sort_launch(index.type, index.negatives, carried and carried.type, device).run
        self._allocate = allocator_for(device)
        self._rows, self._alternate_words = rows, alternate_words(rows)
        self._cells = offset_cells(rows, rows if is_sparse else groups, carried is not None)
        self._sizes = SortSizes(
            label_stride=index.stride,
            carried_stride=carried.stride if carried else 0,
            rows=rows,
            groups=groups,
            row_bits=row_bits(groups),
            key_bits=key_bits(groups),
            first_span=1 << rows.bit_length() >> 1,
            is_sparse=int(is_sparse),
        )

    def run(self, index: int, carried: int, copy: int = 0, kept: Sorted | None = None) -> Sorted:
        """Also fill any copy of the keys. A kept result is filled anew only if that copy proves stale."""
        allocate = self._allocate
        words, offsets = result = kept or (
            allocate((self._rows,), (1,), torch.int64),
            allocate((self._cells,), (1,), torch.int32),
        )
        alternate = allocate((self._alternate_words,), (1,), torch.int64)
        own = SortBuffers(offsets.data_ptr(), alternate.data_ptr(), carried, copy, int(kept is not None))
        self._run((index, words.data_ptr(), *own, *self._sizes))
        return result


def round_states(problem: Problem, data: Values, outputs: int, index: int) -> None:
    _helper("round_state", "states", problem, index).run((*data, outputs))


def add_in_order(problem: Problem, rows: int, out: int, sizes: OrderedSizes, index: int) -> None:
    _ordered_launch(problem, *classify_ordered(problem, rows, out, sizes), index).run((rows, out, *sizes))


@cache
def _helper(program: str, mapping: str, problem: Problem, index: int) -> Launch:
    """Return a program that needs no plan."""
    return Launch([Step(KernelSpec(program, card_of(index).arch, problem, mapping=mapping), (), 0)], index)


@cache
def _sort_launch(labels: str, negatives: str, carried: str | None, index: int) -> Launch:
    return Launch(plan_sort(labels, negatives, carried, card_of(index)), index)


@cache
def _ordered_launch(problem: Problem, items: int, loads: int, index: int) -> Launch:
    return Launch(plan_ordered(problem, items, loads, card_of(index)), index)


def _call_all(steps: Sequence[jit.Function], *arguments: Any) -> None:
    """Loop in C, where no signal handler runs: Ctrl-C must not leave a result half written."""
    deque(map(methodcaller("__call__", *arguments), steps), maxlen=0)


def _reraise(error: BaseException) -> NoReturn:
    """The DSL's errors share no public base class. Any other, as from a signal handler, stays as it is."""
    if isinstance(error, torch.OutOfMemoryError) or "CUDA" not in jit.summary_of(error).upper():
        raise error
    raise RuntimeError(
        f"cute_vsum could not launch its kernel: {jit.summary_of(error)}. CUDA also reports the faults of "
        "earlier kernels here; run with CUDA_LAUNCH_BLOCKING=1 to find the one at fault"
    ) from error
