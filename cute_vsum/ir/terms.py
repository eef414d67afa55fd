"""The term: what one position of the input adds to its output."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from cute_vsum.ir.dtypes import TYPES, Type


class Transform(NamedTuple):
    """The function `base(value) ** power`. The kernels, the CPU path and autograd all read it from here.

    `base` gets DSL scalars, numpy arrays and torch tensors. It may change only a sign, so that exact sums
    can apply it to each half of a 64-bit integer.
    """

    base: Callable[[Any], Any]
    power: int
    is_even: bool  # a value and its negative give the same
    slope: Callable[[Any], Any] | None  # the derivative over `power`, on a torch tensor; None where it is 1


def _itself(value: Any) -> Any:
    return value


TRANSFORMS: Final = {
    None: Transform(_itself, 1, False, None),
    "abs": Transform(abs, 1, True, lambda tensor: tensor.sgn()),
    "square": Transform(_itself, 2, True, _itself),
}

# The transform and the sink that give the norm of each order.
NORMS: Final = {1: ("abs", "total"), 2: ("square", "root")}


class Term(NamedTuple):
    """`weight * transform(element)` at the positions that count, and nothing at the others."""

    element: str = "float32"
    transform: str | None = None
    weight: str | None = None
    masked: bool = False
    ignore_nan: bool = False

    @property
    def operands(self) -> tuple[str, ...]:
        """The types of the tensors that are read: the input, then any weights, then any mask."""
        return (self.element, *filter(None, [self.weight]), *["bool"] * self.masked)

    @property
    def factors(self) -> tuple[Type, ...]:
        """The real types that are multiplied."""
        value = TYPES[TYPES[self.element].scalar]
        return (value,) * TRANSFORMS[self.transform].power + ((TYPES[self.weight],) if self.weight else ())

    @property
    def is_integer(self) -> bool:
        return all(factor.kind != "float" for factor in self.factors)

    @property
    def can_be_exact(self) -> bool:
        """Products with a float64 would leave the range of the fixed-point format."""
        return len(self.factors) == 1 or TYPES["float64"] not in self.factors
