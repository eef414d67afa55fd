"""Which rows of a tensor belong together."""

from operator import index as as_index
from typing import Any

import torch
from torch import Tensor

from cute_vsum.runtime import checks
from cute_vsum.runtime.options import Grouping
from cute_vsum.support.torch_private import may_hold


class Groups:
    """What `by` takes. Make one with `from_offsets` or `from_index`.

    It holds the tensor itself, not a copy, and follows changes made to it in place. Keep it for as long
    as the index stays the same: the index is then sorted at most once on each stream.
    """

    def __init__(self, grouping: Grouping) -> None:
        if not isinstance(grouping, Grouping):
            raise TypeError(
                "make a Groups with Groups.from_offsets(offsets) or Groups.from_index(index, size)"
            )
        checks.check_labels(grouping)
        self._grouping = grouping

    @classmethod
    def from_offsets(cls, offsets: Tensor) -> "Groups":
        """Group g is the rows from `offsets[g]` up to `offsets[g + 1]`. Other rows belong to no group."""
        return cls(Grouping(offsets))

    @classmethod
    def from_index(cls, index: Tensor, size: int) -> "Groups":
        """Row i goes to group `index[i]` of `size`, or to none if that is negative."""
        return cls(Grouping(index, _checked_size(size), None if torch.compiler.is_compiling() else {}))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves the sorts behind."""
        labels, size = self._grouping.labels, self._grouping.size
        return (Groups.from_offsets, (labels,)) if size is None else (Groups.from_index, (labels, size))

    def __repr__(self) -> str:
        return (
            f"<Groups: {self._grouping.groups} by {self._grouping.name}, on {self._grouping.labels.device}>"
        )


def grouping_of(by: Groups) -> Grouping:
    if not isinstance(by, Groups):
        raise TypeError(
            f"by must be a Groups, not {type(by).__name__}; "
            "use Groups.from_index(index, size) or Groups.from_offsets(offsets)"
        )
    return by._grouping


def _checked_size(size: Any) -> Any:
    if isinstance(size, Tensor):
        raise TypeError("size must be an int, not a tensor; int(size) reads it, and waits for its device")
    if isinstance(size, bool) or not (isinstance(size, (int, torch.SymInt)) or hasattr(size, "__index__")):
        raise TypeError(f"size must be an int, not {type(size).__name__}")
    size = size if isinstance(size, (int, torch.SymInt)) else as_index(size)
    if not may_hold(size >= 0):
        raise ValueError(f"size must not be negative, and it is {size}")
    return size
