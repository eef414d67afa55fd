"""The arguments of every compiled function. The launcher, the kernels and the CPU path all go by this."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Final, NamedTuple

from cute_vsum.ir import Problem
from cute_vsum.plan.grids import ListTile, ScatterTile, SegmentTile, SortTile, SpanTile, StridedTile
from cute_vsum.plan.spec import KernelSpec


class Data(NamedTuple):
    """What a prepared call supplies on every run. The first three are addresses."""

    operands: tuple[Any, ...]
    out: Any
    auxiliaries: tuple[Any, ...]  # laid out like `out`; null unless a derivative needs them
    term_numbers: tuple[Any, ...]  # floats, as are the next
    numbers: tuple[Any, ...]  # for the epilogue
    gathers: tuple[tuple[Any, ...], ...]  # for each, its rows and then its operands' row strides in bytes


class Arguments(NamedTuple):
    """They are passed one by one, in this order. All but the stream and the numbers are int64."""

    tile: Any
    stream: Any
    workspace: Any
    data: Data
    buffers: Any  # these change from run to run, like the data; the rest are settled once
    sizes: Any
    axes: tuple[tuple[Any, ...], ...]  # the kept `layout.Axis`, then the summed; for groups the rows' first


class Nothing(NamedTuple):
    pass


class SpanSizes(NamedTuple):
    elements: int


class ListSizes(NamedTuple):
    """The one operand is the list's directory."""

    entries: int
    elements: int


class SegmentBuffers(NamedTuple):
    offsets: int
    order: int  # the words of a sorted index, or null
    nodes: int
    marks: int  # a zeroed bit for each entry and column, if a repair may need initial values; or null


class SegmentSizes(NamedTuple):
    offset_stride: int
    row_bits: int  # of the order's words
    groups: int  # or entries of sparse offsets
    follows_sort: int  # nonzero if the launch just before made the order


class ScatterBuffers(NamedTuple):
    labels: int
    table: int


class ScatterSizes(NamedTuple):
    label_stride: int
    groups: int
    padded_width: int
    table_words: int
    name_words: int
    first_plane: int  # of the window
    end_plane: int
    rounds: int
    first_output: int  # of this pass
    outputs: int


class SortBuffers(NamedTuple):
    """The one operand is the index, and `out` is its sorted words."""

    offsets: int
    alternate: int  # the words of every other pass, and then the counts
    carried: int  # or null
    copy: int  # of the keys that are sorted, or null
    was_kept: int  # nonzero to sort only if the index differs from that copy


class SortSizes(NamedTuple):
    label_stride: int
    carried_stride: int
    rows: int
    groups: int
    row_bits: int
    key_bits: int
    first_span: int  # of a binary search: the largest power of two within the rows
    is_sparse: int


class OrderedSizes(NamedTuple):
    """The one operand is the rows. `out` may be `first`."""

    first: int  # the address of what the rows are added onto
    rows: int
    row_stride: int
    elements: int  # of a row
    divisor: int  # of each row, but not of `first`


# The tile, the buffers and the sizes of each of `KernelSpec`'s mappings.
SIGNATURES: Final[dict[str, tuple[Any, Any, Any]]] = {
    "span": (SpanTile, Nothing, SpanSizes),
    "list": (ListTile, Nothing, ListSizes),
    "each": (ListTile, Nothing, ListSizes),
    "rows": (StridedTile, Nothing, Nothing),
    "columns": (StridedTile, Nothing, Nothing),
    "segments": (SegmentTile, SegmentBuffers, SegmentSizes),
    "sorted": (SegmentTile, SegmentBuffers, SegmentSizes),
    "scatter": (ScatterTile, ScatterBuffers, ScatterSizes),
    "sort": (SortTile, SortBuffers, SortSizes),
    "states": (Nothing, Nothing, SpanSizes),
    "ordered": (Nothing, Nothing, OrderedSizes),
    "none": (Nothing, Nothing, Nothing),
}


def bind(spec: KernelSpec, values: Iterable[Any]) -> Arguments:
    """Take as many values as the spec's function has arguments."""
    given, (tile, buffers, sizes) = iter(values), SIGNATURES[spec.mapping]
    axis_fields = len(spec.problem.operands) + 2
    return Arguments(
        tile(*islice(given, len(tile._fields))),
        next(given),
        next(given),
        bind_data(spec.problem, given),
        buffers(*islice(given, len(buffers._fields))),
        sizes(*islice(given, len(sizes._fields))),
        tuple(tuple(islice(given, axis_fields)) for _ in range(spec.kept_ndim + spec.summed_ndim)),
    )


def bind_data(problem: Problem, given: Iterator[Any]) -> Data:
    operands, out = tuple(islice(given, len(problem.operands))), next(given)
    auxiliaries = tuple(islice(given, len(problem.auxiliaries)))
    term_numbers = tuple(islice(given, problem.term.numbers))
    numbers = tuple(islice(given, problem.epilogue.numbers))
    gathers = tuple(tuple(islice(given, 1 + len(gather.operands))) for gather in problem.term.gathers)
    return Data(operands, out, auxiliaries, term_numbers, numbers, gathers)


def flattened(arguments: tuple[Any, ...]) -> list[Any]:
    """Undo `bind`."""
    return [value for part in arguments for value in (flattened(part) if isinstance(part, tuple) else [part])]
