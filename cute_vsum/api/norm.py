"""The 1- and 2-norms."""

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum import distributed
from cute_vsum.api.arguments import Dims, as_list
from cute_vsum.api.groups import Groups, grouping_of
from cute_vsum.ops import route
from cute_vsum.runtime import checks
from cute_vsum.runtime.checks import COMPLEX
from cute_vsum.runtime.options import (
    Options,
    Precision,
    check_flag,
    dims_of,
    list_options,
    options_of,
    term_of_norm,
)


def norm(
    tensor: Tensor | Iterable[Tensor],
    out: Tensor | None = None,
    *,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    by: Groups | None = None,
    each: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Return the vector norm of a tensor, or of an iterable of tensors taken as one vector.

    The root is taken before the rounding, so no square of a type of up to 32 bits overflows or vanishes.
    The gradient at zero is zero.

    Args:
        ord: 1 or 2. Complex input is allowed for 2.
        dim, keepdim, by: For one tensor, as in `reduce`.
        dtype: By default the input's real float type, or for integers torch's default one.
        precision: As in `reduce`, but squares are never accumulated in float32.
        each: Return a vector of each tensor's norm.
        group: Also take in the tensors of this process group's other ranks, which hold different ones or
            none. The default result is then at least float32.
    """
    if isinstance(ord, bool) or not isinstance(ord, (int, float, Real)) or (ord != 1 and ord != 2):
        raise ValueError(f"ord must be 1 or 2, not {ord!r}; torch.linalg.vector_norm has the others")
    transform, sink, precision = term_of_norm(ord, precision)
    check_flag("each", each)
    default_float = torch.get_default_dtype()
    if isinstance(tensor, Tensor) and not each and group is None:
        term = transform, False, False, False
        given = dims_of(dim), keepdim, dtype, precision, "auto", *term, sink, None, default_float
        if by is not None:
            return route.run_groups(given, grouping_of(by), (tensor,), out)
        if tensor.dtype in COMPLEX:
            return _complex_norm(options_of(given), tensor, out)
        return route.run(given, (tensor,), out)

    if dim is not None or keepdim is not False or by is not None:
        raise ValueError(
            "by, dim and keepdim are for one tensor, without each or group; call norm on every tensor"
        )
    options = list_options(dtype, precision, transform, sink, each, default_float)
    if group is not None:
        own = distributed.listed_for(group, precision == "exact", partial(as_list, tensor))
        return distributed.run_across(group, options, own, out, all_as_real)
    return route.run_list(options, as_list(tensor), out, all_as_real)


def all_as_real(options: Options, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [
        _as_real(item, options.sink, f"tensors[{position}]")
        if isinstance(item, Tensor) and item.dtype in COMPLEX
        else item
        for position, item in enumerate(tensors)
    ]


def _complex_norm(options: Options, tensor: Tensor, out: Tensor | None) -> Tensor:
    parts = _as_real(tensor, options.sink, "tensor")
    options = options.resolved(checks.with_parts(options.dim, tensor.dim()), options.dtype)
    if out is None:
        result = route.run(options, (parts,), None)
        return result.squeeze(-1) if options.keepdim else result
    checks.check_tensor(out, "out")
    checks.check_out_shape(out.shape, checks.result_shape(tensor.shape, options.dim, options.keepdim))
    target = out
    if options.keepdim:
        target = out[..., None] if tensor.dim() else out.view(1)
    route.run(options, (parts,), target)
    return out


def _as_real(tensor: Tensor, sink: str, name: str) -> Tensor:
    checks.check_tensor(tensor, name)
    if sink != "root":
        raise ValueError(f"{name} is {tensor.dtype}, and ord=1 takes real types only; pass its .abs()")
    if distributed.is_dtensor(tensor):
        return distributed.view_as_real(tensor)
    if torch.compiler.is_dynamo_compiling():  # it cannot ask for a lazy sign
        return torch.view_as_real(tensor.resolve_conj())
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)  # no sign changes a norm
