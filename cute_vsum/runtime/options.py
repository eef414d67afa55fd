"""What a call asks for, apart from its tensors."""

from dataclasses import dataclass
from math import nan
from operator import index as as_index
from typing import Any, Final, Literal, NamedTuple, get_args

import torch
from torch.compiler import is_dynamo_compiling

from cute_vsum.ir.terms import NORMS, TRANSFORMS

Precision = Literal["high", "fast", "exact"]
Strategy = Literal["auto", "single_pass", "two_pass", "atomic"]
Transform = Literal["abs", "square"]  # the keys of `ir.terms.TRANSFORMS`, for type checkers
PRECISIONS: Final = get_args(Precision)
STRATEGIES: Final = get_args(Strategy)
LIST_FORMS: Final = ("all", "each")
MAX_KNOWN: Final = 1024


class Sorted(NamedTuple):
    order: torch.Tensor  # int64: the rows, group by group
    offsets: torch.Tensor  # int32


@dataclass
class Grouping:
    """What a `Groups` holds. Torch 2.8 cannot trace the properties of a named tuple with a tensor."""

    labels: torch.Tensor  # offsets, or an index
    size: Any = None  # of an index: an int or a SymInt
    kept_sorts: dict[Any, Any] | None = None  # from call to call; `runtime.sorting` fills it
    traced_sort: Sorted | None = None  # from an earlier node of a graph
    negatives: str = "skipped"  # as in `plan.spec.KernelSpec`; only the override asks for another way

    @property
    def name(self) -> str:
        return "offsets" if self.size is None else "index"

    @property
    def groups(self) -> int:
        groups: int = self.labels.shape[0] - 1 if self.size is None else self.size
        return groups


class Options(NamedTuple):
    """The operands that go with them are the input, any weights and any mask; or a list of inputs."""

    dim: tuple[int, ...] | None = None
    keepdim: bool = False
    dtype: torch.dtype | None = None
    precision: str = "high"
    strategy: str = "auto"
    transform: str | None = None
    ignore_nan: bool = False
    weighted: bool = False
    masked: bool = False
    sink: str = "total"  # as in `ir.problem.Problem`
    empty: float | None = None  # the mean of nothing; None stands for NaN, which equals no key
    default_float: torch.dtype | None = None  # stands in for an integer result, in a mean or a norm
    form: str = "one"  # one input; its "groups"; "all" of a list to one result; or a result for "each"
    by: Any = None  # the `Grouping`. Options that have one are no key, so it stays the last field

    def resolved(self, dim: tuple[int, ...] | None, dtype: torch.dtype | None) -> "Options":
        """torch.compile cannot trace `_replace` or a slice of a named tuple in torch 2.8."""
        _, keepdim, _, *others = self
        return Options(dim, keepdim, dtype, *others)  # type: ignore[arg-type]

    def grouped(self, by: Grouping | None) -> "Options":
        """With no grouping, these are the options that a recipe is kept under."""
        dim, *others, _, _ = self
        return Options((0,) if dim is None else dim, *others, "groups", by)  # type: ignore[arg-type, call-arg]

    @property
    def empty_mean(self) -> float:
        return nan if self.empty is None else self.empty

    @property
    def is_bare(self) -> bool:
        """Whether this is the total of one input's elements as they are."""
        return (
            self.sink == "total"
            and self.form == "one"
            and not (self.transform or self.ignore_nan or self.weighted or self.masked)
        )

    @property
    def is_weighted_mean(self) -> bool:
        return self.weighted and self.sink == "mean"

    @property
    def has_divisors(self) -> bool:
        """Whether the gradient needs a by-product of the sum: a mean's divisors, or the unrounded roots."""
        return self.sink == "root" or (
            self.sink == "mean" and (self.weighted or self.masked or self.ignore_nan or self.form == "groups")
        )


# A user's values in the order of the fields, at least to `ignore_nan`, with `dim` from `dims_of`. A plain
# tuple, because making an `Options` would take a tenth of a call's time.
Given = tuple[Any, ...]

_known: dict[Given, Options] = {}


def dims_of(dim: Any) -> Any:
    """Return a `dim` that is safe as a key: a tensor can change, and True equals 1."""
    return dim if dim is None or type(dim) is int else _as_dims(dim)


def options_of(given: Given) -> Options:
    if is_dynamo_compiling() or type(given[1]) is not bool or type(given[6]) is not bool:
        return _checked(*given)
    try:
        return _known[given]
    except (KeyError, TypeError):  # the checks will name a value that cannot be hashed
        pass
    if len(_known) >= MAX_KNOWN:
        _known.clear()
    options = _known[given] = _checked(*given)
    return options


def list_options(
    dtype: torch.dtype | None,
    precision: str,
    transform: str | None,
    sink: str,
    each: bool,
    default_float: torch.dtype | None = None,
) -> Options:
    check_flag("each", each)
    form = "each" if each else "all"
    term = transform, False, False, False
    return options_of((None, False, dtype, precision, "auto", *term, sink, None, default_float, form))


def term_of_norm(ord: float, precision: str) -> tuple[str, str, Any]:
    """Return the transform, the sink, and the precision that is used."""
    transform, sink = NORMS[1] if ord == 1 else NORMS[2]
    is_too_narrow = isinstance(precision, str) and precision == "fast" and sink == "root"
    return transform, sink, "high" if is_too_narrow else precision


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _checked(dim: Any, *others: Any) -> Options:
    options = Options(None if dim is None else _as_dims(dim), *others)
    for name, value, allowed in (
        ("precision", options.precision, PRECISIONS),
        ("strategy", options.strategy, STRATEGIES),
        ("transform", options.transform, tuple(TRANSFORMS)),
    ):
        if not (value is None or isinstance(value, str)) or value not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    check_flag("keepdim", options.keepdim)
    check_flag("ignore_nan", options.ignore_nan)
    if not (options.dtype is None or isinstance(options.dtype, torch.dtype)):
        raise TypeError(f"dtype must be a torch.dtype, not {options.dtype!r}")
    return options


def _as_dims(dim: Any) -> tuple[int, ...]:
    dims = []
    for given in dim if isinstance(dim, (tuple, list)) else (dim,):
        if type(given) is not int and not _is_index(given):
            raise TypeError(f"dim must be an int or a tuple of ints, not {dim!r}")
        dims.append(as_index(given))
    return tuple(dims)


def _is_index(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        is_integer = not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
        return is_integer and value.numel() == 1
    return not isinstance(value, bool) and (isinstance(value, int) or hasattr(value, "__index__"))
