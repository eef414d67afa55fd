"""The epilogue: what becomes of an output's unrounded sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

from cute_vsum.ir import enclosures
from cute_vsum.ir.functions import Math
from cute_vsum.ir.summaries import Exponentials, Moments, Summary


@dataclass(frozen=True, eq=False)
class Epilogue:
    """Divides the sum if asked, applies any function, and rounds once. All but the rounding is in float64.

    The kernels, the CPU path and sums across ranks each run `apply` with their own `Math`.
    """

    name: str  # exported programs store it
    # By the weights' sum, or else by the positions that count. The call's one number stands in for 0 / 0.
    divides: bool = False
    # Takes a `Math` and a real value. It must be monotonic, so that bounds on a sum are bounds on the result.
    function: Callable[[Math, Any], Any] | None = field(default=None, repr=False)
    # Takes a `Math`, a change and the function's unrounded result. Returns the change times the slope there.
    derivative: Callable[[Math, Any, Any], Any] | None = field(default=None, repr=False)
    # The function of an `Enclosure`. Without it, a card that is slow at float64 sums in fixed point.
    enclosed: Callable[[Math, Any], Any] | None = field(default=None, repr=False)
    rounds: bool = True  # or else the result is an exact state, which can be added to and rounded later
    # Kept in the place of the sum. It does any division itself, and is given the call's number.
    summary: Summary | None = field(default=None, repr=False)

    @property
    def is_identity(self) -> bool:
        """Whether the result is the sum itself, which may then be an integer."""
        return not self.divides and self.function is None

    @property
    def numbers(self) -> int:
        """How many run-time numbers it reads."""
        return int(self.divides)

    def quotients(self, m: Math, totals: Sequence[Any], divisor: Any) -> list[Any]:
        """Take the real total and any imaginary one. Adding zero makes a zero quotient positive."""
        if not self.divides:
            return list(totals)
        divisor = m.where(divisor == 0, 1.0, divisor)
        return [total / divisor + 0.0 for total in totals]

    def apply(
        self, m: Math, quotients: Sequence[Any], divisor: Any, numbers: Sequence[Any]
    ) -> tuple[list[Any], Any]:
        """Return the parts of the result, ready to be rounded; and the function's value, for `derivative`."""
        values = [value if self.function is None else self.function(m, value) for value in quotients]
        if not self.divides:
            return values, values[0]
        empties = zip((numbers[0], 0.0), values, strict=False)
        return [m.where(divisor == 0, empty, value) for empty, value in empties], values[0]


def _through_root(m: Math, change: Any, root: Any) -> Any:
    """The slope at zero counts as zero."""
    return m.where(root != 0, change / m.where(root != 0, 2 * root, 1.0), 0.0)


ROUND: Final = Epilogue("round")
MEAN: Final = Epilogue("mean", divides=True)
ROOT: Final = Epilogue(
    "root", function=lambda m, total: m.sqrt(total), derivative=_through_root, enclosed=enclosures.root
)
UNROUNDED: Final = Epilogue("unrounded", rounds=False)
VARIANCE: Final = Epilogue("variance", divides=True, summary=Moments())
DEVIATION: Final = replace(ROOT, name="deviation", divides=True, summary=VARIANCE.summary)
# With a function, the unrounded result is kept, and its derivative needs that.
LOGSUMEXP: Final = Epilogue("logsumexp", function=lambda m, total: total, summary=Exponentials())

EPILOGUES: Final = {own.name: own for own in (ROUND, MEAN, ROOT, UNROUNDED, VARIANCE, DEVIATION, LOGSUMEXP)}
