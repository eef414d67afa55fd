"""A statistic's derivative is that of a sum of terms about a fixed centre, as `ir.summaries` gives them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import MEAN
from cute_vsum.ir.formulas import Formula, formula_of
from cute_vsum.ops import formulas
from cute_vsum.ops.saved import Saved


def centred(saved: Saved) -> Saved:
    """Add any centre."""
    if (summary := saved.reduction.epilogue.summary) is None:
        return saved
    centre = saved.unrounded
    if summary.is_about_mean:
        mean = saved.reduction._replace(epilogue=MEAN, precision="high", result="float64")
        centre = saved.sum_alike(mean, saved.operands)[0]
    centre = torch.where(centre == -torch.inf, 0, centre)  # so terms that are all -inf get no gradient
    parts = in_two_parts(centre, formulas.value_type(saved.operands[:1]))
    return saved._replace(centre=tuple(map(saved.ready_to_spread, parts)))


def in_two_parts(values: Tensor, real: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return two tensors of a type that may be narrower, whose sum has about all the digits."""
    high = values.detach().to(real)
    return high, torch.where(high.isfinite(), values - high, 0).to(real)


def formula_for(saved: Saved) -> Formula:
    """Its inputs are the statistic's own, and the two parts of the centre."""
    return _formula_of(saved.reduction.epilogue)


@cache
def _formula_of(epilogue: Any) -> Formula:
    return formula_of(lambda value, high, low: epilogue.summary.term(value - high - low), 3)
