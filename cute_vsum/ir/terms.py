"""The term: what one position adds to its output, as an expression.

An expression is the position of an operand, or a tuple of a name and its arguments. Squares that are
weighted and masked are `("where", ("weighted", ("square", 0), 1), 2)`. From the outside in, a term has:

    ("skip_nan", term)        leaves out the positions where the term is NaN
    ("where", term, mask)     leaves out the positions where an operand is false
    ("weighted", value, w)    multiplies by an operand, in the accumulator and so with no rounding before it
    (function, *values)       one of `FUNCTIONS`
    0                         the input
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from cute_vsum.ir.dtypes import TYPES

Expression: TypeAlias = int | tuple[Any, ...]
# The functions of the DSL, of numpy or of torch, under the names that they share: `where`, `sqrt`, `exp`...
Math: TypeAlias = Any

INPUT: Final = 0
MAGNITUDE: Final = ("abs", INPUT)


class Function(NamedTuple):
    """Both take a `Math` and the arguments, which are floats: in a kernel, in arrays or in tensors."""

    value: Callable[..., Any]
    slopes: Callable[..., Sequence[Any]]  # the derivative in each argument


FUNCTIONS: Final = {
    "abs": Function(lambda m, x: abs(x), lambda m, x: [m.sign(x)]),
    "square": Function(lambda m, x: x * x, lambda m, x: [2 * x]),
}
Transform = Literal["abs", "square"]  # the same names, for type checkers


class Factored(NamedTuple):
    """A term as the product `weight * value ** power`, whose factors an accumulator widens and multiplies.

    An outermost `abs` or `square` is applied after that widening, so it loses nothing even of an integer.
    """

    value: Expression = INPUT
    power: int = 1
    is_absolute: bool = False
    weight: int | None = None
    masks: tuple[int, ...] = ()
    skips_nan: bool = False

    @property
    def is_computed(self) -> bool:
        return self.value != INPUT

    @property
    def is_transformed(self) -> bool:
        return self.value != INPUT or self.power > 1 or self.is_absolute

    @property
    def is_weighted(self) -> bool:
        return self.weight is not None

    @property
    def is_selective(self) -> bool:
        """Whether some positions may not count."""
        return self.skips_nan or len(self.masks) > 0

    def can_be_exact(self, types: Sequence[str]) -> bool:
        """Products with a float64 would leave the superaccumulator's range. `types` are the operands'."""
        # Not from `Problem.factors`: torch 2.8 cannot trace a property of a tuple that holds an epilogue.
        factors = [types[0]] * self.power + ([] if self.weight is None else [types[self.weight]])
        return len(factors) == 1 or "float64" not in [TYPES[name].scalar for name in factors]


def factored(term: Any) -> Factored:
    masks: tuple[int, ...] = ()
    weight, skips_nan, power, is_absolute = None, False, 1, False
    while _head(term) in ("skip_nan", "where"):
        skips_nan, masks, term = skips_nan or term[0] == "skip_nan", (*term[2:], *masks), term[1]
    if _head(term) == "weighted":
        _, term, weight = term
    if _head(term) == "square":
        power, term = 2, term[1]
    if _head(term) == "abs":
        is_absolute, term = power == 1, term[1]
    return Factored(term, power, is_absolute, weight, masks, skips_nan)


def evaluate(m: Math, value: Expression, operands: Sequence[Any]) -> Any:
    if isinstance(value, int):
        return operands[value]
    name, *arguments = value
    return FUNCTIONS[name].value(m, *(evaluate(m, argument, operands) for argument in arguments))


def differentiate(m: Math, value: Expression, operands: Sequence[Any], position: int) -> Any:
    """Return a value's derivative in one operand, by the chain rule."""
    if isinstance(value, int):
        return int(value == position)
    name, *arguments = value
    slopes = FUNCTIONS[name].slopes(m, *(evaluate(m, argument, operands) for argument in arguments))
    inner = (differentiate(m, argument, operands, position) for argument in arguments)
    return sum(slope * change for slope, change in zip(slopes, inner, strict=True))


def _head(expression: Expression) -> str | None:
    return None if isinstance(expression, int) else expression[0]
