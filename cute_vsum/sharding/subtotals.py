"""A rank's part of a sum before it is rounded, and the results of such subtotals once they have met.

Those take the same steps as a kernel, and so have the same bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_vsum.ir import ROUND, Along, Epilogue, Extras, Problem, Reduction, dtypes, factored
from cute_vsum.ops import exact_states, operator
from cute_vsum.ops.formulas import counted
from cute_vsum.runtime import states
from cute_vsum.runtime.torch_types import DTYPES, NAMES
from cute_vsum.support import Tensors

Numbers = Sequence[float]  # the epilogue's


def add_to_states(
    targets: Tensor, reduction: Reduction, tensors: Tensors, others: Tensors, extras: Extras
) -> None:
    """Add real parts to the first states, and imaginary ones to the next. `others` are the later operands."""
    parts = [tensors]
    if len(targets) > 1 and any(map(Tensor.is_complex, tensors)):
        # A NaN in either part drops both.
        if (mask := counted(factored(reduction.term), [tensors[0], *others], (), [])) is not None:
            reduction, others = reduction.masked(), [*others, mask]
        parts = [list(map(torch.real, tensors)), [tensor.imag for tensor in tensors if tensor.is_complex()]]
    for state, part in zip(targets, parts, strict=False):
        exact_states.add(state, exact_states.into_state(reduction), part, others, extras)


def subtotal_type(result: torch.dtype, epilogue: Epilogue) -> torch.dtype:
    return DTYPES[dtypes.widest(NAMES[result])] if epilogue.function is None else torch.float64


def rounded(subtotals: Tensor, dtype: torch.dtype, epilogue: Epilogue = ROUND) -> Tensor:
    """Add along dimension 0, exactly, and apply an epilogue that does not divide."""
    precision = "exact" if len(subtotals) > 1 else "high"
    reduction = Reduction(mapping=Along((0,)), epilogue=epilogue, precision=precision, result=NAMES[dtype])
    return operator.call(reduction, [subtotals])[0]


def of_totals(
    dtype: torch.dtype, epilogue: Epilogue, numbers: Numbers, totals: Tensor, divisors: Tensor | None = None
) -> Tensor:
    """Take totals of `subtotal_type`, and any float64 divisors. Gradients flow through this."""
    if divisors is None:
        return rounded(totals[None], dtype, epilogue)
    parts = [totals.real, totals.imag] if totals.is_complex() else [totals]
    values, _ = epilogue.apply(torch, epilogue.quotients(torch, parts, divisors), divisors, numbers)
    return rounded((torch.complex(*values) if totals.is_complex() else values[0])[None], dtype)


def of_states(
    channels: Tensor, dtype: torch.dtype, epilogue: Epilogue = ROUND, numbers: Numbers = ()
) -> Tensor:
    """Take states along dimension 0: those for each part of a subtotal, then those for any divisor."""
    wide, result = (
        NAMES[subtotal_type(dtype, epilogue)],
        channels.new_empty(channels.shape[1:-1], dtype=dtype),
    )
    if result.numel() and not result.is_meta:
        states.check(channels, channels.shape[:-1])
        problem = Problem((wide,), epilogue=epilogue, result=NAMES[dtype], lengths="counted")
        states.write_results(channels, problem, result.data_ptr(), numbers)
    return result
