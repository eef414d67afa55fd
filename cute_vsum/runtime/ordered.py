"""The ordered sum, which has the bits of gradient accumulation. Its callers own its tensors."""

import torch
from torch import Tensor

from cute_vsum import launcher
from cute_vsum.ir import Problem
from cute_vsum.plan.arguments import OrderedSizes
from cute_vsum.runtime.torch_types import NAMES


def add_in_order(out: Tensor, first: Tensor, rows: Tensor, divisor: int) -> None:
    """Write `(first + rows[0] / divisor) + rows[1] / divisor` and so on, rounding each sum to `out`'s type.

    `out`, which may be `first`, is a contiguous float vector like that. The division is a product with
    the rounded reciprocal, as torch's is on a GPU.
    """
    if torch.promote_types(rows.dtype, out.dtype) != out.dtype or rows.stride(1) != 1:
        rows = rows.to(out.dtype).contiguous()
    if not out.is_cuda:
        real = torch.promote_types(out.dtype, torch.float32)
        out.copy_(first)
        for row in rows:
            out.add_(row.to(real) * (1 / divisor))
    elif elements := out.numel():
        problem = Problem((NAMES[rows.dtype],), result=NAMES[out.dtype])
        sizes = OrderedSizes(first.data_ptr(), len(rows), rows.stride(0), elements, divisor)
        launcher.add_in_order(problem, rows.data_ptr(), out.data_ptr(), sizes, out.get_device())
