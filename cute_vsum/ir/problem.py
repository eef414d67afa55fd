"""A reduction as a kernel or the CPU path gets it: for particular types, and with nothing of its shape."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from cute_vsum.ir import dtypes, enclosures, formulas
from cute_vsum.ir.dtypes import TYPES, Type
from cute_vsum.ir.enclosures import Enclosure
from cute_vsum.ir.epilogues import ROUND, Epilogue
from cute_vsum.ir.functions import Math
from cute_vsum.ir.mappings import Grouped
from cute_vsum.ir.reduction import Reduction
from cute_vsum.ir.terms import Factored, factored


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
    """Each output has one sum for each *channel*: each part of its value, then any divisor."""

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
        """The real type of the term's value."""
        if self.epilogue.summary is None:
            return self.term.value_type(self.operands)
        return "float32" if TYPES[self.operands[0]].bits <= TYPES["float32"].bits else "float64"

    @property
    def is_light(self) -> bool:
        """Whether a term takes next to no arithmetic, and so few registers."""
        return not self.term.is_computed and self.epilogue.summary is None

    @property
    def factors(self) -> tuple[Type, ...]:
        weights = () if self.term.weight is None else (TYPES[self.operands[self.term.weight]],)
        return (TYPES[self.value_type],) * self.term.power + weights

    @property
    def is_integer(self) -> bool:
        return all(factor.kind != "float" for factor in self.factors)

    @property
    def parts(self) -> int:
        return 2 if dtypes.is_complex(self.operands[0]) else self.term.results

    @property
    def sums_divisor(self) -> bool:
        """Whether a divisor must be summed too, as it is not just the number of elements."""
        is_uneven = self.term.is_selective or self.term.is_weighted or self.lengths == "counted"
        return self.epilogue.divides and is_uneven and self.epilogue.summary is None

    @property
    def keeps_divisor(self) -> bool:
        is_known = self.lengths == "equal" and self.epilogue.summary is None
        return self.sums_divisor or (self.epilogue.divides and not is_known)

    @property
    def channels(self) -> int:
        return self.parts + self.sums_divisor

    @property
    def negated_channels(self) -> tuple[bool, ...]:
        """A sign is applied to the sum, once."""
        real = self.is_negated != self.are_weights_negated
        parts = (real, *[real != self.is_conjugated] * (self.parts - 1))
        return parts + (self.are_weights_negated,) * self.sums_divisor

    @property
    def auxiliaries(self) -> tuple[str, ...]:
        """The types of a formula's further results; or of any divisors, then any unrounded results."""
        if self.term.results > 1:
            return (self.result,) * (self.term.results - 1)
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

    @property
    def fits_float32(self) -> bool:
        """Whether it is a plain sum of products whose every factor a float32 holds."""
        is_plain = self.epilogue.summary is None and self.term.results == 1 and not self.is_integer
        return is_plain and all(factor.bits <= TYPES["float32"].bits for factor in self.factors)

    @property
    def can_be_enclosed(self) -> bool:
        """Whether `enclosed` can stand in for `outcome`."""
        has_form = self.epilogue.function is None or (self.epilogue.enclosed and not self.epilogue.divides)
        return bool(has_form) and self.epilogue.rounds and self.result_scalar != "float64"

    def products(
        self, m: Math, operands: Sequence[list[Any]], numbers: Sequence[Any], present: Any
    ) -> tuple[list[Product], Any]:
        """Interpret the term, for the kernels and the CPU alike. Take the parts of each operand.

        Return the product for each part and for the weights' sum, which are zero where a position does
        not count; and whether it does. Padding is not `present`. Its operands are zero bits, so it needs no
        test of its own beside a mask, or where the term is an operand itself. A summary gets the value and
        whether it counts, as if that were a product.
        """
        term, values = self.term, operands[0]
        weights = [] if term.weight is None else operands[term.weight]
        if term.is_computed:
            inputs = [operand[0] for operand in operands[: term.inputs]]
            values = formulas.evaluate(m, term.value, inputs, numbers, self.value_type)
        counted = present if self.sums_divisor or not self.is_light else True
        if term.masks:
            counted = reduce(and_, (operands[mask][0] != 0 for mask in term.masks))
        if term.skips_nan:  # neither a square nor a sign makes or hides a NaN
            wide = "float64" if TYPES["float64"] in self.factors else "float32"
            for value in values:
                probe = m.convert(value, wide) * m.convert(weights[0], wide) if weights else value
                counted = counted & (probe == probe)
        if term.is_selective or term.is_computed:
            values, weights = ([m.or_zero(counted, part) for part in parts] for parts in (values, weights))
        if self.epilogue.summary is not None:
            value = m.convert(values[0], self.value_type)
            pair = (
                Factor(self.factors[0], 0 - value if self.is_negated else value),
                Factor(TYPES["bool"], counted),
            )
            return [pair, ()], counted
        scale = tuple(Factor(self.factors[-1], weight) for weight in weights)
        powers = [(Factor(self.factors[0], value, term.is_absolute),) * term.power for value in values]
        return [*(power + scale for power in powers), scale], counted

    def outcome(self, m: Math, totals: Sequence[Any], count: Any, numbers: Sequence[Any]) -> Outcome:
        """Apply the signs and the epilogue to each channel's total: a number, or its `Leading` bits."""
        if self.epilogue.summary is not None:  # whose words are the one total
            value, divisor = self.epilogue.summary.result(m, totals[0], numbers)
            value = self.epilogue.function(m, value) if self.epilogue.function else value
            return self._with_auxiliaries([value], divisor, value)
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
        return self._with_auxiliaries(values, divisor, unrounded)

    def enclosed(self, m: Math, totals: Sequence[Enclosure], count: Enclosure) -> tuple[Outcome, Any]:
        """As `outcome`, with an enclosure of every number. Also tell whether the divisor is zero."""
        signed = zip(totals, self.negated_channels, strict=True)
        totals = [enclosures.negated(total) if negated else total for total, negated in signed]
        values: Any = totals[: self.parts]
        divisor, is_empty = totals[-1] if self.sums_divisor else count, False
        if self.epilogue.divides:
            values, (is_empty, *_) = zip(
                *(enclosures.quotient(m, own, divisor) for own in values), strict=True
            )
        if self.epilogue.enclosed is not None:
            values = [self.epilogue.enclosed(m, value) for value in values]
        return self._with_auxiliaries(list(values), divisor, values[0]), is_empty

    def _with_auxiliaries(self, values: list[Any], divisor: Any, unrounded: Any) -> Outcome:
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
            value=formulas.with_negated(term.value, tuple(negated[: term.inputs]))
            if term.is_computed
            else term.value,
            gathers=tuple([gather._replace(dim=0) for gather in term.gathers]),  # the strides say that
            is_absolute=term.is_absolute and problem.factors[0].kind != "unsigned",
            # Integers have no NaN, but a mean has promised its divisors.
            skips_nan=term.skips_nan and (epilogue.divides or not problem.is_integer),
        ),
        lengths="equal" if grouped is None else "known",
        is_negated=negated[0] and not term.is_transformed,
        is_conjugated=is_conjugated,
        are_weights_negated=term.weight is not None and negated[term.weight],
        has_initial=grouped is not None and reduction.initial,
        skips_empty=grouped is not None and grouped.skips_empty,
    )
