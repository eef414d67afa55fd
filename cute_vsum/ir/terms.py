"""The term: what one position adds to its output, as an expression.

An expression is the position of an operand, or a tuple of a name and its arguments. Squares that are
weighted and masked are `("where", ("weighted", ("square", 0), 1), 2)`. From the outside in, a term has:

    ("gather", term, *fields) reads some operands through another, as `Gather` has it
    ("skip_nan", term)        leaves out the positions where the term is NaN
    ("where", term, mask)     leaves out the positions where an operand is false
    ("weighted", value, w)    multiplies by an operand, in the accumulator and so with no rounding before it
    ("square", value)         likewise by itself
    ("abs", value)
    0, or ("formula", ...)    the input; or a function of the first operands, as `formulas` has it
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeAlias, get_args

from cute_vsum.ir.dtypes import TYPES

Expression: TypeAlias = int | tuple[Any, ...]
NamedTransform = Literal["abs", "square"]
Transform: TypeAlias = NamedTransform | Callable[..., Any]

NAMED_TRANSFORMS: Final = get_args(NamedTransform)
BAD_ROW: Final = "an entry of rows is out of range for the rows of the input"
INPUT: Final = 0
MAGNITUDE: Final = ("abs", INPUT)


class Gather(NamedTuple):
    """Along one dimension, position i reads the row `index[i]` of some operands.

    The first of them gives the number of rows, and the others may be broadcast along it.
    """

    dim: int  # counted from the end
    by: int  # the index: an operand that is a vector, and comes after those that hold values
    negatives: str  # "wrapped", to count from the end; or "skipped", to leave the position out
    operands: tuple[int, ...]


class Factored(NamedTuple):
    """A term as the product `weight * value ** power`, whose factors an accumulator widens and multiplies.

    An outermost `abs` or `square` is applied after that widening, so it loses nothing even of an integer.
    """

    value: Any = INPUT
    power: int = 1
    is_absolute: bool = False
    weight: int | None = None
    masks: tuple[int, ...] = ()
    skips_nan: bool = False
    inputs: int = 1  # the operands that the value is made of
    numbers: int = 0  # that it reads at run time
    gathers: tuple[Gather, ...] = ()

    @property
    def is_computed(self) -> bool:
        return not isinstance(self.value, int)

    @property
    def results(self) -> int:
        name, *slots = self.value[-1][-1] if self.is_computed else [None]
        return len(slots) if name == "together" else 1

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple([gather.by for gather in self.gathers])

    @property
    def gathered(self) -> list[int]:
        """The operands that are read through an index."""
        return [operand for gather in self.gathers for operand in gather.operands]

    @property
    def is_transformed(self) -> bool:
        return self.is_computed or self.power > 1 or self.is_absolute

    @property
    def is_weighted(self) -> bool:
        return self.weight is not None

    @property
    def is_selective(self) -> bool:
        """Whether some positions may not count."""
        return self.skips_nan or len(self.masks) > 0

    def value_type(self, types: Sequence[str]) -> str:
        """Return the value's real type. `types` are the operands', as they are for the next."""
        if not self.is_computed:
            return TYPES[types[0]].scalar
        return "float64" if "float64" in types[: self.inputs] else "float32"

    def can_be_exact(self, types: Sequence[str]) -> bool:
        """Products with a float64 would leave the superaccumulator's range."""
        # Not from `Problem.factors`: torch 2.8 cannot trace a property of a tuple that holds an epilogue.
        factors = [self.value_type(types)] * self.power + (
            [] if self.weight is None else [types[self.weight]]
        )
        return len(factors) == 1 or "float64" not in factors


def factored(term: Any) -> Factored:
    masks: tuple[int, ...] = ()
    weight, skips_nan, power, is_absolute = None, False, 1, False
    gathers: tuple[Gather, ...] = ()
    while _head(term) in ("gather", "skip_nan", "where"):
        if term[0] == "gather":
            gathers = Gather(*term[2:]), *gathers
        else:
            skips_nan, masks = skips_nan or term[0] == "skip_nan", (*term[2:], *masks)
        term = term[1]
    if _head(term) == "weighted":
        _, term, weight = term
    if _head(term) == "square":
        power, term = 2, term[1]
    if _head(term) == "abs":
        is_absolute, term = power == 1, term[1]
    inputs, numbers = (1, 0) if isinstance(term, int) else term[1:3]
    return Factored(term, power, is_absolute, weight, masks, skips_nan, inputs, numbers, gathers)


def _head(expression: Expression) -> str | None:
    return None if isinstance(expression, int) else expression[0]
