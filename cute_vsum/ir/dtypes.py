"""The types that can be summed. They go by their torch names."""

from typing import Final, NamedTuple


class Type(NamedTuple):
    """A scalar is a multiple of 2**lowest, at most 2**highest in size, with `bits` significant bits."""

    kind: str  # "float", "complex", "signed" or "unsigned"
    size: int  # bytes
    scalar: str  # the type of one real component
    default_result: str
    bits: int
    lowest: int
    highest: int


def _integer(name: str, kind: str, size: int) -> Type:
    bits = 1 if name == "bool" else 8 * size - (kind == "signed")
    return Type(kind, size, name, "int64", bits, 0, bits)


TYPES: Final = {
    "float64": Type("float", 8, "float64", "float64", 53, -1074, 1024),
    "float32": Type("float", 4, "float32", "float32", 24, -149, 128),
    "float16": Type("float", 2, "float16", "float16", 11, -24, 16),
    "bfloat16": Type("float", 2, "bfloat16", "bfloat16", 8, -133, 128),
    "float8_e4m3fn": Type("float", 1, "float8_e4m3fn", "float32", 4, -9, 9),
    "float8_e5m2": Type("float", 1, "float8_e5m2", "float32", 3, -16, 16),
    "complex64": Type("complex", 8, "float32", "complex64", 24, -149, 128),
    "complex128": Type("complex", 16, "float64", "complex128", 53, -1074, 1024),
    "bool": _integer("bool", "unsigned", 1),
    **{f"uint{8 * size}": _integer(f"uint{8 * size}", "unsigned", size) for size in (1, 2, 4, 8)},
    **{f"int{8 * size}": _integer(f"int{8 * size}", "signed", size) for size in (1, 2, 4, 8)},
}

RESULT_TYPES: Final = tuple(name for name in TYPES if name != "bool" and not name.startswith("float8"))


def is_integer(name: str) -> bool:
    return TYPES[name].kind in ("signed", "unsigned")


def is_complex(name: str) -> bool:
    return TYPES[name].kind == "complex"


def widest(name: str) -> str:
    """Return the widest type of the same kind."""
    return "int64" if is_integer(name) else "complex128" if is_complex(name) else "float64"
