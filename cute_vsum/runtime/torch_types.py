"""Torch's dtypes, to and from the names of `ir.dtypes`."""

from collections.abc import Sequence
from typing import Final

import torch

from cute_vsum.ir import Reduction, dtypes

DTYPES: Final[dict[str, torch.dtype]] = {name: getattr(torch, name) for name in dtypes.TYPES}
NAMES: Final = {dtype: name for name, dtype in DTYPES.items()}
FLOATS: Final = frozenset((torch.float64, torch.float32, torch.float16, torch.bfloat16))
COMPLEX: Final = frozenset(dtype for dtype in NAMES if dtype.is_complex)
LABEL_TYPES: Final = (torch.int32, torch.int64)  # of offsets, or an index

# A table, because export would record a call of `promote_types` that torch.compile then cannot trace.
_SUMS = {own.default_result for own in dtypes.TYPES.values()}
_PROMOTED = {a: {b: NAMES[torch.promote_types(DTYPES[a], DTYPES[b])] for b in _SUMS} for a in _SUMS}


def result_name(dtype: object) -> str:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if NAMES.get(dtype) not in dtypes.RESULT_TYPES:
        raise TypeError(f"{dtype} cannot hold a sum; choose one of {', '.join(dtypes.RESULT_TYPES)}")
    return NAMES[dtype]


def result_dtype(reduction: Reduction) -> torch.dtype:
    """For a reduction that `resolve` has returned."""
    return DTYPES[str(reduction.result)]


def promoted_type(names: Sequence[str]) -> torch.dtype:
    promoted = "int64"
    for name in names:
        promoted = _PROMOTED[promoted][dtypes.TYPES[name].default_result]
    return DTYPES[promoted] if names else torch.get_default_dtype()
