"""Turns totals that have met into results, by the same steps as a kernel's sink and so to the same bits."""

import torch
from torch import Tensor

from cute_vsum import cpu
from cute_vsum.ir import dtypes
from cute_vsum.ir.problem import Problem
from cute_vsum.ir.terms import Term
from cute_vsum.ops import exact_states, operators
from cute_vsum.runtime.checks import DTYPES, NAMES
from cute_vsum.runtime.options import Options


def subtotal_type(result: torch.dtype) -> torch.dtype:
    return DTYPES[dtypes.widest(NAMES[result])]


def of_subtotals(subtotals: Tensor, dtype: torch.dtype, sink: str = "total") -> Tensor:
    """Add along dimension 0, exactly, then take any root and round."""
    precision = "exact" if len(subtotals) > 1 else "high"
    return operators.call(Options((0,), dtype=dtype, precision=precision, sink=sink), [subtotals])[0]


def of_totals(options: Options, dtype: torch.dtype, totals: Tensor, divisors: Tensor | int = 1) -> Tensor:
    """Take totals of `subtotal_type`. A mean's divisors are float64, or one count."""
    if options.sink != "mean":
        return of_subtotals(totals[None], dtype, options.sink)
    if not isinstance(divisors, Tensor):  # or CUDA would multiply by a rounded reciprocal
        divisors = totals.new_full((), divisors, dtype=torch.float64)
    is_empty = divisors == 0
    divisors = torch.where(is_empty, 1, divisors)
    if totals.is_complex():
        means = torch.complex(totals.real / divisors, totals.imag / divisors)
    else:
        means = totals / divisors
    return of_subtotals(torch.where(is_empty, options.empty_mean, means)[None], dtype)


def of_states(options: Options, dtype: torch.dtype, states: Tensor, count: int = 1) -> Tensor:
    """Take one output's states: one for each part of the result, then one for any divisor of a mean."""
    parts = 1 + dtype.is_complex
    if options.sink == "total":
        return _joined([exact_states.rounded(state, dtype.to_real()) for state in states])
    if options.sink == "mean" and dtype.to_real() == torch.float64:
        # This needs more than each state's nearest float64, and no kernel divides stored states.
        problem = Problem(Term(NAMES[dtype], masked=len(states) > parts), "mean", NAMES[dtype])
        values = cpu.divide_states(problem, states.cpu().numpy(), count, options.empty_mean)
        return _joined([states.new_full((), value, dtype=torch.float64) for value in values])
    totals = [exact_states.rounded(state, torch.float64) for state in states]
    return of_totals(options, dtype, _joined(totals[:parts]), totals[-1] if len(totals) > parts else count)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.complex(*parts)
