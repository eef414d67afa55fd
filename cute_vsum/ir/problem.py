"""A reduction as a kernel or the CPU path gets it: for particular types, and with nothing of its shape."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from cute_vsum.ir import dtypes
from cute_vsum.ir.dtypes import TYPES, Type
from cute_vsum.ir.epilogues import ROUND, Epilogue
from cute_vsum.ir.mappings import Grouped
from cute_vsum.ir.reduction import Reduction
from cute_vsum.ir.terms import Factored, Math, evaluate, factored


class Factor(NamedTuple):
    type: Type
    value: Any  # a kernel's scalar, or an array
    is_absolute: bool = False

    def widened(self, convert: Callable[[Any], Any]) -> Any:
        return abs(convert(self.value)) if self.is_absolute else convert(self.value)


Product = tuple[Factor, ...]


class Leading(NamedTuple):
    """An exact total as `sign * mantissa * 2**exponent`, or as `special` where that is not zero."""

    sign: Any
    mantissa: Any  # 59 bits or more, rounded to odd; or zero
    exponent: Any
    special: Any  # an infinity or NaN


class Outcome(NamedTuple):
    values: list[Any]  # each part of the result, ready to be rounded
    auxiliaries: list[Any]


class Problem(NamedTuple):
    """Each output has one sum for each *channel*: its real part, any imaginary part, then any divisor."""

    operands: tuple[str, ...] = ("float32",)  # their types
    term: Factored = Factored()
    epilogue: Epilogue = ROUND
    result: str = "float32"
    # Each output's number of positions. "equal" for all; or for groups, "known" from offsets or "counted".
    lengths: str = "equal"
    # Torch's negative and conjugate bits, which it has noted and not applied.
    is_negated: bool = False
    is_conjugated: bool = False
    are_weights_negated: bool = False
    # Only for groups.
    has_initial: bool = False  # what an output holds is one of its terms
    skips_empty: bool = False

    @property
    def value_type(self) -> str:
        """The real type of the term's value. Functions are computed in float32, except of a float64."""
        scalar = TYPES[self.operands[0]].scalar
        return "float32" if self.term.is_computed and scalar != "float64" else scalar

    @property
    def factors(self) -> tuple[Type, ...]:
        weights = () if self.term.weight is None else (TYPES[self.operands[self.term.weight]],)
        return (TYPES[self.value_type],) * self.term.power + weights

    @property
    def is_integer(self) -> bool:
        return all(factor.kind != "float" for factor in self.factors)

    @property
    def parts(self) -> int:
        return 2 if dtypes.is_complex(self.operands[0]) else 1

    @property
    def sums_divisor(self) -> bool:
        """Whether a divisor must be summed too, as it is not just the number of elements."""
        is_uneven = self.term.is_selective or self.term.is_weighted or self.lengths == "counted"
        return self.epilogue.divides and is_uneven

    @property
    def keeps_divisor(self) -> bool:
        return self.sums_divisor or (self.epilogue.divides and self.lengths != "equal")

    @property
    def channels(self) -> int:
        return self.parts + self.sums_divisor

    @property
    def negated_channels(self) -> tuple[bool, ...]:
        """A sign is applied to the sum, once, unless a function must see it first."""
        real = (self.is_negated and not self.term.is_transformed) != self.are_weights_negated
        parts = (real, real != self.is_conjugated)[: self.parts]
        return parts + (self.are_weights_negated,) * self.sums_divisor

    @property
    def auxiliaries(self) -> tuple[str, ...]:
        """The types of the results that only derivatives read: any divisors, then any unrounded results."""
        is_wide = self.term.is_weighted or "float64" in (self.result_scalar, self.value_type)
        divisors = ("float64" if is_wide else "float32",) * self.keeps_divisor
        return divisors + ("float64",) * (self.epilogue.function is not None)

    @property
    def result_scalar(self) -> str:
        return TYPES[self.result].scalar

    @property
    def intermediate(self) -> str:
        """The type that an exact total is rounded for, on its way to the epilogue."""
        return self.result_scalar if self.epilogue.is_identity else "float64"

    @property
    def divides_exactly(self) -> bool:
        """Whether an exact sum's division needs more bits than the float64 nearest to each total has."""
        return self.epilogue.divides and self.result_scalar == "float64"

    def products(self, m: Math, operands: Sequence[list[Any]], present: Any) -> tuple[list[Product], Any]:
        """Interpret the term, for the kernels and the CPU alike. Take the parts of each operand.

        Return the product for each part and for the weights' sum, which are zero where a position does
        not count; and whether it does. Padding is not `present`. Its operands are zero bits, so it needs no
        test of its own beside a mask, or where the term is an operand itself.
        """
        term, values = self.term, operands[0]
        weights = [] if term.weight is None else operands[term.weight]
        if term.is_computed:
            value = m.convert(values[0], self.value_type)
            values = [evaluate(m, term.value, [-value if self.is_negated else value])]
        counted = present if self.sums_divisor or term.is_computed else True
        if term.masks:
            counted = reduce(and_, (operands[mask][0] != 0 for mask in term.masks))
        if term.skips_nan:  # neither a square nor a sign makes or hides a NaN
            wide = "float64" if TYPES["float64"] in self.factors else "float32"
            for value in values:
                probe = m.convert(value, wide) * m.convert(weights[0], wide) if weights else value
                counted = counted & (probe == probe)
        if term.is_selective or term.is_computed:
            values, weights = ([m.or_zero(counted, part) for part in parts] for parts in (values, weights))
        scale = tuple(Factor(self.factors[-1], weight) for weight in weights)
        powers = [(Factor(self.factors[0], value, term.is_absolute),) * term.power for value in values]
        return [*(power + scale for power in powers), scale], counted

    def outcome(self, m: Math, totals: Sequence[Any], count: Any, numbers: Sequence[Any]) -> Outcome:
        """Apply the signs and the epilogue to each channel's total: a number, or its `Leading` bits."""
        exact = totals if isinstance(totals[0], Leading) else None
        totals = [m.value_of(total, self.intermediate) for total in totals] if exact else totals
        signed = zip(totals, self.negated_channels, strict=True)
        totals = [0 - total if negated else total for total, negated in signed]  # a zero stays positive
        if self.epilogue.is_identity:
            return Outcome(totals, [])
        totals = [m.convert(total, "float64") for total in totals]
        divisor = totals[-1] if self.sums_divisor else count
        quotients = self.epilogue.quotients(m, totals[: self.parts], divisor)
        if exact and self.divides_exactly:
            quotients = self._refined(m, exact, count, quotients)
        values, unrounded = self.epilogue.apply(m, quotients, divisor, numbers)
        return Outcome(values, [divisor] * self.keeps_divisor + [unrounded] * bool(self.epilogue.function))

    def _refined(self, m: Math, totals: Sequence[Leading], count: Any, rough: list[Any]) -> list[Any]:
        """Two roundings and a division could be more than an ulp off, and the total alone could overflow."""
        signed = zip(totals, self.negated_channels, strict=True)
        totals = [total._replace(sign=-total.sign) if negated else total for total, negated in signed]
        divisor = totals[-1] if self.sums_divisor else count
        usable = (divisor.special == 0) & (divisor.mantissa != 0) if self.sums_divisor else count != 0
        return [
            m.where(usable & (total.special == 0), m.quotient(total, divisor) + 0.0, quotient)
            for total, quotient in zip(totals, rough, strict=False)
        ]


def lower(
    reduction: Reduction,
    types: Sequence[str],
    result: str,
    negated: Sequence[bool] = (),
    is_conjugated: bool = False,
) -> Problem:
    """Take each operand's type and negative bit. What can have no effect is left out, to share kernels."""
    term, epilogue = factored(reduction.term), reduction.epilogue
    grouped = reduction.mapping if isinstance(reduction.mapping, Grouped) else None
    problem, negated = Problem(tuple(types), term, epilogue, result), negated or [False] * len(types)
    return problem._replace(
        term=term._replace(
            is_absolute=term.is_absolute and problem.factors[0].kind != "unsigned",
            # Integers have no NaN, but a mean has promised its divisors.
            skips_nan=term.skips_nan and (epilogue.divides or not problem.is_integer),
        ),
        lengths="equal" if grouped is None else "known",
        is_negated=negated[0] and (term.is_computed or not term.is_transformed),
        is_conjugated=is_conjugated,
        are_weights_negated=term.weight is not None and negated[term.weight],
        has_initial=grouped is not None and reduction.initial,
        skips_empty=grouped is not None and grouped.skips_empty,
    )
