"""The gradients of `grid_sample` of images. A point's taps are the products of those along each axis."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cute_vsum.overriding import rules
from cute_vsum.overriding.rules import Attempt, Reason
from cute_vsum.overriding.taps import Taps, at_least_float32, gradient_of_weights, spread
from cute_vsum.runtime.torch_types import FLOATS

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
KEYS = -0.75  # the slope at 1 of Keys' cubic, as torch chooses it


class Axis(NamedTuple):
    """Each tensor has a row for each point. Taps outside the image have weight and slope 0."""

    places: Tensor  # -1 outside
    weights: Tensor
    slopes: Tensor  # of the weights, in the grid's coordinate


def why_not(
    precision: str, gradient: Tensor, images: Tensor, grid: Tensor, mode: int, padding: int, *_: object
) -> Reason:
    if images.dim() != 4 or grid.shape != (len(images), *gradient.shape[2:], 2) or grid.dim() != 4:
        return "the shapes do not match"
    if gradient.shape[:2] != images.shape[:2] or not all(images.shape[2:]):
        return "the shapes do not match"
    if mode not in range(3) or padding not in range(3):
        return "a mode is unknown"
    alike = rules.why_not_alike(gradient, images) or rules.why_not_alike(gradient, grid)
    return alike or rules.why_not_terms(gradient, FLOATS)


def gradients(
    attempt: Attempt,
    gradient: Tensor,
    images: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    aligns_corners: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    """As in torch, the grid always gets a gradient. One that is not wanted is zero."""
    count, channels, height, width = images.shape
    points = grid.to(at_least_float32(grid.dtype)).reshape(-1, 2)
    x, y = (
        _axis(points[:, k], side, mode, padding, aligns_corners) for k, side in enumerate((width, height))
    )
    firsts = torch.arange(count, device=grid.device).repeat_interleave(grid.shape[1] * grid.shape[2]) * height
    index = ((firsts[:, None] + y.places) * width)[:, :, None] + x.places[:, None]
    index = index.where((y.places >= 0)[:, :, None] & (x.places >= 0)[:, None], -1)
    taps = Taps(index.flatten(1), _outer(y.weights, x.weights))

    rows, of_images, of_grid = _pixels(gradient), None, grid.new_zeros(grid.shape)
    if wanted[0]:
        pixels = spread(attempt, rows, -2, taps, images.new_empty(count * height * width, channels))
        of_images = pixels.view(count, height, width, channels).permute(0, 3, 1, 2).contiguous()
    if wanted[1] and mode != NEAREST:
        of_weights = gradient_of_weights(attempt, rows, _pixels(images), taps)
        for k, slopes in enumerate((_outer(y.weights, x.slopes), _outer(y.slopes, x.weights))):
            of_grid.view(-1, 2)[:, k] = (of_weights * slopes).sum(1)
    return of_images, of_grid


# What cuDNN serves: its operator has no options, and takes the gradient last.
def why_not_cudnn(precision: str, images: Tensor, grid: Tensor, gradient: Tensor) -> Reason:
    return why_not(precision, gradient, images, grid, BILINEAR, ZEROS)


def cudnn_gradients(
    attempt: Attempt, images: Tensor, grid: Tensor, gradient: Tensor
) -> tuple[Tensor | None, Tensor]:
    return gradients(attempt, gradient, images, grid, BILINEAR, ZEROS, True, (True, True))


def _axis(coordinates: Tensor, side: int, mode: int, padding: int, aligns: bool) -> Axis:
    # One fused multiply-add, as in torch's forward: a point on a pixel must fall to the same side of it.
    scale, origin = (side - aligns) / 2, coordinates.new_full((), 0 if aligns else -0.5)
    points, slope = origin.add(coordinates[:, None] + 1, alpha=scale), torch.full_like(origin, scale)
    if mode != BICUBIC:
        points, slope = _padded(points, slope, side, padding, aligns)
    if mode == NEAREST:
        places, weights, slopes = points.round(), torch.ones_like(points), torch.zeros_like(points)
    else:
        reach = 1 if mode == BILINEAR else 2
        steps = torch.arange(1 - reach, 1 + reach, device=points.device)
        places = points.floor() + steps
        weights, slopes = (_tent if mode == BILINEAR else _cubic)((places - points).abs())
        slopes = slopes * torch.where(steps > 0, -slope, slope)
    if mode == BICUBIC:
        places, _ = _padded(places, slope, side, padding, aligns)
    is_inside = (places >= 0) & (places < side)
    return Axis(places.where(is_inside, -1).long(), weights.where(is_inside, 0), slopes.where(is_inside, 0))


def _padded(points: Tensor, slope: Tensor, side: int, padding: int, aligns: bool) -> tuple[Tensor, Tensor]:
    """Move points into the image, unless zeros surround it."""
    if padding == ZEROS:
        return points, slope
    if padding == REFLECTION and (span := side - aligns):
        edge = 0 if aligns else -0.5
        turn = (points - edge).abs().fmod(2 * span)
        slope = torch.where((points < edge) != (turn >= span), -slope, slope)
        points = torch.minimum(turn, 2 * span - turn) + edge
    return points.clamp(0, side - 1), slope * ((points > 0) & (points < side - 1))


def _tent(distance: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight, and its slope in the distance."""
    return 1 - distance, torch.full_like(distance, -1)


def _cubic(distance: Tensor) -> tuple[Tensor, Tensor]:
    d, is_near = distance, distance <= 1
    near, far = (d - 1) * (((KEYS + 2) * d - 1) * d - 1), KEYS * (d - 1) * (d - 2) ** 2
    slopes = torch.where(is_near, (3 * (KEYS + 2) * d - 2 * (KEYS + 3)) * d, KEYS * (d - 2) * (3 * d - 4))
    return torch.where(is_near, near, far), slopes


def _outer(down: Tensor, across: Tensor) -> Tensor:
    return (down[:, :, None] * across[:, None]).flatten(1)


def _pixels(images: Tensor) -> Tensor:
    """Return a row of channels for each pixel."""
    return images.permute(0, 2, 3, 1).contiguous().flatten(0, 2)
