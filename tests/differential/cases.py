"""Draws a call: every option at once, from a seed."""

import math
import random
from typing import NamedTuple

import torch

from cute_vsum import Groups
from tests import oracle
from tests.differential.expressions import Expression, draw_expression, draw_numbers

TILE_LENGTHS = [2**power for power in range(2, 18)] + [3 * 2**power for power in range(2, 15)]
COMMON = [torch.float32] * 5 + [torch.bfloat16] * 2 + [torch.float64] * 2
STATISTICS = ["var", "std", "logsumexp"]


class Kind(NamedTuple):
    """What picks the kernels. Many cases share a kind, because compiling is what takes the time."""

    function: str
    dtypes: tuple[torch.dtype, ...]  # a list mixes them, and a tuple has one for each input
    result: torch.dtype | None
    options: dict
    weights: torch.dtype | None
    masked: bool
    signs: tuple[bool, bool, bool]  # the input negated, the input conjugated, the weights negated
    by: str | None = None  # "offsets" or "index"
    labels: torch.dtype = torch.int64
    expression: Expression | None = None
    rows: torch.dtype | None = None  # of the index that the inputs are read through

    @property
    def is_statistic(self):
        return self.function in STATISTICS

    @property
    def is_list(self):
        is_bare = self.weights is None and not self.masked
        return self.function in ("reduce_all", "norm_all") or (self.function == "ExactSum" and is_bare)


class Operand(NamedTuple):
    """A view whose elements come from a short palette, so that exact arithmetic has only to count them."""

    palette: torch.Tensor
    storage: torch.Tensor  # indices into the palette, and -1 where the view has no element
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    negated: bool = False
    conjugated: bool = False

    def codes(self):
        return self.storage.as_strided(self.shape, self.strides, self.offset)

    def values(self):
        """Return the palette as Python numbers, as the view shows it."""
        values = oracle.numbers(self.palette)
        values = [value.conjugate() for value in values] if self.conjugated else values
        return [-value for value in values] if self.negated else values

    def tensor(self, device):
        """Around and between the elements lie NaNs, or large integers."""
        dtype = self.palette.dtype
        poison = torch.tensor([math.nan if dtype.is_floating_point or dtype.is_complex else 99]).to(dtype)
        table = torch.cat([self.palette.view(torch.uint8), poison.view(torch.uint8)]).view(-1, dtype.itemsize)
        view = table[self.storage].view(dtype).to(device).as_strided(self.shape, self.strides, self.offset)
        view = view.conj() if self.conjugated else view
        return torch._neg_view(view) if self.negated else view


class Grouping(NamedTuple):
    labels: torch.Tensor
    size: int
    groups: torch.Tensor  # each row's, or -1
    step: int  # between the labels in memory
    rows: torch.Tensor | None = None
    rows_step: int = 1

    def on(self, kind, device):
        def spaced(index, dtype, step):
            return index.to(dtype).repeat_interleave(step).to(device)[::step]

        labels = spaced(self.labels, kind.labels, self.step)
        rows = kind.rows and spaced(self.rows, kind.rows, self.rows_step)
        if kind.by == "index":
            return Groups.from_index(labels, self.size, rows=rows)
        return Groups.from_offsets(labels, rows=rows)


class Case(NamedTuple):
    kind: Kind
    inputs: list[Operand]
    weights: Operand | None
    mask: Operand | None
    by: Grouping | None
    options: dict
    data: str
    out: str | None  # "plain", "strided" or "signed"
    mode: str  # "eager", "gradient", "dispatch", "compiled", or "dynamic": with symbolic sizes and numbers
    numbers: tuple  # that the expression reads

    @property
    def is_compiled(self):
        return self.mode in ("compiled", "dynamic")

    def with_numbers(self, numbers):
        options = self.options | {"transform": self.kind.expression.function(numbers)}
        return self._replace(options=options, numbers=numbers)

    def argument(self, inputs):
        """Return the first argument of the call."""
        is_list = Kind.is_list.fget(self.kind)  # torch 2.8 traces no property of a tuple with symbolic fields
        return inputs if is_list else tuple(inputs) if len(inputs) > 1 else inputs[0]

    def __str__(self):
        views = [
            (*operand[2:], operand.palette.dtype)
            for operand in (*self.inputs, self.weights, self.mask)
            if operand
        ]
        by = self.by and f"{self.by.size} groups by {self.kind.by} {self.by.labels}, rows {self.by.rows}"
        call = f"{self.kind.function} of {self.kind.expression} -> {self.kind.result}"
        return f"{call}, {self.options}, {self[-4:]}, on {views}, {by}"


def draw_kind(seed):
    rng = random.Random(f"kind {seed}")
    function = rng.choice(
        ["reduce"] * 8
        + ["mean"] * 4
        + ["norm", "norm", "reduce_all", "reduce_all", "norm_all", "ExactSum"]
        + STATISTICS
    )
    precision = "exact" if function == "ExactSum" else rng.choice(["high", "high", "fast", "exact", "exact"])
    precision = "high" if function in STATISTICS and precision == "exact" else precision
    options, weights, expression = {"precision": precision}, None, None
    masked = function not in ("reduce_all", "norm_all") and rng.random() < 0.35
    if function in ("reduce", "mean", "ExactSum"):
        weights = _draw_type(rng, real=True, narrow=precision == "exact") if rng.random() < 0.35 else None
        options["ignore_nan"] = rng.random() < 0.25
    if function in ("reduce", "mean", "reduce_all", "ExactSum"):
        if rng.random() < 0.27:
            inputs = rng.choice([1, 2, 2, 3, rng.randint(4, 8), 8]) if function in ("reduce", "mean") else 1
            expression = draw_expression(rng, inputs)
        else:
            options["transform"] = rng.choice([None, None, None, None, "abs", "square"])
    if function == "reduce":
        options["strategy"] = rng.choice(["auto"] * 5 + ["single_pass", "two_pass", "atomic", "atomic"])
    if function.startswith("norm"):
        options["ord"] = rng.choice([1, 2, 2])
    if function in ("reduce_all", "norm_all"):
        options["each"] = rng.random() < 0.4

    by = (
        rng.choice([None, None, None, "offsets", "index", "index"])
        if function in ("reduce", "mean", "norm", *STATISTICS)
        else None
    )
    if by and function == "reduce":
        options["strategy"] = "auto"

    real = (
        (function == "norm" and by)
        or function in ("ExactSum", *STATISTICS)
        or bool(expression or options.get("transform"))
        or options.get("ord") == 1
    )
    multiplies = weights is not None or options.get("transform") == "square" or options.get("ord") == 2
    inputs = expression.inputs if expression else 1
    dtypes = tuple(
        _draw_type(rng, real, multiplies and precision == "exact")
        for _ in range(max(inputs, rng.choice([1, 2])))
    )
    kind = Kind(
        function,
        dtypes,
        None,
        options,
        weights,
        masked,
        tuple(rng.random() < odds for odds in (0.15, 0.3, 0.15)),
        by,
        rng.choice([torch.int32, torch.int64]),
        expression,
    )
    if not kind.is_list:
        kind = kind._replace(dtypes=dtypes[:inputs])
    if by and not any(dtype.is_complex for dtype in kind.dtypes) and rng.random() < 0.55:
        kind = kind._replace(rows=rng.choice([torch.int32, torch.int64]))
    if expression and rng.random() < 0.5:  # a narrower result hides a term's last bit
        return kind._replace(result=torch.float64)
    return kind._replace(
        result=rng.choice(_results(kind)) if function == "ExactSum" or rng.random() < 0.45 else None
    )


def draw_case(kind, seed, most_elements):
    rng = random.Random(f"case {seed}")
    torch.manual_seed(seed)
    options = dict(kind.options)
    # Strategies differ only where blocks meet, and most shapes fit in one block.
    is_split = rng.random() < (0.1 if options.get("strategy", "auto") == "auto" else 0.6)
    by = None
    if kind.by:
        shapes = [shape := _draw_rows(rng, most_elements)]
        dim = 0 if rng.random() < 0.6 else rng.randrange(len(shape))
        most_rows = most_elements // max(math.prod(shape[:dim] + shape[dim + 1 :]), 1)
        by = _draw_grouping(rng, kind.by, shape[dim], most_rows)
        options["dim"] = rng.choice([dim, dim - len(shape), dim or None])
        count = shape[dim] // max(by.size, 1)
    elif kind.is_list:
        shapes = [_draw_shape(rng, most_elements // 4) for _ in range(rng.randint(len(kind.dtypes), 6))]
        count = sum(map(math.prod, shapes))
    elif kind.function == "ExactSum":
        shapes = [shape := _draw_shape(rng, most_elements)]
        options |= {"dim": None, "keepdim": False}
        count = math.prod(shape)
    else:
        shapes = [shape := (_draw_long_vector if is_split else _draw_shape)(rng, most_elements)]
        dims = (
            rng.sample(range(len(shape)), rng.randint(1, len(shape)))
            if shape and rng.random() < 0.75
            else None
        )
        dims = dims if options.get("strategy", "auto") == "auto" else None
        options |= {
            "dim": dims and [dim - len(shape) * rng.randint(0, 1) for dim in dims],
            "keepdim": rng.random() < 0.3,
        }
        count = math.prod(shape[dim] for dim in dims or range(len(shape)))
    if kind.function == "mean" and rng.random() < 0.5:
        options["empty"] = -7.0
    if kind.function in ("var", "std"):
        options["correction"] = rng.choice([1, 1, 0, 2, 2.5, -1])
    whole = shapes[0]
    if kind.rows:
        sources, rows = _draw_gather(rng, whole[dim], most_rows)
        shapes = [(*whole[:dim], sources, *whole[dim + 1 :])]
        by = by._replace(rows=rows, rows_step=rng.choice([1, 1, 2]))
    if len(kind.dtypes) > 1 and not kind.is_list:
        shapes = _draw_tuple(rng, shapes[0], len(kind.dtypes))

    hostile = ["cancelling", "cancelling", "ties", "whole range"] if options["precision"] == "exact" else []
    if kind.is_statistic:  # squares of a float64 would overflow
        fits = kind.function == "logsumexp" or kind.dtypes[0] is not torch.float64
        hostile = ["large mean", "outliers", "constant"] + ["whole range"] * fits
    data = rng.choice(["integers", "ordinary", "specials", *hostile])
    inputs = []
    for position, shape in enumerate(shapes):
        dtype = kind.dtypes[position % len(kind.dtypes)]
        signed = position % 3 == 0 and (dtype in oracle.FLOATS or dtype.is_complex)
        operand = _draw_operand(
            rng, shape, *_palette(rng, dtype, data, count, kind.result), 0.3 if is_split else 0.65
        )
        inputs.append(
            operand._replace(
                negated=signed and kind.signs[0], conjugated=dtype.is_complex and signed and kind.signs[1]
            )
        )
    weights = mask = None
    if kind.weights is not None:
        palette = _palette(rng, kind.weights, rng.choice([data, "integers"]), count, None)
        weights = _draw_operand(rng, _draw_broadcast(rng, whole), *palette)
        weights = weights._replace(negated=kind.signs[2] and kind.weights in oracle.FLOATS)
    if kind.masked:
        odds = torch.tensor([1.0, rng.choice([0.01, 1, 1, 30])])
        mask = _draw_operand(rng, _draw_broadcast(rng, whole), torch.tensor([False, True]), odds)

    gradient_odds = 70 if kind.is_statistic else 16  # a statistic's gradient has a pass of its own
    modes = {"eager": 70, "gradient": gradient_odds, "dispatch": 12, "compiled": 1, "dynamic": 1}
    mode = rng.choices([*modes], modes.values())[0]
    out = rng.choice([None, None, None, "plain", "plain", "strided", "strided", "signed"])
    out = None if kind.function == "ExactSum" else out
    case = Case(kind, inputs, weights, mask, by, options, data, out, mode, ())
    return case.with_numbers(draw_numbers(rng, kind.expression.numbers)) if kind.expression else case


def _draw_type(rng, real, narrow):
    while True:
        dtype = rng.choice(rng.choice([COMMON, oracle.DTYPES]))
        if not (real and dtype.is_complex) and not (narrow and dtype in (torch.float64, torch.complex128)):
            return dtype


def _results(kind):
    if kind.function == "ExactSum":
        return oracle.FLOATS
    if any(dtype.is_complex for dtype in kind.dtypes) and not kind.function.startswith("norm"):
        return oracle.COMPLEXES
    are_integers = {*kind.dtypes, kind.weights} <= {*oracle.INTEGERS, None}
    keeps_integers = kind.function.startswith("reduce") and are_integers and not kind.expression
    return oracle.FLOATS * 3 + oracle.COMPLEXES + (oracle.INTEGERS[1:] if keeps_integers else [])


def _draw_shape(rng, most_elements):
    """Return extents around the sizes of vectors, warps, batches and blocks."""
    shape, room = [], rng.choice([most_elements, most_elements, 4096])
    for _ in range(rng.choices(range(5), [1, 20, 35, 30, 14])[0]):
        near = rng.choice([length for length in TILE_LENGTHS if length <= room] or [1])
        extent = rng.choice(
            [near, near, near - 1, near + 1, rng.randint(1, near), rng.randint(1, min(near, 5))]
        )
        extent = 0 if rng.random() < 0.01 else max(extent, 1)
        shape.append(extent)
        room //= max(extent, 1)
    return tuple(rng.sample(shape, len(shape)))


def _draw_long_vector(rng, most_elements):
    near = rng.choice([2**power for power in range(11, most_elements.bit_length())])
    return (near + rng.choice([-1, 0, 1, rng.randint(2, 16), rng.randint(2, 16)]),)


def _draw_rows(rng, most_elements):
    """Return a shape that often has many rows, of a width that vectors divide."""
    if rng.random() < 0.4:
        return _draw_shape(rng, most_elements) or (1,)
    columns = rng.choice([(), (), (1,), (2,), (3,), (4,), (8,), (9,), (16,), (24,), (2, 8), (64,), (136,)])
    most = most_elements // math.prod(columns)
    return rng.choice([most, rng.randint(1, most), rng.randint(1, min(most, 300))]), *columns


def _draw_grouping(rng, by, rows, most_groups):
    size = min(rng.choice([1, 2, 5, 40, rows // 100, rows // 8, rows, 2 * rows]), most_groups)
    odds = (
        torch.rand(size + 2, dtype=torch.float64) ** rng.choice([0, 1, 8, 1000]) + 1e-30
    )  # the ends are for rows of no group
    odds[[0, -1]] *= rng.choice([1e-30, 1])
    if size and rng.random() < 0.3:
        odds[rng.randint(1, size)] = odds.sum()  # a hub
    slots = torch.multinomial(odds, rows, replacement=True) if rows else torch.zeros(0, dtype=torch.int64)
    slots = slots.sort().values if by == "offsets" or rng.random() < 0.2 else slots
    groups = (slots - 1).where(slots <= size, -1)
    if by == "offsets":
        labels = torch.bincount(slots, minlength=size + 2).cumsum(0)[:-1]
    else:
        labels = groups.where(groups >= 0, rng.choice([-1, -100, -(2**31)]))
    return Grouping(labels, size, groups, rng.choice([1, 1, 2]))


def _draw_gather(rng, count, most_sources):
    """Return how many rows the inputs have, and those that are read: some often, and some never."""
    sources = min(rng.choice([1, 2, 7, 40, count // 8, count, count, 2 * count]), most_sources)
    if not count:
        return sources, torch.zeros(0, dtype=torch.int64)
    odds = torch.rand(sources := max(sources, 1), dtype=torch.float64) ** rng.choice([0, 1, 8]) + 1e-30
    rows = torch.multinomial(odds, count, replacement=True)
    return sources, rows - sources * (torch.rand(count) < rng.choice([0, 0, 0.5, 1]))


def _draw_tuple(rng, shape, count):
    """Return shapes that broadcast to this one. It need not be among them."""
    whole_odds = rng.choice([0, 0.5, 0.5, 1])
    shapes = [_draw_broadcast(rng, shape, whole_odds) for _ in range(count)]
    for dim in range(-len(shape), 0):
        if not any(len(own) >= -dim and own[dim] == shape[dim] for own in shapes):
            own = shapes[position := rng.randrange(count)]
            own = [1] * (-dim - len(own)) + list(own)
            own[dim] = shape[dim]
            shapes[position] = tuple(own)
    return shapes


def _draw_broadcast(rng, shape, whole_odds=0.5):
    if rng.random() < whole_odds:
        return shape
    return tuple(
        rng.choice([extent, extent, 1]) for extent in shape[rng.choice([0, rng.randint(0, len(shape))]) :]
    )


def _draw_operand(rng, shape, palette, odds, dense_odds=0.65):
    order = (
        list(reversed(range(len(shape)))) if rng.random() < 0.7 else rng.sample(range(len(shape)), len(shape))
    )
    is_dense = rng.random() < dense_odds
    strides, reach = [0] * len(shape), 1
    for dim in order:
        strides[dim] = (
            reach if is_dense else rng.choice([reach, reach, reach + 1, reach + 8, 2 * reach, 0, 1])
        )
        reach = max(reach, strides[dim] * shape[dim])
    offset = 128 + rng.choice([0, 0, 0, 1, 2, 3, 8, 31])
    size = (
        offset + 128 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
    )
    storage = torch.full((size,), -1)
    used = torch.arange(size).as_strided(shape, strides, offset).flatten()
    if len(used):
        storage[used] = torch.multinomial(odds, len(used), replacement=True)
    return Operand(palette, storage, shape, tuple(strides), offset)


def _palette(rng, dtype, data, count, result):
    """Return values and their odds. Rare ones come about three times in an output's `count` terms."""
    real = dtype.to_real() if dtype.is_complex else dtype
    common, rare = oracle.random_values(12, real), torch.empty(0, dtype=real)
    if data == "integers":
        common = torch.tensor([1, 2, 3, 0, -1, -2] if dtype.is_signed else [1, 2, 3, 0]).to(real)
    elif data == "constant":
        common = common[:1]
    elif data in ("large mean", "outliers") and real != torch.bool:
        rare = common[:2] if data == "outliers" else rare
        common = _neighbours(common[-1:], 4)
    elif not real.is_floating_point:
        common = common if real == torch.bool else torch.cat([common, _extremes(real)])
    elif data == "whole range":
        common = oracle.random_bits(24, real)
    elif data == "specials":
        rare = torch.tensor(rng.sample([math.nan, math.nan, math.inf, -math.inf], 2)).to(real)
    elif data == "cancelling":
        large = oracle.random_bits(6, real).double().abs().max()
        rare = torch.stack([large, -large]).to(real)
    elif data == "ties":
        half, info = torch.finfo(result if result in oracle.FLOATS else real).eps / 2, torch.finfo(real)
        tiny = info.smallest_normal * info.eps
        common = torch.tensor([0, tiny, -tiny][: rng.choice([1, 3])], dtype=torch.float64).to(real)
        rare = torch.tensor([1, half, half], dtype=torch.float64).to(real)
    odds = torch.tensor([max(count - 3, 1) / len(common)] * len(common) + [3 / max(len(rare), 1)] * len(rare))
    palette = torch.cat([common.view(torch.uint8), rare.view(torch.uint8)]).view(real)
    return (torch.complex(palette, palette.roll(1)) if dtype.is_complex else palette), odds


def _neighbours(value, count):
    """Return values that differ only in their last bits."""
    codes = value.view(torch.uint8).repeat(count, 1)
    codes[:, 0] ^= torch.arange(count, dtype=torch.uint8)
    return codes.view(value.dtype).flatten()


def _extremes(dtype):
    return torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
