"""What the public functions' arguments share."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from cute_vsum.runtime import checks

Dims = int | Sequence[int] | None


def operands_of(tensor: Tensor, weights: Tensor | None, where: Tensor | None) -> tuple[Tensor, ...]:
    if weights is None:
        return (tensor,) if where is None else (tensor, where)
    return (tensor, weights) if where is None else (tensor, weights, where)


def as_list(tensors: Tensor | Iterable[Tensor], name: str = "tensors") -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    is_foreign = not torch.compiler.is_dynamo_compiling() and hasattr(tensors, "__dlpack__")
    if is_foreign:  # another library's array, or an FX proxy: iterable, but not over tensors
        checks.check_tensor(tensors, name)
    if not isinstance(tensors, Iterable):
        raise TypeError(f"{name} must be an iterable of tensors, not {type(tensors).__name__}")
    return list(tensors)
