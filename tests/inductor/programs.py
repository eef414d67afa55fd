"""Draws a program of gathers, pointwise steps, views, mutations and scatters, as source text."""

import random
import re

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Each extent is a pair, with one size for each of a program's two sets of inputs.
NODES, EDGES, ONE = (7, 11), (18, 30), (1, 1)
COLUMNS = [(), ((4, 4),), ((6, 10),), ((16, 16),), ((2, 2), (8, 8)), ((3, 3), (5, 5))] * 2 + [(ONE,)]
MOST_ELEMENTS = 20_000

PRODUCTS = ["{x} * {y}", "{y} * {x}"]
SMOOTH = [*PRODUCTS, "{x} + {y}", "{y} - {x}", "{x} * {x}", "-{x}", "{x} * 2 + 1"]
SMOOTH += ["{x}.add({y}, alpha=2)", "{x}.clone()", "{x}.double().mul({y}).to({x}.dtype)", "1 - {x} ** 2"]
KINKED = ["({x} + {y}).relu()", "{x}.abs()", "{x}.clamp(-1.5, 2.5) * 2", "torch.where({y} > 0, {x}, -{x})"]
KINKED += ["{x} * ({y} > 0)", "torch.maximum({x}, {y})", "{x}.masked_fill(({y} < 0) | ({x} > 1), 2)"]
CHANGES = ["{x}.mul_(2)", "{x}.add_({y})", "{x}.mul_({y})", "{x}.copy_({y})", "{x}[1:].neg_()", "{x}[0] = 1"]


class Program:
    """A step stays only if eager torch runs the program with it, forward and backward, on both sets."""

    def __init__(self, seed, dtype):
        self.lines, self.inputs, self.outputs, self.has_mean = [], {}, [], False
        self._rng, self._numbers, self._dtype = random.Random(seed), np.random.default_rng(seed), dtype
        self._trains, self._indices, self._values = self._rng.random() < 0.6, {}, [{}, {}]
        self._new_input((NODES, *self._rng.choice(COLUMNS)))
        self._values = [{name: sets[own] for name, sets in self.inputs.items()} for own in range(2)]
        others = [self._gather, self._pointwise, self._pointwise, self._view, self._mutate, self._mutate]
        for _ in range(self._rng.randint(2, 4)):
            self._dim = self._rng.choice([0, 0, 1])
            steps = [self._view] * (self._rng.random() < 0.3) + [self._gather] * (self._rng.random() < 0.8)
            between = self._rng.choice(
                [others, [self._product, self._pointwise, self._mutate], [self._product]]
            )
            steps += self._rng.choices(between, k=self._rng.choice([0, 1, 1, 1, 2, 3]))
            for step in (*steps, self._scatter, *self._rng.choices(others, k=self._rng.randint(0, 1))):
                any(self._takes(step) for _ in range(20))

    def __str__(self):
        notes = [
            f"# {name}: {own.dtype}, {[*own.shape]} or {[*other.shape]}, strides {own.stride()}"
            + ", requires grad" * own.requires_grad
            for name, (own, other) in self.inputs.items()
        ]
        body = [*notes, *self.lines, f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *body])

    def function(self):
        exec(str(self), scope := {"torch": torch, "F": F, "__name__": __name__})
        return scope["program"]

    def run(self, function, which, device="cpu"):
        """Return the outputs, the inputs as they were left, and the gradients through both."""
        leaves = {name: sets[which].to(device) for name, sets in self.inputs.items()}
        inputs = {name: leaf.clone() for name, leaf in leaves.items()}
        outputs = dict(zip(self.outputs, function(*inputs.values()), strict=True))
        ends = [own for own in (*outputs.values(), *inputs.values()) if own.requires_grad]
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        upstream = [(torch.arange(own.numel()).view(own.shape) * 2 % 5 - 2).to(own) for own in ends]
        gradients = torch.autograd.grad(ends, [*leaves.values()], upstream) if ends else ()
        return {"outputs": outputs, "inputs": inputs, "gradients": dict(zip(leaves, gradients, strict=True))}

    def _takes(self, step):
        before = {
            name: own.copy() if isinstance(own, (list, dict)) else own for name, own in vars(self).items()
        }
        try:
            step()
            self._values = [self._tried(which) for which in range(2)]
        except (RuntimeError, IndexError, OverflowError):
            vars(self).update(before)
            return False
        return True

    def _tried(self, which):
        values = {}

        def function(*inputs):
            values.update(zip(self.inputs, inputs, strict=True))
            exec("\n".join(self.lines), {"torch": torch, "F": F}, values)
            return [values[name] for name in self.outputs]

        with _Small(min(1 / torch.finfo(self._dtype).eps, 2**14)):
            self.run(function, which)
        return values

    def _shape(self, name):
        return tuple(zip(*(values[name].shape for values in self._values), strict=True))

    def _floats(self):
        return [name for name in self._values[0] if name[0] != "i"]

    def _recent(self):
        """Mostly the last result, so that chains form."""
        last = self.outputs[-1:] if self._rng.random() < 0.9 else []
        return self._rng.choice(last or self._floats())

    def _dim_of(self, name):
        """Mostly that of the last gather, so that a scatter can fuse it."""
        rank = len(self._shape(name))
        return self._dim if self._dim < rank and self._rng.random() < 0.85 else self._rng.choice(range(rank))

    def _assign(self, text, *used, letter="v"):
        """What nothing uses is returned, and some of the rest."""
        name = f"{letter}{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.outputs = [own for own in self.outputs if own not in used or self._rng.random() < 0.1] + [name]

    def _integers(self, shape, lows, highs, dtype):
        return [
            torch.tensor(self._numbers.integers(lows[own], highs[own], [pair[own] for pair in shape])).to(
                dtype
            )
            for own in range(2)
        ]

    def _new_input(self, shape):
        name, sets = f"x{len(self.inputs)}", self._integers(shape, (-2, -2), (3, 3), self._dtype)
        if len(shape) > 1 and self._rng.random() < 0.2:
            sets = [own.mT.contiguous().mT for own in sets]
        has_gradient = self._trains and self._rng.random() < 0.8
        self.inputs[name] = [own.requires_grad_(has_gradient) for own in sets]
        return name

    def _operand(self, shape, apart_from=None):
        """Eager torch leaves undefined what an update reads from its own target."""
        values = self._values[0]
        taken = apart_from and values[apart_from].untyped_storage()
        known = [own for own in self._floats() if self._shape(own) == shape]
        known = [own for own in known if values[own].untyped_storage() is not taken]
        return self._rng.choice(known) if known and self._rng.random() < 0.7 else self._new_input(shape)

    def _broadcast(self, shape, apart_from=None):
        rng = self._rng
        rows = tuple(extent if dim == self._dim else ONE for dim, extent in enumerate(shape))
        some = tuple(rng.choice([extent, ONE]) for extent in shape[rng.randint(0, len(shape)) :])
        return self._operand(rng.choice([shape, shape, rows, rows, some]), apart_from)

    def _index(self, shape, bound, may_wrap=False, may_be_narrow=True):
        """Most are used again, if they fit."""
        rng = self._rng
        if len(shape) == 2 and shape[1][0] == shape[1][1] and rng.random() < 0.3:
            vector = self._index(
                (tuple(own * shape[1][0] for own in shape[0]),), bound, may_wrap, may_be_narrow
            )
            return f"{vector}.view({shape[1][0]}, -1).t()"
        wraps, is_narrow = may_wrap and rng.random() < 0.4, may_be_narrow and rng.random() < 0.25
        if (key := (shape, bound, wraps, is_narrow)) not in self._indices or rng.random() < 0.2:
            name, is_pair = f"i{len(self.inputs)}", rng.random() < 0.4
            lows, dtype = [-own * wraps for own in bound], torch.int32 if is_narrow else torch.int64
            self.inputs[name] = self._integers(((2, 2),) * is_pair + shape, lows, bound, dtype)
            self._indices[key] = [f"{name}[0]", f"{name}[1]"] if is_pair else [name]
        index = rng.choice(self._indices[key])
        return rng.choice([index] * 8 + [f"({index} // 2)", f"{index}.long()"])

    def _spread_index(self, shape, dim, bound, like):
        """Return one for `gather` or `scatter`. It may be expanded, or leave out the end of a dimension."""
        rng, odds = self._rng, self._rng.choice([0, 0, 0, 0.5, 1])
        own = tuple(pair if at == dim or rng.random() < odds else ONE for at, pair in enumerate(shape))
        if odds:
            index = self._index(own, bound, may_be_narrow=False)
        else:
            ones = [-1 if at == dim else 1 for at in range(len(shape))]
            index = f"{self._index((shape[dim],), bound, may_be_narrow=False)}.view({ones})"
        sizes = ["-1" if at == dim else f"{like}.shape[{at}]" for at in range(len(shape))]
        may_be_short = dim or odds == 1  # eager torch on the CPU sums wrongly by a short index of whole rows
        return f"{index}.expand({', '.join(sizes)})" + "[..., 1:]" * (may_be_short and rng.random() < 0.2)

    def _gather(self):
        rng, x = self._rng, self._recent()
        shape, dim = self._shape(x), self._dim_of(x)
        count, before = rng.choice([EDGES] * 12 + [shape[dim], NODES] * 2 + [ONE]), ":, " * dim
        form = rng.choice(["index_select", "index", "index", "gather", "gather", "embedding", "several"])
        if form == "index_select":
            text = f"{x}.index_select({dim}, {self._index((count,), shape[dim])})"
        elif form == "index":
            lead = rng.choice([(count,)] * 4 + [(count, (2, 2))])
            text = f"{x}[{before}{self._index(lead, shape[dim], True)}]"
        elif form == "gather":
            index = self._spread_index((*shape[:dim], count, *shape[dim + 1 :]), dim, shape[dim], x)
            text = f"{x}.gather({dim - len(shape) * rng.randint(0, 1)}, {index})"
        elif form == "embedding" and len(shape) == 2:
            dim, padding = 0, rng.choice([None, None, 0, -1])
            text = f"F.embedding({self._index((count,), shape[0])}, {x}, padding_idx={padding})"
        else:
            dims = rng.sample(range(len(shape)), min(len(shape), 2))
            places = [self._index((count,), own, True) if at in dims else ":" for at, own in enumerate(shape)]
            text = f"{x}[{', '.join(places)}]"
        self._dim = dim
        self._assign(text, x)

    def _product(self):
        self._pointwise(PRODUCTS)

    def _pointwise(self, forms=None):
        """A mean is rounded, and a rounding could move a value across a kink."""
        x, form = self._recent(), self._rng.choice(forms or SMOOTH + KINKED * (not self.has_mean))
        y = "{y}" in form and self._broadcast(self._shape(x))
        self._assign(form.format(x=x, y=y), x, y)

    def _view(self):
        rng, x = self._rng, self._recent()
        dim, other, before = self._dim_of(x), self._dim_of(x) - 1, ":, " * self._dim_of(x)
        forms = [f"transpose({dim}, {other})"] * 3 + [
            f"unsqueeze({dim})",
            f"select({dim}, -1)",
            "flatten(-2)",
        ]
        forms += [f"unflatten({dim}, (2, -1))", f"reshape(-1, {x}.shape[0])", f"sum({dim}, keepdim=True)"]
        forms += [f"split([2, {x}.shape[{dim}] - 2], {dim})[{rng.randint(0, 1)}]", f"chunk(2, {dim})[1]"]
        forms = [f"{x}.{own}" for own in forms] + [f"{x}[{before}{own}]" for own in ("1:", ":-1", "::2")]
        expanded = [f"{x}.expand(2, *{x}.shape)", f"{x}.narrow({dim}, 0, 1).expand_as({x})"]
        text = rng.choice(forms + expanded)
        self._assign(text, x, letter="c" if text in expanded or x[0] == "c" else "v")

    def _writable(self, names):
        """Leave out what was expanded, whose name starts with a c.

        Plain Inductor's backward pass may fail, or be wrong, if an input is read and then changed.
        """
        values, used = self._values[0], re.findall(r"x\d+", " ".join(self.lines))
        read = [values[own].untyped_storage() for own in used if self._trains]
        names = [own for own in names if own not in values or values[own].untyped_storage() not in read]
        return self._rng.choice([own for own in names if own[0] != "c"])

    def _mutate(self):
        rng, indices = self._rng, [name for name in self.inputs if name[0] == "i"]
        if indices and not self._trains and rng.random() < 0.3:
            self.lines.append("{0}.copy_({0}.flip(-1))".format(rng.choice(indices)))
        else:
            x, form = self._writable(self._floats()[-4:] + self._floats()[:1]), rng.choice(CHANGES)
            self.lines.append(form.format(x=x, y="{y}" in form and self._broadcast(self._shape(x), x)))

    def _target(self, shape, source, is_in_place):
        """Return a tensor from before, or a constant one."""
        rng = self._rng
        if rng.random() < 0.5:
            target = self._operand(shape, source if is_in_place else None)
            return self._writable([target]) if is_in_place else target
        sizes = [self._size(extent) for extent in shape]
        fill = rng.choice(["new_zeros"] * 4 + ["new_ones"])
        return f"{source}.{fill}([{', '.join(sizes)}])"

    def _size(self, extent):
        names = [own for own in self._floats() if extent in self._shape(own)]
        if extent[0] == extent[1]:
            return str(extent[0])
        return f"{names[0]}.shape[{self._shape(names[0]).index(extent)}]"

    def _scatter(self):
        rng, x = self._rng, self._recent()
        shape, dim, is_in_place = self._shape(x), self._dim_of(x), self._rng.random() < 0.4
        count, bound = shape[dim], rng.choice([NODES] * 12 + [shape[dim], (3, 3)] * 2 + [ONE])
        form = rng.choice(
            ["index_add"] * 2 + ["scatter_add", "scatter_reduce", "index_put"] * 2 + ["several"]
        )
        bounds = [bound, rng.choice([NODES, (2, 2)])] if form == "several" else [bound]
        whole = [*shape[:dim], *bounds, *shape[dim + 1 :]]
        if form == "index_add":
            arguments = f"{dim}, {self._index((count,), bound)}, {x}, alpha={rng.choice([1, 1, 1, -2])}"
        elif form.startswith("scatter"):
            arguments = (
                f"{dim - len(shape) * rng.randint(0, 1)}, {self._spread_index(shape, dim, bound, x)}, {x}"
            )
            if form == "scatter_reduce":
                how = rng.choice(["sum", "mean"])
                arguments += f", {how!r}, include_self={rng.random() < 0.5}"
                self.has_mean |= how == "mean"
        else:
            # The method takes no None, so the dimensions before the last indexed one are all indexed.
            if len(shape) > 1 and rng.random() < 0.3:
                lead, rest = shape[:2], shape[2:]
            else:
                lead, rest = shape[:1], shape[1:]
            leads = [lead] + [rng.choice([lead, lead[-1:], (ONE,)]) for _ in bounds[1:]]
            indices = [self._index(own, extent, True) for own, extent in zip(leads, bounds, strict=True)]
            values = rng.choice([x] * 6 + [f"{x}[0]", f"{x}[..., :1]"])
            form, whole = "index_put", [*bounds, *rest]
            arguments = f"[{', '.join(indices)}], {values}, accumulate=True"
        target = self._target(tuple(whole), x, is_in_place)
        text = f"{target}.{form}{'_' * is_in_place}({arguments})"
        if target.isidentifier() and rng.random() < 0.4:  # Inductor would put off this read of the old values
            text = f"{target} * 2 - {text}"
        self._assign(text, x, target)


class _Small(TorchDispatchMode):
    """Refuses any value so large that sums of its like might be rounded, and any empty or large tensor."""

    def __init__(self, limit):
        super().__init__()
        self._limit = limit

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [own for own in tree_leaves(result) if isinstance(own, torch.Tensor)]
        for own in () if "empty" in function.__name__ else tensors:
            if not 0 < own.numel() <= MOST_ELEMENTS or own.double().abs().max() > self._limit:
                raise OverflowError
        return result
