"""The rows and columns of a grouped sum's operands, and its offsets or index."""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.kernels.load import axes, gathers, vectors
from cute_vsum.kernels.load.axes import Axes
from cute_vsum.kernels.load.vectors import Addresses, Vector
from cute_vsum.kernels.primitives import memory
from cute_vsum.kernels.primitives.arithmetic import joined, where
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.spec import KernelSpec


class Operands(NamedTuple):
    addresses: Addresses
    row_strides: Addresses
    item_strides: Addresses
    columns: Axes  # counted in vectors
    vectors: Any  # of columns; Int32 or Int64
    group_stride: Int64  # in the output, as is the next
    output_item_stride: Int64
    labels: Int64
    label_stride: Int64  # in bytes
    numbers: tuple[Any, ...]  # the term's
    gathers: Any  # as in `arguments.Data`


def describe(spec: KernelSpec, given: Arguments, labels: Int64, stride: Int64) -> tuple[Operands, Int64]:
    """Also return the number of rows."""
    (rows, *row_strides, group_stride), run, *others = axes.in_bytes(spec, given.axes)
    columns = [axes.in_vectors(spec, run), *others]
    operands = Operands(
        given.data.operands,
        tuple(row_strides),
        tuple(run[1:-1]),
        axes.flattened(columns),
        axes.index_type(spec)(axes.volume(columns)),
        group_stride,
        run[-1],
        labels,
        stride * TYPES[spec.labels].size,
        vectors.term_numbers(spec, given),
        given.data.gathers,
    )
    return operands, rows


def column_at(operands: Operands, column: Any) -> tuple[Addresses, Int64]:
    """Return the addresses of a vector of columns in row 0, and its place in group 0's results."""
    *offsets, output = axes.offsets_at(operands.columns, column)
    return axes.plus(operands.addresses, offsets), output


def read(spec: KernelSpec, operands: Operands, spot: gathers.Spot) -> Vector:
    """Any index must have been followed."""
    return vectors.read(spec, spot[0], operands.item_strides, spot[1], True)._replace(
        numbers=operands.numbers
    )


def load_label(
    dtype: str, labels: Int64, stride: Int64, position: Any, present: Boolean, streaming: bool = False
) -> Any:
    (offset,) = axes.times(position, (stride,))
    words = memory.load_words(labels + offset, TYPES[dtype].size, present, streaming)
    return Int32(*words) if dtype == "int32" else Int64(joined(*words))


def load_word(words: Int64, position: Any, present: Boolean) -> Int64:
    """Load one of a sort's words."""
    return Int64(joined(*memory.load_words(words + 8 * Int64(position), 8, present, False)))


def load_int32(array: Int64, position: Any, present: Boolean) -> Int32:
    return Int32(memory.load_words(array + 4 * Int64(position), 4, present, False)[0])


def group_of(spec: KernelSpec, label: Any, groups: Any) -> Any:
    """Apply `spec.negatives` to an entry of an index. Both numbers have one type."""
    if spec.negatives == "wrapped":
        label = where(label < 0, label + groups, label)
    return label if spec.negatives == "skipped" else where(label < 0, groups, label)
