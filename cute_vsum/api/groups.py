"""Which rows of a tensor belong together."""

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
        self._kind, self._labels, self._size = labels
        self._sorts: dict[Any, Any] | None = None if torch.compiler.is_compiling() else {}
        checks.check_labels(self._labels, self._kind)
        checks.check_groups(self._count(), self._kind)

    @classmethod
    def from_offsets(cls, offsets: Tensor) -> "Groups":
        """Group g is the rows from `offsets[g]` up to `offsets[g + 1]`. Other rows belong to no group."""
        return cls(_Labels("offsets", offsets, None))

    @classmethod
    def from_index(cls, index: Tensor, size: int) -> "Groups":
        """Row i goes to group `index[i]` of `size`, or to none if that is negative."""
        return cls(_Labels("index", index, _checked_size(size)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves the sorts behind."""
        labels, size = self._labels, self._size
        return (Groups.from_offsets, (labels,)) if size is None else (Groups.from_index, (labels, size))

    def __repr__(self) -> str:
        return f"<Groups: {self._count()} by {self._kind}, on {self._labels.device}>"

    def _count(self) -> Any:
        return self._labels.numel() - 1 if self._size is None else self._size


def grouping_of(by: Groups, numbers: tuple[float, ...]) -> tuple[str, Tensor, Extras]:
    """Return whether it holds "offsets" or an "index", that tensor, and a call's extras."""
    if not isinstance(by, Groups):
        raise TypeError(
            f"by must be a Groups, not {type(by).__name__}; "
            "use Groups.from_index(index, size) or Groups.from_offsets(offsets)"
        )
    sorts = None if torch.compiler.is_compiling() else by._sorts
    return by._kind, by._labels, Extras(numbers, by._count(), sorts)


def _checked_size(size: Any) -> Any:
    if isinstance(size, Tensor):
        raise TypeError("size must be an int, not a tensor; int(size) reads it, and waits for its device")
    if isinstance(size, bool) or not (isinstance(size, (int, torch.SymInt)) or hasattr(size, "__index__")):
        raise TypeError(f"size must be an int, not {type(size).__name__}")
    return size if isinstance(size, (int, torch.SymInt)) else as_index(size)
