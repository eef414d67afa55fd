"""The 1- and 2-norms."""

from collections.abc import Iterable
from functools import partial
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum import sharding
from cute_vsum.api import magnitudes
from cute_vsum.api.arguments import Dims, as_list, listed, reduction_of
from cute_vsum.api.dispatch import run, run_one
from cute_vsum.api.groups import Groups
from cute_vsum.ir import Precision, norm_of_order


def norm(
    tensor: Tensor | Iterable[Tensor],
    out: Tensor | None = None,
    *,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    where: Tensor | None = None,
    by: Groups | None = None,
    each: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Return the vector norm of a tensor, or of an iterable of tensors taken as one vector.

    The root is taken before the rounding, so no square of a type of up to 32 bits overflows or vanishes.
    The gradient at zero is zero.

    Args:
        ord: 1 or 2. Complex input is allowed for 2.
        dim, keepdim, where, by: For one tensor, as in `reduce`.
        dtype: By default the input's real float type, or for integers torch's default one.
        precision: As in `reduce`, but squares are never accumulated in float32.
        each: Return a vector of each tensor's norm.
        group: Also take in the tensors of this process group's other ranks, which hold different ones or
            none. The default result is then at least float32.
    """
    if isinstance(ord, bool) or not isinstance(ord, (int, float, Real)) or (ord != 1 and ord != 2):
        raise ValueError(f"ord must be 1 or 2, not {ord!r}; torch.linalg.vector_norm has the others")
    if isinstance(out, (int, float, str)):
        raise TypeError(f"the second argument of norm is out, so give the order by name: ord={out!r}")
    (value, epilogue, own_precision), default = norm_of_order(ord, precision), torch.get_default_dtype()
    if isinstance(tensor, Tensor) and each is False and group is None:
        return run_one(
            tensor, out, dim, keepdim, where=where, by=by, value=value, epilogue=epilogue,
            precision=own_precision, dtype=dtype, default_float=default,
        )  # fmt: skip

    mapping = listed(each)
    reduction = reduction_of(mapping, dtype, default, value=value, epilogue=epilogue, precision=own_precision)
    if dim is not None or keepdim is not False or by is not None or where is not None:
        raise ValueError(
            "where, by, dim and keepdim are for one tensor, without each or group; call norm on every tensor"
        )
    if group is None:
        return run(reduction, as_list(tensor), out)
    own = sharding.listed_for(group, precision == "exact", partial(as_list, tensor))
    return sharding.run_across(group, reduction, own, out, magnitudes.as_real if ord == 2 else list)
