"""A rank's own part of a sum, in a form that has not been rounded for the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_vsum.ir.terms import Term
from cute_vsum.ops import exact_states, operators
from cute_vsum.ops.products import counted
from cute_vsum.runtime.checks import NAMES
from cute_vsum.runtime.options import Options

WORD = 2.0**64


def add_to_states(
    targets: Tensor, options: Options, tensors: Sequence[Tensor], others: Sequence[Tensor] = ()
) -> None:
    """Add real parts to the first state, and imaginary ones to the next. `others`: weights, then a mask."""
    weights, where = others[0] if options.weighted else None, others[-1] if options.masked else None
    parts = [tensors]
    if len(targets) > 1 and any(map(Tensor.is_complex, tensors)):
        if options.ignore_nan:  # a NaN in either part drops both
            where = counted(tensors[0], weights, where)
        parts = [list(map(torch.real, tensors)), [tensor.imag for tensor in tensors if tensor.is_complex()]]
    for state, part in zip(targets, parts, strict=False):
        exact_states.add(state, part, weights, where, options.transform, options.ignore_nan)


def pieces_of(options: Options, operands: Sequence[Tensor], wide: torch.dtype, count: int) -> Tensor:
    """Return values of the type `wide` that add up, along dimension 0, to this rank's subtotals.

    Every rank has as many: two where `count` integer terms could need more than float64's 53 bits.
    """
    precision = "high" if options.precision == "exact" else options.precision
    nearest = operators.call(options._replace(dtype=wide, precision=precision), operands)[0]
    weight = NAMES[operands[1].dtype] if options.weighted else None
    term = Term(NAMES[operands[0].dtype], options.transform, weight)
    may_be_rounded = term.is_integer and count << sum(factor.highest for factor in term.factors) > 2**53
    if wide == torch.int64 or not may_be_rounded:
        return nearest[None]
    # What was rounded off is small, so arithmetic modulo 2**64 finds it.
    wrapped = operators.call(options._replace(dtype=torch.int64), operands)[0]
    low = nearest.real - torch.round(nearest.real / WORD) * WORD
    low = torch.where(low < WORD / 2, low, -low)
    return torch.stack([nearest, (wrapped - low.long()).to(wide)])
