"""A rank's part of a sum before it is rounded, and the results of such subtotals once they have met.

Those take the same steps as a kernel, and so have the same bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_vsum import cpu
from cute_vsum.ir import ROUND, Along, Epilogue, Extras, Problem, Reduction, dtypes, factored
from cute_vsum.ops import exact_states, operator
from cute_vsum.ops.formulas import counted
from cute_vsum.runtime.checks import DTYPES, NAMES
from cute_vsum.support import Tensors

WORD = 2.0**64

Numbers = Sequence[float]  # the epilogue's


def add_to_states(
    targets: Tensor, reduction: Reduction, tensors: Tensors, others: Tensors, extras: Extras
) -> None:
    """Add real parts to the first state, and imaginary ones to the next. `others` are the later operands."""
    parts = [tensors]
    if len(targets) > 1 and any(map(Tensor.is_complex, tensors)):
        # A NaN in either part drops both.
        if (mask := counted(factored(reduction.term), [tensors[0], *others], (), [])) is not None:
            reduction, others = reduction.masked(), [*others, mask]
        parts = [list(map(torch.real, tensors)), [tensor.imag for tensor in tensors if tensor.is_complex()]]
    for state, part in zip(targets, parts, strict=False):
        exact_states.add(state, exact_states.into_state(reduction), part, others, extras)


def pieces_of(
    reduction: Reduction, operands: Tensors, extras: Extras, wide: torch.dtype, count: int
) -> Tensor:
    """Return values of the type `wide` that add up, along dimension 0, to this rank's subtotals.

    Every rank has as many: two where `count` integer terms could need more than float64's 53 bits.
    """
    precision = "high" if reduction.precision == "exact" else reduction.precision
    nearest = operator.call(reduction._replace(result=NAMES[wide], precision=precision), operands, extras)[0]
    problem = Problem(tuple(NAMES[operand.dtype] for operand in operands), factored(reduction.term))
    may_be_rounded = problem.is_integer and count << sum(factor.highest for factor in problem.factors) > 2**53
    if wide == torch.int64 or not may_be_rounded:
        return nearest[None]
    # What was rounded off is small, so arithmetic modulo 2**64 finds it.
    wrapped = operator.call(reduction._replace(result="int64"), operands)[0]
    low = nearest.real - torch.round(nearest.real / WORD) * WORD
    low = torch.where(low < WORD / 2, low, -low)
    return torch.stack([nearest, (wrapped - low.long()).to(wide)])


def subtotal_type(result: torch.dtype, epilogue: Epilogue) -> torch.dtype:
    return DTYPES[dtypes.widest(NAMES[result])] if epilogue.function is None else torch.float64


def rounded(subtotals: Tensor, dtype: torch.dtype, epilogue: Epilogue = ROUND) -> Tensor:
    """Add along dimension 0, exactly, and apply an epilogue that does not divide."""
    precision = "exact" if len(subtotals) > 1 else "high"
    reduction = Reduction(mapping=Along((0,)), epilogue=epilogue, precision=precision, result=NAMES[dtype])
    return operator.call(reduction, [subtotals])[0]


def of_totals(
    totals: Tensor, dtype: torch.dtype, epilogue: Epilogue, divisors: Tensor | int, numbers: Numbers
) -> Tensor:
    """Take totals of `subtotal_type`. The divisors are float64, or one count."""
    if not epilogue.divides:
        return rounded(totals[None], dtype, epilogue)
    if not isinstance(divisors, Tensor):  # or CUDA would multiply by a rounded reciprocal
        divisors = totals.new_full((), divisors, dtype=torch.float64)
    parts = [totals.real, totals.imag] if totals.is_complex() else [totals]
    values, _ = epilogue.apply(torch, epilogue.quotients(torch, parts, divisors), divisors, numbers)
    return rounded(_joined(values)[None], dtype)


def of_states(
    states: Tensor, dtype: torch.dtype, epilogue: Epilogue = ROUND, count: int = 1, numbers: Numbers = ()
) -> Tensor:
    """Take one output's states: one for each part of a subtotal, then one for any divisor."""
    if epilogue.is_identity:
        return _joined([exact_states.rounded(state, dtype.to_real()) for state in states])
    wide = subtotal_type(dtype, epilogue)
    parts = 1 + wide.is_complex
    lengths = "counted" if len(states) > parts else "equal"
    problem = Problem((NAMES[wide],), epilogue=epilogue, result=NAMES[dtype], lengths=lengths)
    if problem.divides_exactly:  # and no kernel divides stored states
        values = cpu.divide_states(problem, states.cpu().numpy(), count, numbers)
        return _joined([states.new_full((), value, dtype=torch.float64) for value in values]).to(dtype)
    totals = [exact_states.rounded(state, torch.float64) for state in states]
    divisors = totals[-1] if problem.sums_divisor else count
    return of_totals(_joined(totals[:parts]), dtype, epilogue, divisors, numbers)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.complex(*parts)
