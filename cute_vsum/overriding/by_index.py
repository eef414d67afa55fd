"""Calls the runtime's sums by groups, for a result of the source's type."""

from torch import Tensor

from cute_vsum.runtime import groups
from cute_vsum.runtime.options import Grouping, Options


def sum_groups(
    source: Tensor, dim: int, by: Grouping, precision: str, sink: str = "total", empty: float | None = None
) -> Tensor:
    options = Options((dim,), False, source.dtype, precision, sink=sink, empty=empty, form="groups", by=by)
    return groups.run(options, (source,))[0]
