"""A jagged nested tensor's sum along its ragged dimension is that of its values, by its offsets."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cute_vsum.runtime import checks
from cute_vsum.runtime.options import Grouping, Options
from cute_vsum.support.torch_private import ragged_dim


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_nested and tensor.layout == torch.jagged


def run(
    run_groups: Callable[[Options, Sequence[Tensor], Tensor | None], Tensor],
    options: Options,
    operands: Sequence[Tensor],
    out: Tensor | None,
) -> Tensor:
    nested = operands[0]
    ragged = ragged_dim(nested)
    if checks.resolve_dims(options.dim, nested.dim()) != (ragged,):
        raise TypeError(
            f"tensor is nested, and can be summed only along its ragged dimension, dim={ragged}; "
            "for anything else use its .values()"
        )
    values = [
        _values_of(operand, name, nested)
        for name, operand in zip(checks.operand_names(options), operands, strict=True)
    ]
    dim = ragged - 1  # the values have no batch dimension
    grouped = options.resolved((dim,), options.dtype).grouped(Grouping(nested.offsets()))  # type: ignore[attr-defined]
    if out is None:
        result = run_groups(grouped, values, None).movedim(dim, 0)
        return result.unsqueeze(ragged) if options.keepdim else result
    checks.check_tensor(out, "out")
    checks.check_out_shape(out.shape, checks.result_shape(nested.shape, (ragged,), options.keepdim))
    run_groups(grouped, values, (out.squeeze(ragged) if options.keepdim else out).movedim(0, dim))
    return out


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
