"""The mapping: which positions meet in an output.

Each ends in its `kind`, which exported programs store, and which keeps those of two classes from being equal.
A mapping's own tensors follow the operands in a call, and `size` is the call's number of groups.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple, TypeAlias

Dims: TypeAlias = tuple[int, ...] | None
Shape: TypeAlias = tuple[int, ...]


class Along(NamedTuple):
    """Positions that differ only along some dimensions, or along all."""

    dims: Dims = None
    keepdim: bool = False
    kind: str = "along"

    @property
    def tensors(self) -> tuple[str, ...]:
        return ()

    def result_shape(self, shape: Sequence[int], size: Any = None) -> Shape:
        dims = resolved(self.dims, len(shape))
        summed = [dims is None or dim in dims for dim in range(len(shape))]
        pairs = zip(shape, summed, strict=True)
        return tuple(1 if gone else extent for extent, gone in pairs if self.keepdim or not gone)


class Grouped(NamedTuple):
    """Rows of one group along one dimension."""

    dims: Dims = (0,)
    labels: str = "index"  # or "offsets"
    # A negative index is "skipped"; or "refused", as one too large is; or "wrapped", to count from the end.
    negatives: str = "skipped"
    is_sorted: bool = False  # the index comes with its sort, from an earlier node of a graph
    skips_empty: bool = False  # the output of an empty group is not written
    kind: str = "grouped"

    @property
    def tensors(self) -> tuple[str, ...]:
        return (self.labels, "order", "the sort's offsets") if self.is_sorted else (self.labels,)

    def result_shape(self, shape: Sequence[int], size: Any) -> Shape:
        return _with_rows(self.dims, shape, size)


class Gathered(NamedTuple):
    """The transpose of `Grouped`, for its derivatives: output i is the one row that `index[i]` names."""

    dims: Dims = (0,)
    kind: str = "gathered"

    @property
    def tensors(self) -> tuple[str, ...]:
        return ("index",)

    def result_shape(self, shape: Sequence[int], size: Any) -> Shape:
        return _with_rows(self.dims, shape, size)


class Listed(NamedTuple):
    """Every position of any number of inputs, or of each. The term is that of each input."""

    each: bool = False
    kind: str = "listed"

    @property
    def dims(self) -> Dims:
        return None

    @property
    def tensors(self) -> tuple[str, ...]:
        return ()


Mapping: TypeAlias = Along | Grouped | Gathered | Listed

TOTAL: Final = Along()
MAPPINGS: Final[dict[str, Any]] = {kind().kind: kind for kind in (Along, Grouped, Gathered, Listed)}


def resolved(given: Dims, ndim: int) -> Dims:
    """Return dims counted from the front and in order, or None for all."""
    dims: list[int] = []
    bound = max(ndim, 1)  # as in torch, a 0-d tensor has a dimension 0
    for dim in given or ():
        if not -bound <= dim < bound:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], but got {dim})"
            )
        if dim % bound in dims:
            raise RuntimeError(f"dim {dim % bound} appears multiple times in the list of dims")
        dims.append(dim % bound)
    return tuple(sorted(dims)) if dims and ndim else None  # as in torch, no dimensions means all


def row_dim(given: Dims, ndim: int) -> int:
    """Return the one dimension along which rows are grouped or gathered."""
    dims = resolved(given, ndim)
    if dims is None or len(dims) != 1:
        raise ValueError(
            f"by groups along one dimension, and dim is {given} of a tensor with {ndim}; "
            "flatten the dimensions that it should span"
        )
    return dims[0]


def _with_rows(dims: Dims, shape: Sequence[int], rows: int) -> Shape:
    dim = row_dim(dims, len(shape))
    return *shape[:dim], rows, *shape[dim + 1 :]
