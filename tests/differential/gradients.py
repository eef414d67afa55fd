"""Holds a case's gradients to those of the reference in float64."""

import math
import random
from unittest import mock

import torch

from cute_vsum.ops import slabs
from tests import oracle
from tests.differential import gathers, reference, terms


def can_check(case):
    if case.data in ("large mean", "outliers", "constant"):  # a float64 mean must be finer than the input
        return case.kind.dtypes[0] is not torch.float64
    return case.data in ("integers", "ordinary") and case.kind.function != "ExactSum"


def check(case, call, inputs, weights):
    """`call` takes the inputs and the weights."""
    ours = [
        own.detach().requires_grad_()
        if own is not None and own.dtype in oracle.FLOATS + oracle.COMPLEXES
        else own
        for own in (*inputs, weights)
    ]
    chosen = [index for index, own in enumerate(ours) if own is not None and own.requires_grad]
    gathered = gathers.as_gathered(case)
    plain = terms.as_plain(gathered)
    if not chosen or reference.may_leave_range(plain):
        return
    wide_inputs, wide_weights = reference.wide_operands(plain)
    theirs = [own.requires_grad_() for own in (*wide_inputs, wide_weights) if own is not None]
    result = call(ours[:-1], ours[-1])
    expected, sizes = reference.in_float64(plain, (wide_inputs, wide_weights))
    if (sizes == math.inf).any() and weights is not None:
        return
    upstream = oracle.small_integers(result.numel()).view(result.shape) / 4
    elements = math.prod(plain.inputs[0].shape)
    slab = random.Random(result.numel()).choice([slabs.SLAB_ELEMENTS, max(elements // 5, 1)])
    with mock.patch.object(slabs, "SLAB_ELEMENTS", slab):
        found = torch.autograd.grad(result, [ours[i] for i in chosen], upstream.to(result))
    wanted = torch.autograd.grad(expected, theirs, upstream.to(expected))
    wanted = [
        (want, _slack(case, want, wide_inputs[0] if index == len(wide_inputs) else None))
        for index, want in enumerate(wanted)
    ]
    if case.kind.is_list and case.kind.expression:
        wanted = [_chained(plain, [own], *pair)[0] for own, pair in zip(case.inputs, wanted, strict=True)]
    elif case.kind.expression:
        wanted[:1] = _chained(plain, gathered.inputs, *wanted[0])
    if case.kind.rows:
        for index, own in enumerate(case.inputs):
            wanted[index] = gathers.added_back(case, own, wanted[index])
    for index, got in zip(chosen, found, strict=True):
        info, (want, slack) = torch.finfo(got.dtype), wanted[index]
        assert (got.shape, got.dtype) == (ours[index].shape, ours[index].dtype)
        slack = slack + info.eps * want.abs() + info.smallest_normal
        close = (got.cpu().to(torch.complex128) - want).abs() <= slack
        assert close[want.abs() + slack < info.max / 2].all(), f"the gradient of operand {index}"


def _slack(case, want, weighted):
    """For the gradient of weights, take what they multiply."""
    sizes = [want.abs()] + ([] if weighted is None else [weighted.abs() / 1000])
    largest = max([own for size in sizes for own in oracle.numbers(size) if math.isfinite(own)] + [0])
    # A weight's gradient is itself a sum, and a weighted mean's goes through rounded results.
    if weighted is not None or (case.kind.function == "mean" and case.weights):
        return 1e-6 * want.abs() + 1e-3 * (largest + 1e-3)
    if case.kind.function == "logsumexp":  # the rounding of an exponent is magnified by its size
        return (2e-6 + 2**-23 * want.abs().clamp(min=1e-300).log().abs()) * want.abs()
    if case.kind.is_statistic:  # the mean's own error is in every distance from it
        return (
            1e-6 * want.abs() + 1e-12 + largest * (1e-12 if case.data in ("integers", "ordinary") else 2e-7)
        )
    return 1e-6 * want.abs()


def _chained(plain, operands, of_terms, slack):
    """Take the terms' gradients and their slack, and return those of each input. NaN stands for unknown."""
    counted = torch.tensor(True) if plain.kind.is_list else reference.counted_of(plain)
    # Enough for the roundings of 8 steps, or for that of a power's exponent.
    slack = slack + 64 * torch.finfo(terms.term_type(operands)).eps * of_terms.abs()
    pairs = map(torch.from_numpy, plain.kind.expression.slopes(terms.arguments_of(operands), plain.numbers))
    return [
        [part.where(counted, 0).sum_to_size(own.shape) for part in (of_terms * slopes, slack * sizes)]
        for own, (slopes, sizes) in zip(operands, pairs, strict=True)
    ]
