"""A formula: a function of a position's inputs and of run-time numbers, as a list of steps.

It is the tuple `("formula", inputs, numbers, steps)`, with the counts of the first two. A step is the name
of one of `FUNCTIONS` and the *slots* of its arguments, or `("constant", value)`. The inputs have the first
slots, and each step the next. Number k has the slot `-1 - k`. The last step gives the value.
If it is `("together", *slots)`, there are several, each with a sum and a result of its own.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import mul
from typing import Any, TypeAlias

from cute_vsum.ir.functions import FUNCTIONS, Math
from cute_vsum.ir.tracing import Step, Tape, Value

Formula: TypeAlias = tuple[Any, ...]


def formula_of(function: Callable[..., Value], inputs: int, numbers: int = 0) -> Formula:
    """Trace a function of our own, in which only a formula that is `applied` has run-time numbers."""
    tape = Tape(inputs)
    return _finished(tape, numbers, function(*(Value(tape, slot) for slot in range(inputs))))


def applied(formula: Formula, inputs: Sequence[Value]) -> Value:
    return _replayed(inputs[0].tape, formula, list(inputs))[-1]


def evaluate(
    m: Math, formula: Formula, inputs: Sequence[Any], numbers: Sequence[Any], real: str
) -> list[Any]:
    """Every step is rounded to the type `real`."""
    values = [m.convert(value, real) for value in inputs]
    for name, *slots in formula[-1]:
        if name == "together":
            return [values[slot] for slot in slots]
        if name == "constant":
            values.append(m.full_like(values[0], *slots))
        else:
            arguments = (
                values[slot] if slot >= 0 else m.full_like(values[0], numbers[~slot]) for slot in slots
            )
            values.append(m.convert(FUNCTIONS[name].value(m, *arguments), real))
    return values[-1:]


@lru_cache(1024)
def with_negated(formula: Formula, negated: tuple[bool, ...]) -> Formula:
    """Return the simplest form of the same function, of inputs of which some must be negated first."""
    _, inputs, numbers, _ = formula
    tape = Tape(inputs)
    arguments = [-Value(tape, slot) if negated[slot] else Value(tape, slot) for slot in range(inputs)]
    return _finished(tape, numbers, _replayed(tape, formula, arguments)[-1])


@lru_cache(1024)
def gradients_of(formula: Formula, positions: tuple[int, ...], factors: int = 1) -> Formula:
    """Return the formula of some inputs' gradients, by reverse mode.

    Its further inputs are the factors of the value's gradient.
    """
    _, inputs, numbers, steps = formula
    tape = Tape(inputs + factors)
    values = _replayed(tape, formula, [Value(tape, slot) for slot in range(inputs)])
    gradients: dict[int, Any] = {
        len(values) - 1: reduce(mul, (Value(tape, inputs + own) for own in range(factors)))
    }
    for own, (name, *slots) in reversed(list(enumerate(steps, inputs))):
        if own in gradients and name != "constant" and (rule := FUNCTIONS[name].gradients):
            found = rule(gradients[own], values[own], *_arguments(tape, values, slots))
            for slot, gradient in zip(slots, found, strict=True):
                if gradient is not None:
                    gradients[slot] = gradients[slot] + gradient if slot in gradients else gradient
    wanted = [gradients.get(position, 0) for position in positions]
    return _finished(tape, numbers, tape.apply("together", *wanted) if len(wanted) > 1 else wanted[0])


def _arguments(tape: Tape, values: list[Value], slots: list[int]) -> list[Value]:
    return [values[slot] if slot >= 0 else Value(tape, slot) for slot in slots]


def _replayed(tape: Tape, formula: Formula, inputs: list[Value]) -> list[Value]:
    values = inputs.copy()
    for name, *slots in formula[-1]:
        is_constant = name == "constant"
        values.append(
            Value(tape, tape.slot_of(*slots))
            if is_constant
            else tape.apply(name, *_arguments(tape, values, slots))
        )
    return values


def _finished(tape: Tape, numbers: int, result: Any) -> Formula:
    """Keep the steps that the result needs, each once, in an order that follows from the expression."""
    pending, moved = (
        [tape.apply("positive", result).slot],
        {slot: slot for slot in range(-numbers, tape.inputs)},
    )
    kept: dict[Step, int] = {}
    while pending:
        name, *slots = step = tape.steps[pending[-1] - tape.inputs]
        if name != "constant":
            if missing := [slot for slot in slots if slot not in moved]:
                pending.append(missing[0])
                continue
            step = name, *(moved[slot] for slot in slots)
        own = pending.pop()
        is_needless = name == "positive" and (
            pending or step[1] == tape.inputs + len(kept) - 1 >= tape.inputs
        )
        moved[own] = step[1] if is_needless else kept.setdefault(step, tape.inputs + len(kept))
    return "formula", tape.inputs, numbers, tuple(kept)
