"""Which rows of a tensor belong together."""

from functools import partial
from operator import index as as_index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.ir import Extras
from cute_vsum.runtime import checks


class _Labels(NamedTuple):
    kind: str
    tensor: Tensor
    size: Any
    rows: Tensor | None


class Groups:
    """What `by` takes. Make one with `from_offsets` or `from_index`.

    It holds the tensor itself, not a copy, and follows changes made to it in place. Keep it for as long
    as the index stays the same: the index is then sorted at most once on each stream.
    """

    def __init__(self, labels: _Labels) -> None:
        if not isinstance(labels, _Labels):
            raise TypeError(
                "make a Groups with Groups.from_offsets(offsets) or Groups.from_index(index, size)"
            )
        self._kind, self._labels, self._size, self._rows = labels
        self._sorts: dict[Any, Any] | None = None if torch.compiler.is_compiling() else {}
        checks.check_labels(self._labels, self._kind)
        checks.check_groups(self._count(), self._kind)
        if self._rows is not None:
            checks.check_labels(self._rows, "rows")

    @classmethod
    def from_offsets(cls, offsets: Tensor, *, rows: Tensor | None = None) -> "Groups":
        """Group g is the rows from `offsets[g]` up to `offsets[g + 1]`. Other rows belong to no group.

        With `rows`, they are the rows of `tensor[rows]`, which is never written.
        """
        return cls(_Labels("offsets", offsets, None, rows))

    @classmethod
    def from_index(cls, index: Tensor, size: int, *, rows: Tensor | None = None) -> "Groups":
        """Row i goes to group `index[i]` of `size`, or to none if that is negative.

        With `rows`, row i is the input's row `rows[i]`, and is read from there.
        """
        return cls(_Labels("index", index, _checked_size(size), rows))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves the sorts behind."""
        make: Any = Groups.from_offsets if self._size is None else Groups.from_index
        arguments = (self._labels,) if self._size is None else (self._labels, self._size)
        return (make if self._rows is None else partial(make, rows=self._rows)), arguments

    def __repr__(self) -> str:
        kind = self._kind + " and rows" * (self._rows is not None)
        return f"<Groups: {self._count()} by {kind}, on {self._labels.device}>"

    def _count(self) -> Any:
        return self._labels.numel() - 1 if self._size is None else self._size


def grouping_of(by: Groups, numbers: tuple[float, ...]) -> tuple[str, Tensor | None, Tensor, Extras]:
    """Return whether it holds "offsets" or an "index", any rows, that tensor, and a call's extras."""
    if not isinstance(by, Groups):
        raise TypeError(
            f"by must be a Groups, not {type(by).__name__}; "
            "use Groups.from_index(index, size) or Groups.from_offsets(offsets)"
        )
    sorts = None if torch.compiler.is_compiling() else by._sorts
    return by._kind, by._rows, by._labels, Extras(numbers, by._count(), sorts)


def _checked_size(size: Any) -> Any:
    if isinstance(size, Tensor):
        raise TypeError("size must be an int, not a tensor; int(size) reads it, and waits for its device")
    if isinstance(size, bool) or not (isinstance(size, (int, torch.SymInt)) or hasattr(size, "__index__")):
        raise TypeError(f"size must be an int, not {type(size).__name__}")
    return size if isinstance(size, (int, torch.SymInt)) else as_index(size)
