"""The negative log likelihood of images, which `cross_entropy` of three or more dimensions ends in."""

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import Along, Extras
from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import NO_SUM, Attempt, Reason
from cute_vsum.overriding.taps import products
from cute_vsum.runtime.torch_types import FLOATS

AVERAGED, SUMMED = 1, 2  # torch's numbers for its reductions


def why_not_nll(
    precision: str, scores: Tensor, labels: Tensor, weights: Tensor | None, reduction: int, ignored: int
) -> Reason:
    if reduction not in (AVERAGED, SUMMED):
        return NO_SUM
    if scores.dim() != 4 or labels.shape != (len(scores), *scores.shape[2:]) or not scores.shape[1]:
        return "the shapes do not match"
    if labels.dtype is not torch.int64:
        return "the target is not int64"
    if weights is not None and (weights.numel() != scores.shape[1] or rules.why_not_alike(scores, weights)):
        return "the weights do not match the classes"
    return rules.why_not_terms(scores, FLOATS) or rules.why_not_index(labels, scores)


def nll(
    attempt: Attempt, scores: Tensor, labels: Tensor, weights: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """Return the loss and the total weight. `gather` fails on a label out of range."""
    counts = labels != ignored
    labels = labels.where(counts, 0)
    losses = scores.gather(1, labels[:, None])[:, 0].neg_()
    weights = scores.new_ones(()) if weights is None else weights.flatten()[labels]

    def total(terms: Tensor, dtype: torch.dtype) -> Tensor:
        own = products(attempt, weights, Along(), dtype, (None,) * 3)
        return runtime.run(own, (terms, weights, counts), None, Extras())[0]

    ones, dtype = (
        scores.new_ones(()).expand_as(labels),
        torch.float64 if reduction == AVERAGED else scores.dtype,
    )
    loss, weight = total(losses, dtype), total(ones, dtype)
    return (loss / weight if reduction == AVERAGED else loss).to(scores.dtype), weight.to(scores.dtype)
