"""The value that describes a sum. It is what is cached, differentiated, sharded, exported and compiled."""

from ast import literal_eval
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple, get_args

from cute_vsum.ir.epilogues import EPILOGUES, ROOT, ROUND, Epilogue
from cute_vsum.ir.mappings import MAPPINGS, TOTAL, Listed, Mapping
from cute_vsum.ir.terms import INPUT, MAGNITUDE, NAMED_TRANSFORMS, Expression, factored

Precision = Literal["high", "fast", "exact"]
Strategy = Literal["auto", "single_pass", "two_pass", "atomic"]
PRECISIONS: Final = get_args(Precision)
STRATEGIES: Final = get_args(Strategy)
SQUARED_MAGNITUDE: Final = ("square", MAGNITUDE)
VERSION: Final = 1  # of what `encode` gives


class Reduction(NamedTuple):
    """It holds no tensor, size or run-time number. Types go by their names in `dtypes.TYPES`."""

    operands: tuple[str, ...] = ("tensor",)  # the names of the tensors that the term reads
    term: Expression = INPUT
    mapping: Mapping = TOTAL
    initial: bool = False  # each output starts from what it holds, and not from zero
    epilogue: Epilogue = ROUND
    precision: str = "high"
    strategy: str = "auto"
    result: str | None = None  # by default that of `out`, or else it follows from the operands' types
    default_float: str | None = None  # stands in for a default result that is an integer

    def replaced(self, mapping: Mapping | None = None, result: str | None = None) -> "Reduction":
        """`_replace`, in a form that torch 2.8 can trace."""
        operands, term, own_mapping, *middle, own_result, default_float = self
        fields: list[Any] = [own_mapping if mapping is None else mapping, *middle, result or own_result]
        return Reduction(operands, term, *fields, default_float)  # type: ignore[call-arg]

    def masked(self) -> "Reduction":
        """Return the same with one more operand: a mask."""
        term = ("where", self.term, len(self.operands))
        return self._replace(operands=(*self.operands, "where"), term=term)

    def gathered(self, dim: int, operands: tuple[int, ...], negatives: str = "wrapped") -> "Reduction":
        """Return the same with one more operand: an index, through which these are read."""
        names, term, *others = self
        return Reduction((*names, "rows"), ("gather", term, dim, len(names), negatives, operands), *others)  # type: ignore[arg-type]

    def names(self, count: int) -> list[str]:
        """Return what messages call a call's `count` tensors."""
        if isinstance(self.mapping, Listed):
            return [f"tensors[{position}]" for position in range(count)]
        return list(self.operands + self.mapping.tensors)


class Extras(NamedTuple):
    """What a call has beside its reduction and its tensors. A new value compiles nothing."""

    numbers: tuple[Any, ...] = ()  # floats: the term's, which in a graph may be tensors; then the epilogue's
    size: Any = None  # the groups, or the gathered rows: an int or a SymInt
    sorts: dict[Any, Any] | None = None  # where an index's sorts are kept from call to call
    # A sum by groups calls this once it has its kernels and its memory.
    before_write: Callable[[], object] = lambda: None


NO_EXTRAS: Final = Extras()


def describe(
    mapping: Mapping = TOTAL,
    *,
    value: Expression = INPUT,
    inputs: tuple[str, ...] = (),
    transform: str | None = None,
    weighted: bool = False,
    masked: bool = False,
    ignore_nan: bool = False,
    initial: bool = False,
    epilogue: Epilogue = ROUND,
    precision: str = "high",
    strategy: str = "auto",
    result: str | None = None,
    default_float: str | None = None,
) -> Reduction:
    """Return the sum of `transform(value)`. Its operands are the inputs, any weights and any mask."""
    precision = _chosen("precision", precision, PRECISIONS)
    strategy = _chosen("strategy", strategy, STRATEGIES)
    transform = _chosen("transform", transform, (None, *NAMED_TRANSFORMS), ", or a function")
    operands = inputs or ("tensor",) * factored(value).inputs
    term = value if transform is None else (transform, value)
    if weighted:
        term, operands = ("weighted", term, len(operands)), (*operands, "weights")
    if masked:
        term, operands = ("where", term, len(operands)), (*operands, "where")
    term = ("skip_nan", term) if ignore_nan else term
    return Reduction(operands, term, mapping, initial, epilogue, precision, strategy, result, default_float)


described = lru_cache(1024)(describe)  # for code that no compiler traces


def assembled(
    mapping: Mapping,
    value: Expression,
    weighted: bool,
    dim: int,
    through: tuple[int | None, ...],
    negatives: tuple[str, ...],
    precision: str,
    result: str,
) -> Reduction:
    """Return a plain sum of some inputs, any weights and masks, and then an index for each of `negatives`.

    `through` gives the number of the index that each of the former is read through, if any.
    """
    reduction = describe(mapping, value=value, weighted=weighted, precision=precision, result=result)
    while len(reduction.operands) < len(through):
        reduction = reduction.masked()
    for index, own in enumerate(negatives):
        reduction = reduction.gathered(dim, tuple(at for at, by in enumerate(through) if by == index), own)
    return reduction


def _chosen(name: str, option: Any, allowed: tuple[Any, ...], others: str = "") -> Any:
    """Return our own string: an equal one, such as an enum's member, would be encoded as something else."""
    if not (option is None or isinstance(option, str)) or option not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}{others}, not {option!r}")
    return allowed[allowed.index(option)]


def norm_of_order(order: float, precision: Any) -> tuple[Expression, Epilogue, Any]:
    """Return the value, epilogue and precision of the 1- or 2-norm. Squares would overflow a float32."""
    if order == 1:
        return MAGNITUDE, ROUND, precision
    return (
        SQUARED_MAGNITUDE,
        ROOT,
        "high" if isinstance(precision, str) and precision == "fast" else precision,
    )


def encode(reduction: Reduction) -> str:
    """Return the stored form of a reduction whose result is settled. docs/architecture.md documents it."""
    operands, term, mapping, initial, epilogue, precision, strategy, result, _ = reduction
    return f"{(VERSION, operands, term, (*mapping,), initial, epilogue.name, precision, strategy, result)}"


@lru_cache(1024)
def decode(text: str) -> Reduction:
    version, *fields = literal_eval(text)
    if version != VERSION:
        raise ValueError(
            f"this program stores a sum in format version {version}, and this cute_vsum reads up to "
            f"{VERSION}; upgrade cute_vsum"
        )
    operands, term, mapping, initial, epilogue, *options = fields
    return Reduction(operands, term, MAPPINGS[mapping[-1]](*mapping), initial, EPILOGUES[epilogue], *options)
