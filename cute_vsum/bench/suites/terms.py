"""Masks, weights, means and norms."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from cute_vsum.api import mean, norm, reduce
from cute_vsum.bench import data
from cute_vsum.bench.race import OURS, Calls, Expected, Race, expect
from cute_vsum.bench.setting import Setting
from cute_vsum.support.torch_private import foreach_norm

RMS_NORM_WIDTH = 4096
CLEAN, WALL = ("clean",), ("wall",)


def terms(setting: Setting) -> Iterator[Race]:
    """2**26 elements."""
    x, weights = (data.typical(setting.scaled(2**26), torch.float32, setting.device) for _ in range(2))
    mask, total, squares = weights > 0, expect(x), expect(x, square=True)

    def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, x, 0).sum() / mask.sum()

    calls: Calls = {OURS: partial(mean, x, where=mask), "torch": partial(masked_mean, x, mask)}
    if x.is_cuda:
        torch.compiler.reset()
        calls["torch.compile"] = partial(torch.compile(masked_mean, dynamic=False), x, mask)
    yield Race("masked mean", [x, mask], CLEAN).enter(calls, _divided(expect(x[mask]), int(mask.sum())))

    calls = {OURS: partial(reduce, x, weights=weights), "torch": partial(torch.dot, x, weights)}
    calls["exact"] = partial(reduce, x, weights=weights, precision="exact")
    yield Race("dot product", [x, weights], CLEAN).enter(calls, expect(x.double() * weights))

    for name, own, other, expected in (
        ("mean", mean, torch.mean, _divided(total, len(x))),
        ("norm", norm, torch.linalg.vector_norm, _root(squares)),
        ("ignore_nan", partial(reduce, ignore_nan=True), torch.nansum, total),
    ):
        race = Race(name, [x], CLEAN).enter({OURS: partial(own, x), "torch": partial(other, x)}, expected)
        yield race.enter({"plain sum": partial(reduce, x)}, total)

    leaf = x.bfloat16().requires_grad_()
    calls = {
        OURS: partial(_gradient, partial(reduce, transform="square"), leaf),
        "torch": partial(_gradient, lambda x: x.square().sum(), leaf),
    }
    race = Race("bfloat16 squares, forward and backward", [leaf], CLEAN, weighs_memory=True, may_wait=True)
    yield race.enter(calls, Expected(2 * leaf.detach().float(), 0))
    if x.is_cuda:
        yield _compiled_rms_norm(leaf.detach().view(-1, RMS_NORM_WIDTH))


def norms(setting: Setting) -> Iterator[Race]:
    """Gradient norms, in wall time."""
    for name, sizes in (
        ("GPT-2 small", list(map(setting.scaled, data.gpt2_small_sizes()))),
        ("2500 small tensors", torch.randint(16, 4096, (2500,)).tolist()),
    ):
        gradients = [torch.randn(size, device=setting.device) for size in sizes]
        calls = {OURS: partial(norm, gradients), "torch": partial(torch.nn.utils.get_total_norm, gradients)}
        yield Race(name, gradients, WALL).enter(calls, _root(expect(torch.cat(gradients), square=True)))

        each = torch.stack([gradient.double().norm() for gradient in gradients])
        race = Race(f"{name}, each", gradients, WALL)
        race.enter({OURS: partial(norm, gradients, each=True)}, Expected(each, 0))
        yield race.enter({"torch": partial(foreach_norm, gradients)}, Expected(each, 1e-4 * each))


def _compiled_rms_norm(x: Tensor) -> Race:
    """Inductor fuses torch's sum with its neighbours, and cannot fuse ours."""

    def by_torch(x: Tensor) -> Tensor:
        return x.float().square().sum(-1, keepdim=True)

    def by_us(x: Tensor) -> Tensor:
        return reduce(x, dim=-1, keepdim=True, dtype=torch.float32, transform="square")

    def rms_norm(squares: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return (x * torch.rsqrt(squares(x) / RMS_NORM_WIDTH)).to(x.dtype)

    torch.compiler.reset()
    compiled = torch.compile(rms_norm, dynamic=False, fullgraph=True)
    calls: Calls = {OURS: partial(compiled, by_us, x), "torch": partial(compiled, by_torch, x)}
    return Race("compiled RMSNorm", [x], CLEAN).enter(calls, Expected(rms_norm(by_torch, x.float()), 0))


def _divided(expected: Expected, count: int) -> Expected:
    return Expected(expected.total / count, expected.slack / count)


def _root(squares: Expected) -> Expected:
    return Expected(squares.total.sqrt(), 1e-4 * squares.total.sqrt())


def _gradient(function: Callable[[Tensor], Tensor], leaf: Tensor) -> Tensor:
    return torch.autograd.grad(function(leaf), leaf)[0]
