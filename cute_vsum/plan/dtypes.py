"""The types that can be summed, and what each is added into. Types go by their torch names."""

from typing import Final, NamedTuple


class Type(NamedTuple):
    kind: str  # "float", "complex", "signed" or "unsigned"
    size: int  # bytes
    scalar: str  # the type of one real component
    default_result: str


TYPES: Final = {
    "float64": Type("float", 8, "float64", "float64"),
    "float32": Type("float", 4, "float32", "float32"),
    "float16": Type("float", 2, "float16", "float16"),
    "bfloat16": Type("float", 2, "bfloat16", "bfloat16"),
    "float8_e4m3fn": Type("float", 1, "float8_e4m3fn", "float32"),
    "float8_e5m2": Type("float", 1, "float8_e5m2", "float32"),
    "complex64": Type("complex", 8, "float32", "complex64"),
    "complex128": Type("complex", 16, "float64", "complex128"),
    "bool": Type("unsigned", 1, "bool", "int64"),
    "uint8": Type("unsigned", 1, "uint8", "int64"),
    "int8": Type("signed", 1, "int8", "int64"),
    "int16": Type("signed", 2, "int16", "int64"),
    "int32": Type("signed", 4, "int32", "int64"),
    "int64": Type("signed", 8, "int64", "int64"),
}

RESULT_TYPES: Final = tuple(name for name in TYPES if name != "bool" and not name.startswith("float8"))

# Stands for a result type where the total is not rounded but added to an ExactSum's state.
STATE: Final = "state"

EXACT_ACCUMULATORS: Final = ("bins", "limbs")


def is_integer(name: str) -> bool:
    return name != STATE and TYPES[name].kind in ("signed", "unsigned")


def is_complex(name: str) -> bool:
    return name != STATE and TYPES[name].kind == "complex"


def widest(name: str) -> str:
    """Return the widest type of the same kind."""
    return "int64" if is_integer(name) else "complex128" if is_complex(name) else "float64"


def choose_accumulator(element: str, result: str, precision: str, transform: str | None, count: int) -> str:
    """Return what `count` real scalars of type `element` are added into."""
    size = TYPES[element].size
    squared = transform == "square"
    if not is_integer(element):
        if precision == "exact":
            return "bins" if size <= 4 and not squared else "limbs"
        return "float32" if precision == "fast" and size <= 4 else "float64"
    if is_integer(result):
        return "int64"
    # A float result must not see the wrap at 64 bits.
    if size == 8 and squared:
        return "float64"
    magnitude = 2 ** (8 * size - (TYPES[element].kind == "signed"))
    cannot_wrap = max(count, 1) * magnitude ** (2 if squared else 1) < 2**63
    return "int64" if cannot_wrap and result != STATE else "limbs"
