"""What is raced. Each suite yields its races one at a time, so that only one input is in memory."""

from collections.abc import Callable, Iterator

from cute_vsum.bench.race import Race
from cute_vsum.bench.setting import Setting
from cute_vsum.bench.suites import (
    clipping,
    compiled,
    dimensions,
    functions,
    groups,
    host,
    models,
    ranks,
    terms,
    totals,
)

SUITES: dict[str, Callable[[Setting], Iterator[Race]]] = {
    suite.__name__: suite
    for suite in (
        totals.main, host.host, totals.strategies, totals.dtypes, totals.views, totals.exact, dimensions.dims,
        dimensions.shapes, dimensions.hostile, dimensions.undecided, dimensions.cpu, terms.terms,
        functions.functions, functions.statistics, terms.norms, clipping.clipping, groups.index, groups.sizes,
        groups.changes, groups.offsets, models.models, models.small, compiled.gathers, compiled.backend,
        ranks.additions, totals.sweep,
    )
}  # fmt: skip
