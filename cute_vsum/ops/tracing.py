"""Traces a user's function into a formula, and the numbers that it read."""

import dis
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from numbers import Real
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_vsum.ir import INPUT, NO_EXTRAS, Expression, Extras, tracing
from cute_vsum.ir.formulas import Formula
from cute_vsum.ir.functions import FUNCTIONS
from cute_vsum.ir.tracing import Tape, Value
from cute_vsum.runtime import checks
from cute_vsum.support.torch_private import DYNAMO, as_float, is_symbolic_number

MOST_NUMBERS = 256  # they are a kernel's parameters, which have 4 KiB


# Dynamo cannot read the name of a function.
_NAMES: dict[Any, str] = {
    getattr(module, name): name
    for module in (torch, torch.special)
    for name in (*FUNCTIONS, *tracing.COMPOSITES, *tracing.ALIASES)
    if hasattr(module, name)
}


class UserTape(Tape):
    """Numbers are passed to the kernel, because nothing tells which of them will change."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs, self.steps, self._tensors = len(inputs), [], inputs
        self.numbers: list[Any] = []

    def slot_of(self, number: Any) -> int:
        self.numbers.append(float(number) if type(number) in (float, int) else _checked(number))
        return -len(self.numbers)

    def is_literal(self, number: Any) -> bool:
        """The code that uses it has just loaded it as a constant. Only the speed depends on this."""
        if is_dynamo_compiling():
            return not is_symbolic_number(number)
        frame: Any = sys._getframe(1)
        while frame.f_globals is vars(tracing):
            frame = frame.f_back
        return number in _literals_at(frame.f_code, frame.f_lasti)

    def check_truth(self, value: Any, symbol: str) -> None:
        """Of integers, torch would take the bits."""
        if not (self._is_truth(value.slot) if type(value) is Value else _checked(value) in (0, 1)):
            raise TypeError(
                f"in a transform, {symbol} takes comparisons and bool inputs; compare with 0 first"
            )

    def name_of(self, function: Any, arguments: Any) -> str:
        if function in _NAMES:
            return _NAMES[function]
        for own in arguments:
            if isinstance(own, (Tensor, np.ndarray)):  # as in `tensor * value`
                _checked(own)
        return str(function.__name__)

    def formula(self, result: Any) -> tuple[Formula, tuple[Any, ...]]:
        """Return the formula that ends in this result, and its numbers."""
        is_own, steps, numbers = type(result) is Value and result.tape is self, self.steps, self.numbers
        if not (is_own and steps and result.slot == self.inputs + len(steps) - 1):
            self.apply("positive", result)
        if len(numbers) > MOST_NUMBERS:
            raise ValueError(f"a transform may use {MOST_NUMBERS} numbers, and this one uses {len(numbers)}")
        return ("formula", self.inputs, len(numbers), tuple(steps)), tuple(numbers)

    def _is_truth(self, slot: int) -> bool:
        if slot < self.inputs:
            return getattr(self._tensors[slot], "dtype", None) is torch.bool
        return FUNCTIONS[self.steps[slot - self.inputs][0]].gives_truth


def trace(
    function: Callable[..., Any], inputs: Sequence[Any], slots: Sequence[int] = (0,)
) -> tuple[Formula, tuple[Any, ...]]:
    """Call the function with the inputs at these slots. Return its formula and its numbers."""
    if is_dynamo_compiling():  # which runs an import while it traces, and is too slow to import before
        import cute_vsum.ops.dynamo  # noqa: F401
    elif DYNAMO in sys.modules:
        _amend_dynamo()
    tape = UserTape(inputs)
    return tape.formula(function(*[Value(tape, slot) for slot in slots]))


def of_each(transform: Any, tensors: Sequence[Any]) -> tuple[Expression, Any, Extras]:
    """Return the value and the named transform of a list's term, and its numbers."""
    if not callable(transform):
        return INPUT, transform, NO_EXTRAS
    for tensor in tensors[:1]:
        checks.check_tensor(tensor, "tensors[0]")
    not_bool = [own for own in tensors if getattr(own, "dtype", None) is not torch.bool]
    formula, numbers = trace(transform, not_bool[:1] or list(tensors[:1]) or [None])
    return formula, None, Extras(numbers)


@lru_cache(256)
def _literals_at(code: CodeType, place: int) -> list[Any]:
    """Return any constant that is the last argument of the operator or the call at a place in the code."""
    steps = [
        own
        for own in dis.get_instructions(code)
        if own.offset <= place and own.opname not in ("PRECALL", "KW_NAMES")
    ]
    return [own.argval for own in steps[-2:] if own.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]


@cache
def _amend_dynamo() -> None:
    """The function may call compiled code. Seldom, so a Dynamo that has changed must not fail this call."""
    with suppress(ImportError, AttributeError):
        import cute_vsum.ops.dynamo  # noqa: F401


def _checked(number: Any) -> Any:
    if isinstance(number, Tensor):
        raise TypeError(
            "a transform cannot use a tensor that it finds outside; pass it in the tuple of inputs, as in "
            "reduce((x, y), transform=lambda a, b: ...), or use a Python number, as clamp can"
        )
    if isinstance(number, np.ndarray):  # as even a numpy number is to dynamo
        raise TypeError(
            "a transform takes no array, nor under torch.compile a numpy number; use float() of it"
        )
    if not isinstance(number, (bool, Real, np.bool_, torch.SymBool, torch.SymInt, torch.SymFloat)):
        kind = "a value of another call" if type(number) is Value else type(number).__name__
        raise TypeError(f"a transform computes one real value from its arguments and numbers, and met {kind}")
    return as_float(number)
