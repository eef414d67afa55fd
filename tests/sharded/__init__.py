"""Checks that run on every rank of a real process group. tests/values/test_sharded.py starts them."""

from tests.sharded import (
    clipping,
    collectives,
    drawn,
    functions,
    in_group,
    lists,
    metrics,
    ordered,
    statistics,
    tensors,
)

CHECKS = {
    f"{module.__name__.rpartition('.')[2]}.{name.removeprefix('check_')}": check
    for module in (
        tensors,
        lists,
        functions,
        statistics,
        drawn,
        clipping,
        metrics,
        collectives,
        in_group,
        ordered,
    )
    for name, check in vars(module).items()
    if name.startswith("check_")
}
# DTensor's own collectives may crash gloo on a GPU, so the checks that need them come last.
CHECKS = dict(sorted(CHECKS.items(), key=lambda check: "partial" in check[0] or "asynchronous" in check[0]))
