"""Draws calls of the operators for which torch has only atomics: each a function, and its float inputs."""

from functools import partial

import torch
import torch.nn.functional as F


def images(rng, least_batch=0):
    shape = (
        rng.choice([least_batch, 1, 2, 2, 3]),
        rng.choice([1, 3, 8]),
        rng.randint(1, 19),
        rng.randint(1, 19),
    )
    return torch.randn(shape).to(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))


def interpolate(rng):
    x, options = images(rng), {"mode": rng.choice(["bilinear", "bicubic"]), "antialias": rng.random() < 0.5}
    options["antialias"] &= len(x) > 0  # or else torch's forward fails on a GPU
    if rng.random() < 0.5:
        options["size"] = [rng.choice([side, 1, rng.randint(1, 40)]) for side in x.shape[2:]]
    else:
        scales = [max(rng.choice([0.375, 0.75, 1.75, 2.0]), 1.5 / side) for side in x.shape[2:]]
        options |= {"scale_factor": scales, "recompute_scale_factor": rng.random() < 0.3}
    return partial(F.interpolate, align_corners=rng.random() < 0.5, **options), [x]


def pool(rng):
    x = images(rng)
    sides = rng.randint(2, 25), rng.choice([None, 1, rng.randint(1, 25)])
    return partial(F.adaptive_avg_pool2d, output_size=sides), [x[0] if len(x) == 1 else x]


def grid_sample(rng):
    x, reach = images(rng), rng.choice([1, 1, 4])
    # In steps that every type holds, and that miss the pixels, where the slope has two values.
    grid = (torch.randint(-16 * reach, 16 * reach, (len(x), rng.randint(1, 9), 5, 2)) * 2 + 1) / 32
    mode, padding = (
        rng.choice(["bilinear", "nearest", "bicubic"]),
        rng.choice(["zeros", "border", "reflection"]),
    )
    options = {"mode": mode, "padding_mode": padding, "align_corners": rng.random() < 0.5}
    return partial(F.grid_sample, **options), [x[:, :, :15, :15], grid]


def bags(rng):
    tokens = torch.randint(9, (40,), dtype=rng.choice([torch.int32, torch.int64]))
    offsets = torch.tensor([0, *sorted(rng.choices(range(41), k=12)), 40], dtype=tokens.dtype)
    options = {"padding_idx": rng.choice([None, 0, -1]), "include_last_offset": rng.random() < 0.5}

    def function(table):
        return F.embedding_bag(
            tokens.to(table.device), table, offsets.to(table.device), mode="max", **options
        )

    return function, [torch.randn(9, rng.choice([1, 5, 16]))]


def nll(rng):
    x = images(rng).contiguous()  # or else torch's backward on the CPU may raise
    x = rng.choice([x, x.flatten(2), x[..., None]])
    labels, ignored = torch.randint(x.shape[1], x[:, 0].shape), rng.choice([-100, 0, 255])
    labels[torch.rand(labels.shape) < rng.choice([0, 0.3, 0.3, 1])] = ignored
    weights = rng.choice([None, torch.randint(1, 9, x.shape[1:2]) / 4])
    options = {"ignore_index": ignored, "reduction": rng.choice(["mean", "sum"])}

    def function(x):
        return F.nll_loss(x, labels.to(x.device), None if weights is None else weights.to(x), **options)

    return function, [x]


DRAWS = {own.__name__: own for own in (interpolate, pool, grid_sample, bags, nll)}


def gradients(function, inputs):
    """Return the result, and then the gradients for a change that every type holds."""
    leaves = [own.detach().requires_grad_() for own in inputs]
    result = function(*leaves)
    change = (torch.arange(result.numel()).view(result.shape) % 7 - 2.5).to(result)
    if result.dim() == 4 and result.numel() % 2:
        change = change.to(memory_format=torch.channels_last)
    return [result.detach(), *torch.autograd.grad(result, leaves, change)]
