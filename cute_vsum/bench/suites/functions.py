"""Sums of a user's function, and statistics, beside eager and compiled torch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_vsum.api import Groups, logsumexp, mean, reduce, var
from cute_vsum.bench import data
from cute_vsum.bench.race import OURS, Calls, Expected, Race
from cute_vsum.bench.setting import Setting

ELEMENTS = 2**26
ROW_LENGTHS = 4096, 128, 50257
# Rows, width and groups.
GROUPED = {"edges": (2**21, 128, 2**17), "heads": (2**21, 4, 2**17), "histogram": (2**24, 1, 256)}

Function = Callable[..., Tensor]
Ways = dict[str, Function]


def squared_error(a: Any, b: Any) -> Any:
    return (a - b) ** 2


def kl(a: Any, b: Any) -> Any:
    difference = b - a
    return difference.exp() - difference - 1


def huber(a: Any, b: Any) -> Any:
    distance = (a - b).abs()
    return torch.where(distance < 1, 0.5 * distance**2, distance - 0.5)


def _loss(term: Function, x: Tensor, y: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    return (reduce if mask is None else mean)((x, y), transform=term, where=mask, **options)


def _torch_loss(term: Function, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
    return term(x, y).sum() if mask is None else torch.where(mask, term(x, y), 0).sum() / mask.sum()


def functions(setting: Setting) -> Iterator[Race]:
    """Losses of two float32 vectors."""
    x, y = (data.typical(setting.scaled(ELEMENTS), torch.float32, setting.device) for _ in range(2))
    for name, term, masks in (
        ("squared error", squared_error, []),
        ("masked mean of exp(d) - d - 1", kl, [torch.rand_like(x) < 0.5]),
        ("Huber loss", huber, []),
    ):
        own, plain = partial(_loss, term), partial(_torch_loss, term)
        contenders: Ways = {OURS: own, **_torch_ways(plain, x)}
        yield _race(name, [x, y, *masks], contenders | {"exact": partial(own, precision="exact")})
        for count, what in ((1, "one gradient"), (2, "both gradients")):
            leaves = [given.detach().requires_grad_(at < count) for at, given in enumerate((x, y))]
            steps: Ways = {key: partial(_gradient, way) for key, way in contenders.items()}
            yield _race(f"{name}, forward and backward, {what}", [*leaves, *masks], steps)
        small = [given[:4096] for given in (x, y, *masks)]
        yield _race(f"{name}, 4096 elements", small, {OURS: own, "torch": plain}, "host")
    one = {OURS: lambda x: reduce(x, transform=torch.exp), "torch": lambda x: torch.exp(x).sum()}
    yield _race("exponentials, 4096 elements", [x[:4096]], one, "host")


def statistics(setting: Setting) -> Iterator[Race]:
    """By groups the peer is our own sum, with the same kept `Groups`."""
    x = data.typical(setting.scaled(ELEMENTS), torch.float32, setting.device)
    yield _race("variance", [x], {OURS: var, **_torch_ways(torch.var, x)})
    for length in ROW_LENGTHS if x.is_cuda else (16,):
        rows = x[: len(x) // length * length].bfloat16().view(-1, length)
        for own, plain in ((var, torch.var), (logsumexp, torch.logsumexp)):
            contenders: Ways = {OURS: partial(own, dim=1), **_torch_ways(partial(plain, dim=1), x)}
            yield _race(f"{own.__name__} of bfloat16 rows of {length}", [rows], contenders)
    columns: Ways = {OURS: partial(var, dim=0), **_torch_ways(partial(torch.var, dim=0), x)}
    yield _race("var of 256 columns", [x.view(-1, 256)], columns)
    for name, (count, width, size) in GROUPED.items():
        count, size = setting.scaled(count), setting.scaled(size)
        rows = data.typical(count * width, torch.float32, setting.device).view(count, width)
        yield _by_groups(name, rows, data.even_index(count, size, setting.device), size)


def _by_groups(name: str, x: Tensor, index: Tensor, size: int) -> Race:
    def added(values: Tensor) -> Tensor:
        return values.new_zeros(size, values.shape[1]).index_add_(0, index, values)

    by, race, wide = Groups.from_index(index, size), Race(f"{name}, by groups", [x], ("clean",)), x.double()
    totals, counts = added(wide), added(torch.ones_like(wide))
    variances = added(wide**2) / counts - (totals / counts) ** 2
    race.enter({OURS: partial(reduce, x, by=by)}, Expected(totals, 1e-9))
    if counts.all():
        race.enter({"var": partial(var, x, by=by, correction=0)}, Expected(variances, 1e-9))
        race.enter({"logsumexp": partial(logsumexp, x, by=by)}, Expected(added(wide.exp()).log(), 1e-6))
    return race


def _torch_ways(function: Function, x: Tensor) -> Ways:
    if not x.is_cuda:
        return {"torch": function}
    torch.compiler.reset()
    return {"torch": function, "compiled": torch.compile(lambda *inputs: function(*inputs), dynamic=False)}


def _race(name: str, inputs: Sequence[Tensor], contenders: Ways, protocol: str = "clean") -> Race:
    """Torch gives the truth, in float64. Its own bfloat16 steps may be a few ulps off."""
    truth = contenders["torch"](
        *(own.double() if own.is_floating_point() else own for own in inputs)
    ).detach()
    calls: Calls = {key: partial(way, *inputs) for key, way in contenders.items()}
    slack = 8 * torch.finfo(inputs[0].dtype).eps * truth.abs().max()
    return Race(name, inputs, (protocol,), may_wait=inputs[0].requires_grad).enter(
        calls, Expected(truth, slack)
    )


def _gradient(loss: Function, *inputs: Tensor) -> Tensor:
    return torch.autograd.grad(loss(*inputs), [own for own in inputs if own.requires_grad])[0]
