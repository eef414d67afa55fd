"""The only caller of compiled code. It finds the functions, the stream and the cached partial buffers."""

import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from operator import methodcaller
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from cute_vsum import jit
from cute_vsum.device.card import card_of
from cute_vsum.device.workspace import workspace_for
from cute_vsum.ir import Problem
from cute_vsum.plan.arguments import SegmentSizes, SortSizes
from cute_vsum.plan.groups import GroupedSum, GroupPlanner, Labels, Order, mark_words, node_words
from cute_vsum.plan.planner import Planner, Sizes
from cute_vsum.plan.sort import key_bits, plan_sort, row_bits, scratch_words
from cute_vsum.plan.spec import UPLOAD_WORDS, VECTOR_BYTES, KernelSpec, Plan, Step
from cute_vsum.support import torch_private
from cute_vsum.support.torch_private import current_device, current_stream

MAX_KEPT_JOBS = 64  # by one launcher for groups

Directory: TypeAlias = "array[int]"
Values = Sequence[Any]  # some of a compiled function's arguments
Write = Callable[[], None]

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
        """Take the data, the sizes and the axes of `plan.arguments.Arguments`."""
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
        upload = _helper("upload", "int64", self._index)
        for offset in range(0, 8 * len(directory), 8 * UPLOAD_WORDS):
            upload.run((source + offset, target + offset))
        self[kind].run((target, *targets, *sizes))


class GroupsLauncher(Launches):
    """Its methods compile and allocate all that a sum needs, and return what then writes it.

    `data` is a `plan.arguments.Data`, flattened.
    """

    def __init__(self, planner: GroupPlanner, index: int) -> None:
        super().__init__(planner, index)
        self.scatters, self.is_sparse = planner.scatters, planner.is_sparse
        self._allocate = allocator_for(index)
        self._segments = lru_cache(MAX_KEPT_JOBS)(self._prepare_segments)
        self._scatter = lru_cache(MAX_KEPT_JOBS)(self._prepare_scatter)

    def segments(self, job: GroupedSum, data: Values, offsets: Labels, order: Order) -> Write:
        phases = tuple([address % VECTOR_BYTES for address in data[: len(job.rows) - 2]])  # the operands'
        launch, words, mark_words, axes = self._segments(
            job, offsets.type, order.address != 0, order.is_sparse, phases
        )
        nodes = self._allocate((words,), (1,), torch.int64)
        marks = self._allocate((mark_words,), (1,), torch.int64).zero_() if mark_words else nodes
        sizes = SegmentSizes(
            offsets.address, offsets.stride, order.address, row_bits(job.groups), nodes.data_ptr(),
            marks.data_ptr(), job.rows[0] if order.is_sparse else job.groups, int(order.is_fresh),
        )  # fmt: skip
        return partial(_run_each, launch, [(*data, *sizes, *axes)], (nodes, marks))

    def scatter(self, job: GroupedSum, data: Values, index: Labels) -> Write:
        launch, passes, axes = self._scatter(job, index.type, index.negatives)
        table = self._allocate((passes[0].name_words + passes[0].table_words,), (1,), torch.int64)
        own = index.address, index.stride, table.data_ptr() + 8 * passes[0].name_words
        return partial(
            _run_each, launch, [(*data, *sizes[: -len(own)], *own, *axes) for sizes in passes], table
        )

    def _prepare_segments(self, job: GroupedSum, *choices: Any) -> tuple[Launch, int, int, Sizes]:
        kind, axes = self.planner.classify_segments(job, *choices)
        return self[kind], node_words(self[kind].plan, job), mark_words(self[kind].plan, job), axes

    def _prepare_scatter(self, job: GroupedSum, labels: str, negatives: str) -> tuple[Launch, Any, Sizes]:
        kind, axes = self.planner.classify_scatter(job, labels, negatives)
        return self[kind], self.planner.passes(job), axes


def sort_index(
    index: Labels,
    groups: int,
    is_sparse: bool,
    words: Tensor,
    offsets: Tensor,
    copy: int = 0,
    was_kept: bool = False,
) -> None:
    """Fill the words, the offsets and any copy of the keys. A kept sort is filled only if it is stale."""
    rows, device = words.numel(), words.get_device()
    scratch = allocator_for(device)((scratch_words(rows),), (1,), torch.int64)
    sizes = SortSizes(
        offsets.data_ptr(), scratch.data_ptr(), copy, int(was_kept), index.stride, rows, groups,
        row_bits(groups), key_bits(groups), 1 << rows.bit_length() >> 1, int(is_sparse),
    )  # fmt: skip
    _sort_launch(index.type, index.negatives, device).run((index.address, words.data_ptr(), *sizes))


def round_state(state: int, result: str, out: int, index: int) -> None:
    _helper("round_state", result, index).run((state, out))


@cache
def allocator_for(index: int) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Return the cheapest `empty_strided` for a device."""
    empty: Callable[..., Tensor] = torch_private.empty_on_current_device

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        if current_device() == index:
            return empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))

    return allocate if torch.cuda.device_count() > 1 else empty


@cache
def _helper(program: str, result: str, index: int) -> Launch:
    """Return a program that has one operand and no sizes, and so needs no plan."""
    spec = KernelSpec(program, card_of(index).arch, Problem(result=result), mapping="none")
    return Launch([Step(spec, (), 0)], index)


@cache
def _sort_launch(labels: str, negatives: str, index: int) -> Launch:
    return Launch(plan_sort(labels, negatives, card_of(index)), index)


def _call_all(steps: Sequence[jit.Function], *arguments: Any) -> None:
    """Loop in C, where no signal handler runs: Ctrl-C must not leave a result half written."""
    deque(map(methodcaller("__call__", *arguments), steps), maxlen=0)


def _run_each(launch: Launch, passes: list[Values], _: object) -> None:
    """The last argument keeps alive the memory that they use."""
    for arguments in passes:
        launch.run(arguments)


def _reraise(error: BaseException) -> NoReturn:
    """The DSL's errors share no public base class. Any other, as from a signal handler, stays as it is."""
    if isinstance(error, torch.OutOfMemoryError) or "CUDA" not in jit.summary_of(error).upper():
        raise error
    raise RuntimeError(
        f"cute_vsum could not launch its kernel: {jit.summary_of(error)}. CUDA also reports the faults of "
        "earlier kernels here; run with CUDA_LAUNCH_BLOCKING=1 to find the one at fault"
    ) from error
