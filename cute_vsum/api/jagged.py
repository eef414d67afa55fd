"""A jagged nested tensor's sum along its ragged dimension is that of its values, by its offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Along, Extras, Grouped, Reduction, resolved
from cute_vsum.runtime import checks
from cute_vsum.support.torch_private import ragged_dim


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_nested and tensor.layout == torch.jagged


def run(
    run_values: Callable[..., Tensor], reduction: Reduction, operands: Any, out: Tensor | None, extras: Extras
) -> Tensor:
    nested, mapping = operands[0], reduction.mapping
    assert isinstance(mapping, Along)
    ragged, offsets = ragged_dim(nested), nested.offsets()
    if resolved(mapping.dims, nested.dim()) != (ragged,):
        raise TypeError(
            f"tensor is nested, and can be summed only along its ragged dimension, dim={ragged}; "
            "for anything else use its .values()"
        )
    values = [_values_of(own, name, nested) for name, own in zip(reduction.operands, operands, strict=True)]
    dim, target = ragged - 1, None  # the values have no batch dimension
    if out is not None:
        checks.check_tensor(out, "out")
        checks.check_out_shape(out.shape, mapping.result_shape(nested.shape))
        target = (out.squeeze(ragged) if mapping.keepdim else out).movedim(0, dim)
    grouped = reduction.replaced(Grouped((dim,), "offsets"))
    extras = Extras(extras.numbers, offsets.numel() - 1)
    result = run_values(grouped, [*values, offsets], target, extras).movedim(dim, 0)
    return out if out is not None else result.unsqueeze(ragged) if mapping.keepdim else result


def _values_of(operand: Tensor, name: str, nested: Tensor) -> Tensor:
    if not is_jagged(operand):
        checks.check_tensor(operand, name)
        extents = (1,) * (nested.dim() - operand.dim()) + operand.shape
        if len(extents) > nested.dim() or extents[0] != 1 or extents[ragged_dim(nested)] != 1:
            raise ValueError(
                f"{name} is not nested, and differs along the input's batch or ragged dimension; "
                "make it a jagged tensor with the input's offsets"
            )
        return operand[0] if operand.dim() == nested.dim() else operand
    if operand.lengths() is not None:  # type: ignore[attr-defined]
        raise ValueError(f"{name} is a jagged tensor with holes; pass its .contiguous()")
    ragged = ragged_dim(nested)
    if operand.dim() != nested.dim() or operand.shape[ragged] != nested.shape[ragged]:
        raise ValueError(
            f"{name} has shape {tuple(operand.shape)} and the input {tuple(nested.shape)}; "
            "give it the input's offsets tensor and number of dimensions"
        )
    return operand.values()
