"""Records what a Python function does to its arguments, as the steps of a formula.

A user's function is traced on every call, so this counts nanoseconds. torch.compile traces it in turn.
"""

from collections.abc import Callable
from typing import Any, Final, NoReturn

from cute_vsum.ir.functions import FUNCTIONS, POWERS

Step = tuple[Any, ...]  # `formulas` explains it


class Tape:
    """Numbers become constants of the formula."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.steps: list[Step] = []

    def apply(self, name: str, *arguments: Any) -> "Value":
        slots = [
            own.slot if type(own) is Value and own.tape is self else self.slot_of(own) for own in arguments
        ]
        self.steps.append((name, *slots))
        return Value(self, self.inputs + len(self.steps) - 1)

    def slot_of(self, number: Any) -> int:
        self.steps.append(("constant", float(number)))
        return self.inputs + len(self.steps) - 1

    def is_literal(self, number: Any) -> bool:
        """Tell whether a number will be the same on every call."""
        return True

    def check_truth(self, value: Any, symbol: str) -> None:
        pass

    def name_of(self, function: Any, arguments: Any) -> str:
        """Take one of torch's functions."""
        raise NotImplementedError

    def multiply(self, left: Any, right: Any) -> "Value":
        return self.apply("mul", left, right)

    def sqrt(self, value: Any) -> "Value":
        return self.apply("sqrt", value)


def _power(tape: Tape, base: Any, exponent: Any) -> "Value":
    if type(exponent) in (int, float) and tape.is_literal(exponent) and exponent in POWERS:
        power: Value = POWERS[exponent](tape, base)
        return power
    return tape.apply("pow", base, exponent)


def _clamp(tape: Tape, value: Any, min: Any = None, max: Any = None) -> Any:
    value = value if min is None else tape.apply("clamp_min", value, min)
    return value if max is None else tape.apply("clamp_max", value, max)


# Each takes the tape and then the arguments.
COMPOSITES: Final[dict[str, Callable[..., Any]]] = {
    "pow": _power,
    "clamp": _clamp,
    "square": lambda tape, x: x * x,
    "reciprocal": lambda tape, x: 1 / x,
    "rsqrt": lambda tape, x: 1 / x.sqrt(),
    "sign": lambda tape, x: (x > 0) - (x < 0),
}
ALIASES: Final = {
    "absolute": "abs", "clip": "clamp", "divide": "div", "expit": "sigmoid", "greater": "gt",
    "greater_equal": "ge", "less": "lt", "less_equal": "le", "multiply": "mul", "negative": "neg",
    "not_equal": "ne", "sgn": "sign", "subtract": "sub", "true_divide": "div",
}  # fmt: skip
LAST_NAMES: Final = {"pow": "exponent", "clamp_min": "min", "clamp_max": "max"}  # of arguments; else "other"


def call(tape: Tape, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Apply one of torch's functions."""
    name = ALIASES.get(name, name)
    if "input" in named and not arguments:
        arguments, named = (named["input"],), {key: own for key, own in named.items() if key != "input"}
    if name == "clamp":
        return _clamp(tape, *arguments, **named)
    if name not in COMPOSITES and name not in FUNCTIONS:
        refuse(name)
    for key, value in named.items():
        if key != LAST_NAMES.get(name, "other"):
            raise TypeError(f"a transform cannot give {name} the argument {key}=; pass only values, in order")
        arguments = (*arguments, value)
    if len(arguments) != (count := FUNCTIONS[name].arguments if name in FUNCTIONS else 1):
        raise TypeError(f"in a transform, {name} takes {count} values, not {len(arguments)}")
    return COMPOSITES[name](tape, *arguments) if name in COMPOSITES else tape.apply(name, *arguments)


def refuse(name: str) -> NoReturn:
    allowed = ", ".join(sorted({*FUNCTIONS, *COMPOSITES}))
    raise TypeError(
        f"a transform cannot use {name}; it may use Python's arithmetic and comparisons, and these functions "
        f"and methods of torch: {allowed}. Compute anything else first, and pass it in the tuple of inputs"
    )


def _operator(name: str) -> Callable[..., "Value"]:
    return lambda self, *other: self.tape.apply(name, self, *other)


def _reflected(name: str) -> Callable[..., "Value"]:
    return lambda self, other: self.tape.apply(name, other, self)


def _logical(name: str, symbol: str) -> Callable[..., "Value"]:
    def operator(self: "Value", *other: Any) -> "Value":
        for value in (self, *other):
            self.tape.check_truth(value, symbol)
        return self.tape.apply(name, self, *other)

    return operator


def _in_place(operator: Callable[..., "Value"]) -> Callable[..., "Value"]:
    def update(self: "Value", other: Any) -> "Value":
        self.slot = operator(self, other).slot
        return self

    return update


def _refused(name: str) -> Callable[..., NoReturn]:
    return lambda *_: refuse(name)


class Value:
    """Stands for one element of an input, or for what was computed from such."""

    __array_ufunc__ = None  # so that numpy's numbers leave their arithmetic to us

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape, self.slot = tape, slot

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, ("add", "sub", "mul", "div"))
    __floordiv__, __mod__ = map(_operator, ("floor_divide", "remainder"))
    __rfloordiv__, __rmod__, __rpow__ = map(_reflected, ("floor_divide", "remainder", "pow"))
    __pos__, __neg__, __abs__ = map(_operator, ("positive", "neg", "abs"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))  # type: ignore[assignment]
    __and__ = __rand__ = _logical("logical_and", "&")
    __or__ = __ror__ = _logical("logical_or", "|")
    __xor__ = __rxor__ = _logical("logical_xor", "^")
    __invert__ = _logical("logical_not", "~")
    __getitem__, __matmul__, __round__ = map(_refused, ("indexing", "@", "round"))
    __lshift__, __rshift__, __divmod__ = map(_refused, ("<<", ">>", "divmod"))
    __float__ = __int__ = _refused("float(), int() or the math module")

    def __pow__(self, exponent: Any) -> "Value":
        return _power(self.tape, self, exponent)

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, (__add__, __sub__, __mul__, __truediv__))
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, (__floordiv__, __mod__, __pow__))
    __iand__, __ior__, __ixor__ = map(_in_place, (__and__, __or__, __xor__))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a transform cannot branch on a value, as if, and, or, min and max do; use torch.where, "
            "& and |, or torch.minimum and torch.maximum"
        )

    def where(self, condition: Any, other: Any) -> "Value":
        return self.tape.apply("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in FUNCTIONS and name not in COMPOSITES and name not in ALIASES:
            refuse(name)
        return lambda *others, **named: call(self.tape, name, (self, *others), named)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        for own in (*arguments, *named.values()):
            if type(own) is Value:
                return call(own.tape, own.tape.name_of(function, arguments), arguments, named)
        refuse(function.__name__)
