"""The host's time for one small call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, product

import torch
from torch import Tensor

from cute_vsum.api import mean, reduce, reduce_all
from cute_vsum.bench import data
from cute_vsum.bench.peers import TORCH
from cute_vsum.bench.race import OURS, Calls, Expected, Race, expect
from cute_vsum.bench.setting import Setting, against_torch, sum_race

SIDE = 201  # its square is more shapes than a contender meets in the default number of runs


def host(setting: Setting) -> Iterator[Race]:
    x = data.task_vector(4096, setting.device)
    leaf = x.clone().requires_grad_()
    yield against_torch(x, "host", "with out")
    yield sum_race(x, ("host",), {OURS: lambda: reduce(x), TORCH: lambda: x.sum()}, "without out")

    side = SIDE if x.is_cuda else 3
    pool = data.task_vector(2 * side * side, setting.device)
    yield _changing("a new length", [pool[:length] for length in range(1000, 1000 + side * side)], None)
    shapes = product(range(side // 2 + 1, side // 2 + 1 + side), range(1, side + 1))
    rows = [pool[: count * length].view(count, length) for length, count in shapes]
    yield _changing("a new shape of rows", rows, -1)
    yield sum_race(x, ("host",), {OURS: lambda: reduce(leaf), TORCH: lambda: leaf.sum()}, "needs a gradient")
    yield _changing("new rows that need a gradient", [row.detach().requires_grad_() for row in rows], -1)
    calls: Calls = {OURS: partial(_backward, reduce, leaf), TORCH: partial(_backward, torch.sum, leaf)}
    yield sum_race(x, ("host",), calls, "with backward()")
    if x.is_cuda:
        torch.compiler.reset()
        own, other = torch.compile(lambda x: reduce(x * 2)), torch.compile(lambda x: (x * 2).sum())
        calls = {OURS: partial(own, x), TORCH: partial(other, x)}
        yield sum_race(x * 2, ("host",), calls, "inside torch.compile")
    yield _masked_means(rows)
    yield _lists(x)


def _changing(name: str, inputs: Sequence[Tensor], dim: int | None) -> Race:
    """Each contender goes through all the inputs, one to a call."""
    own, other = cycle(inputs), cycle(inputs)
    calls = {OURS: lambda: reduce(next(own), dim=dim), TORCH: lambda: next(other).sum(dim)}
    return sum_race(inputs[0].detach(), ("host",), calls, name, dim)


def _backward(function: Callable[[Tensor], Tensor], leaf: Tensor) -> Tensor:
    (total := function(leaf)).backward()
    return total


def _masked_means(rows: Sequence[Tensor]) -> Race:
    """Per-sequence means, forward and backward, with a new shape every step."""
    flags, ones = rows[0].new_ones(rows[-1].numel(), dtype=torch.bool), rows[0].new_ones(len(rows[-1]))
    flags[1::3] = False
    steps = [(x.detach().requires_grad_(), flags[: x.numel()].view(x.shape), ones[: len(x)]) for x in rows]

    def step(means: Callable[..., Tensor], inputs: Iterator[Sequence[Tensor]]) -> Tensor:
        x, mask, upstream = next(inputs)
        torch.autograd.grad(result := means(x, mask), x, upstream)
        return result

    x, mask, _ = steps[0]
    total, slack = expect(x.detach() * mask, 1)
    own = partial(step, lambda x, mask: mean(x, dim=1, where=mask), cycle(steps))
    other = partial(step, lambda x, mask: (x * mask).sum(1) / mask.sum(1), cycle(steps))
    race = Race("masked means of new shapes, with backward", [x], ("host",))
    return race.enter({OURS: own, TORCH: other}, Expected(total / mask.sum(1), slack))


def _lists(x: Tensor) -> Race:
    plain = [x.new_ones(64) for _ in range(300)]
    race = Race("reduce_all of 300 tensors", plain, ("host",))
    for name, last in ((OURS, plain[-1]), ("one repeated", plain[0]), ("one empty", x.new_empty(0))):
        tensors = [*plain[:-1], last]
        race.enter({name: partial(reduce_all, tensors)}, expect(torch.cat(tensors)))
    return race
