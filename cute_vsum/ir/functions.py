"""The functions that a formula is made of. Exported programs store their names, which are torch's.

A `Math` has numpy's names; `kernels.primitives.functions` and `cpu.functions` supply what either side lacks.
Its `add` and `multiply` are for where no fused multiply-add may form.
"""

from collections.abc import Callable, Sequence
from math import log, pi, sqrt
from typing import Any, Final, NamedTuple, TypeAlias

# The functions of the DSL or of numpy, under numpy's names: `kernels.primitives.functions`, `cpu.functions`.
Math: TypeAlias = Any


class Function(NamedTuple):
    # Takes a `Math` and the arguments, which are floats of one type. Truth is 1, and anything but 0 is true.
    value: Callable[..., Any]
    # Takes traced values: the result's gradient, the result and the arguments. Returns each argument's
    # gradient, or None for zero.
    gradients: Callable[..., Sequence[Any]] | None = None  # a step function has none
    gives_truth: bool = False

    @property
    def arguments(self) -> int:
        return self.value.__code__.co_argcount - 1


def _from_math(name: str, gradient: Callable[[Any, Any, Any], Any]) -> Function:
    return Function(lambda m, x: getattr(m, name)(x), lambda g, y, x: [gradient(g, y, x)])


def _test(test: Callable[[Any, Any], Any]) -> Function:
    return Function(lambda m, a, b: test(a, b), gives_truth=True)


def _maximum(m: Math, a: Any, b: Any) -> Any:
    return m.where((a > b) | (a != a), a, b)


def _minimum(m: Math, a: Any, b: Any) -> Any:
    return m.where((a < b) | (a != a), a, b)


def _to_either(g: Any, is_first: Any) -> list[Any]:
    return [g.where(is_first, 0), g.where(~is_first, 0)]


def _to_larger(g: Any, a: Any, b: Any) -> list[Any]:
    shared = g.where(a != b, g * 0.5)
    return [shared.where(~(a < b), 0), shared.where(~(a > b), 0)]


# Exponents that need no call of `pow`. Each takes a `Math` or a `tracing.Tape`, and the base.
POWERS: Final[dict[float, Callable[[Any, Any], Any]]] = {
    2: lambda m, x: m.multiply(x, x),
    3: lambda m, x: m.multiply(m.multiply(x, x), x),
    0.5: lambda m, x: m.sqrt(x),
}


def _power(m: Math, base: Any, exponent: Any) -> Any:
    """An exponent gives the same bits whether or not it was known when the kernel was compiled."""
    power = m.power(base, exponent)
    for special, form in POWERS.items():
        power = m.where(exponent == special, form(m, base), power)
    return power


def _power_gradients(g: Any, power: Any, base: Any, exponent: Any) -> list[Any]:
    of_base = (g * (exponent * base ** (exponent - 1))).where(exponent != 0, 0)
    return [of_base, g * (power * base.log()).where((base != 0) | (exponent < 0), 0)]


def _divided(m: Math, a: Any, b: Any) -> tuple[Any, Any]:
    """Return Python's `divmod`."""
    rest = m.fmod(a, b)
    has_other_sign = (rest != 0) & ((rest < 0) != (b < 0))
    near = m.subtract(a, rest) / b
    near = m.where(has_other_sign, near - 1, near)  # to a whole number
    whole = m.where(near - m.floor(near) > 0.5, m.floor(near) + 1, m.floor(near))
    whole = m.where(whole == 0, m.copysign(whole, a / b), whole)
    return m.where(b == 0, a / b, whole), m.where(has_other_sign, m.add(rest, b), rest)


FUNCTIONS: Final = {
    "positive": Function(lambda m, x: x, lambda g, y, x: [g]),
    "neg": Function(lambda m, x: -x, lambda g, y, x: [-g]),
    "abs": Function(lambda m, x: abs(x), lambda g, y, x: [g * x.sign()]),
    "add": Function(lambda m, a, b: m.add(a, b), lambda g, y, a, b: [g, g]),
    "sub": Function(lambda m, a, b: m.subtract(a, b), lambda g, y, a, b: [g, -g]),
    "mul": Function(lambda m, a, b: m.multiply(a, b), lambda g, y, a, b: [g * b, g * a]),
    "div": Function(lambda m, a, b: a / b, lambda g, y, a, b: [g / b, -g * (y / b)]),
    "floor_divide": Function(lambda m, a, b: _divided(m, a, b)[0]),
    "remainder": Function(lambda m, a, b: _divided(m, a, b)[1], lambda g, y, a, b: [g, -g * (a // b)]),
    "pow": Function(_power, _power_gradients),
    "sqrt": _from_math("sqrt", lambda g, y, x: g / (2 * y)),
    "exp": _from_math("exp", lambda g, y, x: g * y),
    "exp2": _from_math("exp2", lambda g, y, x: g * y * log(2)),
    "expm1": _from_math("expm1", lambda g, y, x: g * x.exp()),
    "log": _from_math("log", lambda g, y, x: g / x),
    "log2": _from_math("log2", lambda g, y, x: g / (x * log(2))),
    "log10": _from_math("log10", lambda g, y, x: g / (x * log(10))),
    "log1p": _from_math("log1p", lambda g, y, x: g / (x + 1)),
    "sin": _from_math("sin", lambda g, y, x: g * x.cos()),
    "cos": _from_math("cos", lambda g, y, x: -g * x.sin()),
    "tanh": _from_math("tanh", lambda g, y, x: g * (1 - y * y)),
    "erf": _from_math("erf", lambda g, y, x: g * (2 / sqrt(pi)) * (-x * x).exp()),
    "sigmoid": Function(
        lambda m, x: 1 / m.add(m.exp(-x), m.full_like(x, 1)), lambda g, y, x: [g * (1 - y) * y]
    ),
    "maximum": Function(_maximum, lambda g, y, a, b: _to_larger(g, a, b)),
    "minimum": Function(_minimum, lambda g, y, a, b: _to_larger(g, b, a)),
    "clamp_min": Function(_maximum, lambda g, y, x, least: _to_either(g, x >= least)),
    "clamp_max": Function(_minimum, lambda g, y, x, most: _to_either(g, x <= most)),
    "where": Function(
        lambda m, test, a, b: m.where(test != 0, a, b),
        lambda g, y, test, a, b: [None, *_to_either(g, test != 0)],
    ),
    "lt": _test(lambda a, b: a < b),
    "le": _test(lambda a, b: a <= b),
    "gt": _test(lambda a, b: a > b),
    "ge": _test(lambda a, b: a >= b),
    "eq": _test(lambda a, b: a == b),
    "ne": _test(lambda a, b: a != b),
    "logical_not": Function(lambda m, x: x == 0, gives_truth=True),
    "logical_and": _test(lambda a, b: (a != 0) & (b != 0)),
    "logical_or": _test(lambda a, b: (a != 0) | (b != 0)),
    "logical_xor": _test(lambda a, b: (a != 0) != (b != 0)),
}
