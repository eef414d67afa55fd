"""What a case must give: exact arithmetic for some outputs, and float64 for all of them."""

import math
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import torch

from tests import oracle
from tests.differential import statistics
from tests.differential.gathers import as_gathered
from tests.differential.terms import as_plain

SAMPLED_OUTPUTS = 12
TRANSFORMS = {None: lambda value: value, "abs": abs, "square": lambda value: value * value}


def transform_of(case):
    return {1: "abs", 2: "square"}.get(case.options.get("ord"), case.options.get("transform"))


def whole_shape(case):
    return np.broadcast_shapes(*(operand.shape for operand in case.inputs))


def summed_dims(case):
    ndim = len(whole_shape(case))
    if case.by:
        return [(case.options["dim"] or 0) % ndim]
    return sorted(dim % ndim for dim in case.options["dim"] or range(ndim))


def result_shape(case):
    if case.kind.is_list:
        return (len(case.inputs),) if case.options.get("each") else ()
    meta = torch.empty(whole_shape(as_gathered(case)), device="meta")
    return tuple(_summed(case, meta).shape)


def result_type(case):
    if case.kind.result is not None:
        return case.kind.result
    promoted = torch.int64
    for dtype in {*case.kind.dtypes, case.kind.weights} - {None, *oracle.INTEGERS}:
        promoted = torch.promote_types(promoted, torch.float32 if dtype in oracle.FLOAT8S else dtype)
    if case.kind.function.startswith("reduce") and not case.kind.expression:
        return promoted
    promoted = torch.float32 if promoted == torch.int64 else promoted
    return promoted.to_real() if case.kind.function.startswith("norm") else promoted


def check(case, result):
    case = as_plain(as_gathered(case))
    if not may_leave_range(case):
        _check_exactly(case, result)
        _check_roughly(case, result)


def may_leave_range(case):
    """Only a function makes terms that overflow or underflow an accumulator, which no bound covers."""
    if not case.kind.expression or case.options["precision"] == "exact":
        return False
    values, weights = (
        [abs(value) for own in operands if own for value in own.values() if 0 < abs(value) < math.inf] or [1]
        for operands in (case.inputs, [case.weights])
    )
    is_narrow = case.options["precision"] == "fast" and torch.float32 in case.kind.dtypes
    info, count = (
        torch.finfo(torch.float32 if is_narrow else torch.float64),
        sum(math.prod(own.shape) for own in case.inputs),
    )
    underflows = case.weights is not None and min(values) * min(weights) < info.smallest_normal
    return underflows or max(values) * max(weights) * count > info.max


def _check_exactly(case, result):
    outputs = result.numel()
    chosen = (
        {0, outputs - 1, *random.Random(0).sample(range(outputs), min(outputs, SAMPLED_OUTPUTS))}
        if outputs
        else ()
    )
    values, terms_of = oracle.numbers(result), _term_counter(case, outputs)
    for output in chosen:
        terms = terms_of(output)
        if case.options.get("ignore_nan"):
            terms = Counter({pair: n for pair, n in terms.items() if not _is_nan(*pair)})
        real = result.dtype.to_real() if result.is_complex() else result.dtype
        for part in ("real", "imag") if result.is_complex() else ("real",):
            if (bounds := _bounds(case, terms, part, real)) is None:
                continue  # a divisor that may round to either sign
            low, high = bounds
            got = getattr(values[output], part)
            assert low <= got <= high or (got != got and low != low), (
                f"output {output}: {got} is not in [{low}, {high}]"
            )
            if low == high == 0 and case.kind.function != "mean" and case.out != "signed":
                signs = math.copysign(1, low), math.copysign(1, high)  # the allowed errors may underflow
                assert math.copysign(1, got) in signs, f"output {output}: the sign of a zero"


def in_float64(case, leaves=None):
    """Return the results by torch's operations, and the size of the terms that their errors scale with."""
    inputs, weights = leaves or wide_operands(case)
    if case.kind.is_statistic:
        results = _statistic(case, inputs[0])
        return results, results.abs()
    transform, least = TRANSFORMS[transform_of(case)], _term_error(case)[1]
    if case.kind.function.startswith("norm"):
        inputs = [tensor.abs() if tensor.is_complex() else tensor for tensor in inputs]
    if case.kind.is_list:
        totals, sizes = (
            torch.stack([f(transform(x)).sum() + 0j * any(t.is_complex() for t in inputs) for x in inputs])
            for f in (torch.clone, lambda terms: terms.abs() + least)
        )
        totals, sizes = (totals, sizes.real) if case.options.get("each") else (totals.sum(), sizes.real.sum())
        divisors = divisor_sizes = None
    else:
        counted, weights = (
            counted_of(case),
            torch.ones((), dtype=torch.float64) if weights is None else weights,
        )
        weights = weights.where(counted, 0).expand(inputs[0].shape)
        terms = transform(inputs[0].where(counted, 0)) * weights
        totals, sizes, divisors, divisor_sizes = (
            _summed(case, tensor)
            for tensor in (terms, terms.abs() + least * weights.abs(), weights, weights.abs())
        )
    if case.options.get("ord") == 2:
        totals = totals.real
        roots = totals.where(totals != 0, 1).sqrt().where(totals != 0, 0)
        return roots, roots
    if case.kind.function == "mean":
        safe = divisors.where(divisors != 0, 1)
        means = (totals / safe).where(divisors != 0, case.options.get("empty", math.nan))
        # Where rounding may have hidden a divisor, or made one up, float64 knows nothing.
        known = (divisors.abs() > 1e-3 * divisor_sizes) | (divisor_sizes == 0)
        return means, ((sizes + means.abs() * divisor_sizes) / safe.abs()).where(known, math.inf)
    return totals, sizes


def counted_of(case):
    """Return the positions that the mask, the groups and `ignore_nan` leave."""
    counted = _wide(case.mask) != 0 if case.mask else torch.tensor(True)
    if case.by:
        later_dims = len(whole_shape(case)) - 1 - summed_dims(case)[0]
        counted = counted & (case.by.groups >= 0).view(-1, *[1] * later_dims)
    if case.options.get("ignore_nan"):
        values, weights = _wide(case.inputs[0]), _wide(case.weights) if case.weights else 1
        counted = counted & ~(values.real * weights).isnan()
        counted = counted & ~(values.imag * weights).isnan() if values.is_complex() else counted
    return counted


def _check_roughly(case, result):
    """A result that is missing, or in another's place, shows here wherever it is."""
    if result.dtype in oracle.INTEGERS and case.data != "integers":
        return
    expected, sizes = in_float64(case)
    if result.dtype in oracle.INTEGERS:
        assert oracle.bits(result) == oracle.bits(expected.real.long().to(result.dtype))
        return
    info = torch.finfo(result.dtype)
    error = 2.0**-30 if case.kind.is_statistic else 300 * _unit(case) + _term_error(case)[0]
    least = 2.0**-20 if case.kind.function == "logsumexp" else info.smallest_normal
    slack = (info.eps + error + 2.0**-40) * sizes + least
    known = (expected.abs() + slack < info.max) & (sizes < 1e300)
    assert ((result.to(torch.complex128) - expected).abs() <= slack)[known].all()


def wide_operands(case):
    return list(map(_wide, case.inputs)), case.weights and _wide(case.weights)


def _statistic(case, values):
    shape, dims, counted = result_shape(case), summed_dims(case), counted_of(case).expand(values.shape)
    owners = torch.arange(math.prod(shape))
    if case.by and case.by.size:
        owners = owners.view(shape).index_select(dims[0], case.by.groups.clamp(min=0))
    elif case.by:
        owners = torch.tensor(0)
    else:
        owners = owners.view([1 if dim in dims else extent for dim, extent in enumerate(values.shape)])
    owners = owners.expand(values.shape)[counted]
    return statistics.in_float64(case, values[counted], owners, math.prod(shape)).view(shape)


def _summed(case, tensor):
    if not case.by:
        return tensor.sum(case.options["dim"], keepdim=case.options["keepdim"])
    (dim,), size = summed_dims(case), case.by.size
    groups = case.by.groups.long() % (size + 1)
    # In two stages, because one long run of additions errs by more than `_check_roughly` allows.
    stretches = torch.arange(len(groups)) // 512
    pieces, piece_of_row = (stretches * (size + 1) + groups).unique(return_inverse=True)
    for index, count in ((piece_of_row, len(pieces)), (pieces % (size + 1), size + 1)):
        totals = tensor.new_zeros(*tensor.shape[:dim], count, *tensor.shape[dim + 1 :])
        tensor = totals.index_add(dim, index.to(tensor.device), tensor)
    return tensor.narrow(dim, 0, size)


def _wide(operand):
    values = operand.values()
    dtype = torch.complex128 if operand.palette.is_complex() else torch.float64
    return torch.tensor([value * 1.0 if isinstance(value, int) else value for value in values], dtype=dtype)[
        operand.codes()
    ]


def _term_counter(case, outputs):
    """Return a function from an output to how often each pair of a value and a weight goes into it."""
    if case.kind.is_list:
        counters = []
        for operand in case.inputs:
            counters.append(counter := Counter())
            for value, times in zip(
                operand.values(), torch.bincount(operand.codes().flatten()).tolist(), strict=False
            ):
                counter[value, 1] += times
        return lambda output: +(counters[output] if case.options.get("each") else sum(counters, Counter()))

    (operand,) = case.inputs
    values, weights = operand.values(), case.weights.values() if case.weights else [1]
    codes = operand.codes() * len(weights) + (case.weights.codes() if case.weights else 0)
    codes = codes.where(case.mask.codes() == 1, -1) if case.mask else codes
    dims = summed_dims(case)
    rows = codes.movedim(dims, list(range(-len(dims), 0)))
    rows = rows if case.by else rows.reshape(outputs, codes.numel() // max(outputs, 1))

    def codes_of(output):
        if not case.by:
            return rows[output]
        place = list(np.unravel_index(output, result_shape(case)))
        group = place.pop(dims[0])
        return rows[tuple(place)][case.by.groups == group]

    def terms_of(output):
        counter = Counter()
        for code, times in torch.stack(codes_of(output).unique(return_counts=True), 1).tolist():
            counter[values[code // len(weights)], weights[code % len(weights)]] += times * (code >= 0)
        return +counter

    return terms_of


def _is_nan(value, weight):
    return math.isnan(value.real * weight) or (isinstance(value, complex) and math.isnan(value.imag * weight))


def _unit(case):
    """Return the accumulator's unit of rounding."""
    if case.options["precision"] == "exact" or {*case.kind.dtypes, case.kind.weights} <= {
        *oracle.INTEGERS,
        None,
    }:
        return 0
    return Fraction(
        1, 2**24 if case.options["precision"] == "fast" and case.options.get("ord") != 2 else 2**53
    )


def _term_error(case):
    """Return a term's relative error, and the least size that this applies to."""
    if not (case.kind.expression and case.kind.expression.ulps):
        return 0, 0
    info = torch.finfo(torch.float32 if torch.float32 in case.kind.dtypes else torch.float64)
    return case.kind.expression.ulps * Fraction(info.eps), info.smallest_normal


def _total(products, error, floor=0):
    """Return the range of a sum of (times, factors), as fractions or as a value that is not finite."""
    specials = [
        math.prod(map(_sign_or_special, factors))
        for _, factors in products
        if not all(map(math.isfinite, factors))
    ]
    if specials:
        return [sum(specials)]
    terms = [times * math.prod(map(Fraction, factors)) for times, factors in products]
    slack = floor + (error and error * sum(map(abs, terms)))
    return [Fraction(sum(terms) - slack), Fraction(sum(terms) + slack)]


def _sign_or_special(value):
    return float((value > 0) - (value < 0)) if isinstance(value, Fraction) or math.isfinite(value) else value


def _bounds(case, terms, part, dtype):
    """Return the least and the greatest value that docs/guarantees.md allows for one part of a result."""
    is_norm, transform = case.kind.function.startswith("norm"), transform_of(case)
    if part == "imag" and (is_norm or not any(dtype.is_complex for dtype in case.kind.dtypes)):
        return 0.0, 0.0
    if case.kind.is_statistic:
        return statistics.bounds(case, terms, dtype)
    error, (of_term, least) = (min(terms.total(), 256) + 3) * _unit(case), _term_error(case)
    heaviest = max([abs(weight) for _, weight in terms if math.isfinite(weight)], default=0)
    products = [
        (
            times,
            (scalar, scalar, weight) if transform == "square" else (TRANSFORMS[transform](scalar), weight),
        )
        for (value, weight), times in terms.items()
        for scalar in ([value.real, value.imag] if is_norm else [getattr(value, part)])
    ]
    totals = _total(products, error + of_term, of_term * Fraction(least) * Fraction(heaviest) * terms.total())
    if dtype in oracle.INTEGERS:
        info = torch.iinfo(dtype)
        wrapped = (int(totals[0]) - info.min) % 2**info.bits + info.min
        return wrapped, wrapped
    if case.kind.function == "mean":
        divisors = _total([(times, (weight,)) for (_, weight), times in terms.items()], error)
        if divisors == [0, 0]:
            return [case.options.get("empty", math.nan) if part == "real" else 0.0] * 2
        if divisors[0] <= 0 <= divisors[-1]:
            return None
        if len(totals) == 1 or len(divisors) == 1:
            return [_sign_or_special(totals[0]) / _sign_or_special(divisors[0]) + 0.0] * 2
        totals = sorted(total / divisor for total in totals for divisor in divisors)
    elif len(totals) == 1:
        return totals * 2
    elif case.options.get("ord") == 2:
        totals = [Fraction(math.isqrt(int(max(total, 0) * 2**2400)), 2**1200) for total in totals]
    else:
        return oracle.rounded(totals[0], dtype), oracle.rounded(totals[-1], dtype)
    # A division or a root may add up to half an ulp of float64 before the one rounding.
    low, high = (
        total + side * oracle.ulp(total, torch.float64) / 2 * (total != 0)
        for total, side in ((totals[0], -1), (totals[-1], 1))
    )
    if dtype != torch.float64:
        low, high = low - abs(low) / 2**51, high + abs(high) / 2**51
    return oracle.rounded(low, dtype), oracle.rounded(high, dtype)
