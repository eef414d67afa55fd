"""The gradients of `interpolate` and `adaptive_avg_pool2d`. Each is one sum along either side."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import Attempt, Reason
from cute_vsum.overriding.taps import Taps, at_least_float32, spread
from cute_vsum.runtime.torch_types import FLOATS
from cute_vsum.support.torch_private import memory_format_of

LONGEST_SIDE = 2**21  # a float32 must tell the teeth of a comb apart


class Filter(NamedTuple):
    """One of torch's ways to interpolate."""

    forward: str  # its operator
    width: int  # in inputs, before any antialiasing stretches it
    is_antialiased: bool = False
    keeps_format: bool = False  # or else the gradient is contiguous

    def why_not(
        self, precision: str, gradient: Tensor, sides: Sequence[int], shape: Sequence[int], *_: object
    ) -> Reason:
        if len(sides) != 2 or len(shape) != 4 or gradient.shape != (*shape[:2], *sides):
            return "the shapes do not match"
        if not all(0 < side <= LONGEST_SIDE for side in (*sides, *shape[2:])):
            return "a side is empty, or too long"
        return rules.why_not_terms(gradient, FLOATS)

    def gradient(
        self,
        attempt: Attempt,
        gradient: Tensor,
        sides: Sequence[int],
        shape: Sequence[int],
        aligns_corners: bool,
        *scales: float | None,
    ) -> Tensor:
        layout = memory_format_of(gradient) if self.keeps_format else torch.contiguous_format
        out = _empty(gradient, shape, gradient.dtype, layout)
        is_same_size = out.shape == gradient.shape
        if is_same_size and {*scales} <= {None, 1}:
            return out.copy_(gradient)
        axes = zip(shape[2:], sides, (*scales, None, None), strict=False)
        taps = [self._taps(out, *axis, aligns_corners, is_same_size) for axis in axes]
        return _spread_twice(attempt, gradient, taps, out)

    def _taps(
        self, like: Tensor, inputs: int, outputs: int, scale: float | None, aligns: bool, is_same_size: bool
    ) -> Taps:
        """Ask torch's own forward, by interpolating combs so wide that an output meets one tooth of each.

        Teeth of height 1 give the weights. Teeth as high as their number then tell which it was.
        """
        stretch = max(inputs / max(outputs - aligns, 1), 1 / scale if scale else 1, 1)
        width = min(ceil(self.width * stretch) + 1 if self.is_antialiased else self.width, inputs)
        places = torch.arange(inputs, device=like.device)
        combs = (places % width == places[:width, None]).to(at_least_float32(like.dtype))
        probes = torch.cat([combs, combs * (places // width)]).view(1, -1, 1, inputs)
        # Torch may ignore the scales if neither side changes. At a scale of 1, the first row is the input's.
        sides = 1 if is_same_size else 2, outputs
        found = getattr(torch.ops.aten, self.forward).default(probes, sides, aligns, 1.0, scale)
        weights, numbered = found[0, :, 0].t().split(width, dim=1)
        index = (numbered / weights).round().long() * width + places[:width]
        return Taps(index.where(weights != 0, -1), weights)


def why_not_pool(precision: str, gradient: Tensor, images: Tensor) -> Reason:
    if images.dim() not in (3, 4) or gradient.shape[:-2] != images.shape[:-2]:
        return "the shapes do not match"
    if not all((*gradient.shape[-3:], *images.shape[-3:])):
        return "a side is empty"
    return rules.why_not_terms(gradient, FLOATS) or rules.why_not_alike(gradient, images)


def pool_gradient(attempt: Attempt, gradient: Tensor, images: Tensor) -> Tensor:
    out = _empty(images, images.shape, images.dtype, memory_format_of(images))
    taps = list(map(partial(_windows, out), images.shape[-2:], gradient.shape[-2:]))
    return _spread_twice(attempt, gradient, taps, out)


def _windows(like: Tensor, inputs: int, outputs: int) -> Taps:
    edges = torch.arange(0, (outputs + 1) * inputs, inputs, device=like.device)[:, None]
    starts, ends = edges[:-1] // outputs, (edges[1:] + (outputs - 1)) // outputs
    index = starts + torch.arange(ceil(inputs / outputs) + 1, device=like.device)
    weights = (ends - starts).to(at_least_float32(like.dtype)).reciprocal()
    return Taps(index.where(index < ends, -1), weights.expand_as(index))


def _spread_twice(attempt: Attempt, gradient: Tensor, taps: list[Taps], out: Tensor) -> Tensor:
    """A sum along the width reads scattered memory, so it gets the lower of the two images."""
    first, second = (-2, -1) if out.shape[-2] < gradient.shape[-2] else (-1, -2)
    shape = [*gradient.shape]
    shape[first] = out.shape[first]
    between = _empty(out, shape, at_least_float32(out.dtype), memory_format_of(gradient))
    return spread(attempt, spread(attempt, gradient, first, taps[first], between), second, taps[second], out)


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)
