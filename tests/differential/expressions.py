"""Random functions for `transform`, with their values and derivatives by numpy, a step at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

MOST_STEPS = 8


class Step(NamedTuple):
    source: str
    holes: str  # "v" takes a value, "n" a number, and "a" either
    value: Callable
    slopes: Callable | None = None  # of the result and the arguments
    ulps: int = 0
    saturates: bool = False  # its slope's error is absolute


def _sign(a):
    return (a > 0) * 1 - (a < 0)  # of a NaN, torch's is zero


def _shares(a, b):
    return (a > b) + (a == b) / 2, (a < b) + (a == b) / 2


def _sigmoid(a):
    """As in torch, it is zero once the exponential overflows."""
    wide = np.exp(-a.astype(np.float64))
    return np.where(np.isinf(wide.astype(a.dtype)), 0, 1 / (1 + wide))


def _inexact(source, function, slope, saturates=False):
    return Step(
        source, "v", lambda a: function(a.astype(np.float64)), lambda y, a: [slope(y, a)], 4, saturates
    )


def _power(source, holes):
    def value(a, b):
        return np.where(b == 0.5, np.sqrt(a), np.float_power(a, b))

    return Step(source, holes, value, lambda y, a, b: [b * a ** (b - 1), y * np.log(a)], 8)


ABS = Step("abs({})", "v", np.abs, lambda y, a: [_sign(a)])
ARITHMETIC = [
    Step("({} + {})", "va", np.add, lambda y, a, b: [1, 1]),
    Step("({} - {})", "va", np.subtract, lambda y, a, b: [1, -1]),
    Step("({} - {})", "av", np.subtract, lambda y, a, b: [1, -1]),
    Step("({} * {})", "va", np.multiply, lambda y, a, b: [b, a]),
    Step("({} * {})", "av", np.multiply, lambda y, a, b: [b, a]),
]
DIVISIONS = [
    Step("({} / {})", "va", np.divide, lambda y, a, b: [1 / b, -y / b]),
    Step("({} / {})", "av", np.divide, lambda y, a, b: [1 / b, -y / b]),
    FLOOR := Step("({} // {})", "va", np.floor_divide),
]
# Nothing is promised about the sign of a zero that these give.
LOOSE = [
    FLOOR,
    Step("({} % {})", "va", np.remainder, lambda y, a, b: [1, -(a // b)]),
    Step("torch.maximum({}, {})", "vv", np.maximum, lambda y, a, b: _shares(a, b)),
    Step("{}.minimum({})", "vv", np.minimum, lambda y, a, b: _shares(b, a)),
    Step("{}.clamp(min={})", "va", np.maximum, lambda y, a, b: [a >= b, a < b]),
    Step(
        "torch.clamp({}, {}, {})",
        "vnn",
        lambda a, low, high: np.minimum(np.maximum(a, low), high),
        lambda y, a, low, high: [(low <= a) & (a <= high), 0, 0],
    ),
]
ROOT = Step("({} ** 0.5)", "v", np.sqrt, lambda y, a: [0.5 / y])
ROOTS = [ROOT, ROOT._replace(source="torch.sqrt({})")]
OTHERS = [
    ABS,
    Step("(-{})", "v", np.negative, lambda y, a: [-1]),
    Step("{}.sign()", "v", _sign),
    Step("({} ** 2)", "v", lambda a: a * a, lambda y, a: [2 * a]),
    Step("{}.pow(3)", "v", lambda a: a * a * a, lambda y, a: [3 * a * a]),
    Step("({} >= {})", "va", np.greater_equal),
    Step("({} != {})", "va", np.not_equal),
    Step("(({} > 0) ^ ({} <= {}))", "vva", lambda a, b, c: (a > 0) ^ (b <= c)),
    Step(
        "torch.where({} < {}, {}, {})",
        "vava",
        lambda a, b, c, d: np.where(a < b, c, d),
        lambda y, a, b, c, d: [0, 0, a < b, ~(a < b)],
    ),
    Step(
        "{}.where(~({} > 1) | ({} == 0), {})",
        "vvva",
        lambda a, b, c, d: np.where(~(b > 1) | (c == 0), a, d),
        lambda y, a, b, c, d: [~(b > 1) | (c == 0), 0, 0, (b > 1) & (c != 0)],
    ),
]
ROUNDED_ONCE = ARITHMETIC * 3 + DIVISIONS * 2 + LOOSE + ROOTS + OTHERS
LOGARITHMS = [
    _inexact("{}.log()", np.log, lambda y, a: 1 / a),
    _inexact("{}.log2()", np.log2, lambda y, a: 1 / (a * math.log(2))),
    _inexact("{}.log10()", np.log10, lambda y, a: 1 / (a * math.log(10))),
    _inexact("{}.log1p()", np.log1p, lambda y, a: 1 / (1 + a)),
]
POWERS = [_power("({} ** {})", "va"), _power("torch.pow({}, {})", "av")]
# Only the last step is one of these, since a later one could make anything of its error.
INEXACT = [
    *LOGARITHMS,
    *POWERS,
    _inexact("{}.exp()", np.exp, lambda y, a: y),
    _inexact("{}.exp2()", np.exp2, lambda y, a: y * math.log(2)),
    _inexact("{}.expm1()", np.expm1, lambda y, a: np.exp(a)),
    _inexact("torch.sin({})", np.sin, lambda y, a: np.cos(a)),
    _inexact("torch.cos({})", np.cos, lambda y, a: -np.sin(a)),
    _inexact("torch.tanh({})", np.tanh, lambda y, a: 1 - y * y, True),
    _inexact("{}.erf()", np.vectorize(math.erf, [float]), lambda y, a: np.exp(-a * a) * 2 / math.pi**0.5),
    Step("torch.sigmoid({})", "v", _sigmoid, lambda y, a: [y * (1 - y)], 4, True),
]


class Expression(NamedTuple):
    tree: tuple  # a step and its arguments, which are trees, or the names of inputs and numbers
    inputs: int
    numbers: int

    @property
    def ulps(self):
        return self.tree[0].ulps

    def __str__(self):
        return f"lambda {_names('x', self.inputs)}: {_source(self.tree)}"

    def function(self, numbers):
        return eval(f"lambda {_names('n', self.numbers)}: {self}", {"torch": torch})(*numbers)

    def values(self, inputs, numbers):
        """Take arrays of one shape, in the type of the terms."""
        with np.errstate(all="ignore"):
            return _value(self.tree, _leaves(inputs, numbers))

    def slopes(self, inputs, numbers):
        """Return for each input the derivatives, and the sizes that their errors scale with.

        A size is NaN where a float32 might overflow or underflow on the way.
        """
        leaves = _leaves(inputs, numbers)
        found = {f"x{position}": np.zeros((2, *inputs[0].shape)) for position in range(self.inputs)}

        def descend(tree, slope, size):
            if isinstance(tree, str):
                if tree in found:
                    found[tree] += np.stack([slope, size])
                return
            step, *arguments = tree
            values = [_value(own, leaves).astype(np.float64) for own in (tree, *arguments)]
            size = np.where(np.all([_is_moderate(own) for own in values], 0), size, math.nan)
            for argument, own in zip(arguments, step.slopes(*values) if step.slopes else (), strict=False):
                grown = size * (abs(own) + step.saturates)
                descend(argument, slope * own, np.where(_is_moderate(grown), grown, math.nan))

        with np.errstate(all="ignore"):
            descend(self.tree, *np.ones((2, *inputs[0].shape)))
        return list(found.values())


def draw_expression(rng, inputs):
    """Every input is read. A step takes its values from `unread` while that has any."""
    names, numbers = [f"x{position}" for position in range(inputs)], []
    unread, is_inexact = rng.sample(names, inputs), rng.random() < 0.25
    left = rng.randint(max(inputs - 1, 1), MOST_STEPS - is_inexact) + is_inexact

    def argument(hole, is_urgent):
        if hole == "n" or (hole == "a" and not is_urgent and rng.random() < 0.6):
            numbers.append(f"n{len(numbers)}")
            return numbers[-1]
        return unread.pop(rng.randrange(len(unread))) if unread else rng.choice(names)

    while left:
        left -= 1
        is_urgent = len(unread) - 1 > max(left - is_inexact, 0)
        steps = INEXACT if is_inexact and not left else ROUNDED_ONCE
        if rng.random() < 0.5 or not left:  # a step function hides how its arguments were rounded
            steps = [own for own in steps if own.slopes]
        step = rng.choice([own for own in steps if not is_urgent or len(own.holes.strip("n")) > 1])
        arguments = [argument(hole, is_urgent) for hole in step.holes]
        # A total that is NaN shows little, and a divisor shows the sign of a zero.
        wants_positive = step in ROOTS + LOGARITHMS + POWERS and rng.random() < 0.8
        place = 1 if step in DIVISIONS else 0
        if wants_positive or (step in DIVISIONS + POWERS and _is_loose(arguments[place])):
            arguments[place] = ABS, arguments[place]
        unread.append((step, *arguments))
    (tree,) = unread
    return Expression(tree, inputs, len(numbers))


def draw_numbers(rng, count):
    """A float32 holds only some of them."""
    return tuple(
        rng.choice([rng.choice([0, 1, -1, 2, 3, 0.5]), rng.uniform(-3, 3), 0.1]) for _ in range(count)
    )


def _names(letter, count):
    return ", ".join(f"{letter}{position}" for position in range(count))


def _source(tree):
    return tree if isinstance(tree, str) else tree[0].source.format(*map(_source, tree[1:]))


def _is_loose(tree):
    return not isinstance(tree, str) and (tree[0] in LOOSE or any(map(_is_loose, tree[1:])))


def _leaves(inputs, numbers):
    leaves = {f"x{position}": own for position, own in enumerate(inputs)}
    return leaves | {f"n{position}": np.full_like(inputs[0], own) for position, own in enumerate(numbers)}


def _value(tree, leaves):
    if isinstance(tree, str):
        return leaves[tree]
    step, *arguments = tree
    return np.asarray(step.value(*(_value(own, leaves) for own in arguments))).astype(leaves["x0"].dtype)


def _is_moderate(values):
    return (values == 0) | ((abs(values) > 1e-12) & (abs(values) < 1e12))
