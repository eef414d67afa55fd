"""The squared magnitudes of complex numbers are the squares of their parts, so a real view is summed."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_vsum import sharding
from cute_vsum.ir import Along, Grouped, Reduction, resolved
from cute_vsum.ir.reduction import SQUARED_MAGNITUDE
from cute_vsum.runtime import checks
from cute_vsum.runtime.torch_types import COMPLEX
from cute_vsum.support import Tensors

MASKED = ("where", SQUARED_MAGNITUDE, 1)


def are_complex(reduction: Reduction, tensors: Tensors) -> bool:
    if reduction.term not in (SQUARED_MAGNITUDE, MASKED) or isinstance(reduction.mapping, Grouped):
        return False
    inputs = tensors[:1] if isinstance(reduction.mapping, Along) else tensors
    return any([_is_complex(tensor) for tensor in inputs])  # noqa: C419 (dynamo cannot trace a generator here)


def run(
    run_real: Callable[..., Tensor], reduction: Reduction, tensors: Tensors, out: Tensor | None
) -> Tensor:
    mapping, parts = reduction.mapping, as_real(tensors)
    if not isinstance(mapping, Along):
        return run_real(reduction, parts, out)
    shape = tensors[0].shape
    if len(tensors) > 1:  # a mask, which must fit the numbers and then serves both their parts
        checks.check_tensor(tensors[1], "where")
        checks.check_shapes(reduction, tensors, None, None)
        parts[1] = tensors[1][..., None]
    dims = resolved(mapping.dims, len(shape))
    reduction = reduction.replaced(Along(None if dims is None else (*dims, len(shape)), mapping.keepdim))
    if out is None:
        result = run_real(reduction, parts, None)
        return result.squeeze(-1) if mapping.keepdim else result
    checks.check_tensor(out, "out")
    checks.check_out_shape(out.shape, mapping.result_shape(shape))
    run_real(reduction, parts, (out[..., None] if shape else out.view(1)) if mapping.keepdim else out)
    return out


def as_real(tensors: Tensors) -> list[Tensor]:
    return [_parts_of(tensor) if _is_complex(tensor) else tensor for tensor in tensors]


def _is_complex(tensor: object) -> bool:
    """What cannot be summed at all is left to the usual checks."""
    is_strided = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and tensor.dtype in COMPLEX  # type: ignore[attr-defined]


def _parts_of(tensor: Tensor) -> Tensor:
    if sharding.is_dtensor(tensor):
        return sharding.view_as_real(tensor)
    if torch.compiler.is_dynamo_compiling():  # it cannot ask for the conjugate bit
        return torch.view_as_real(tensor.resolve_conj())
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)  # no sign changes a magnitude
