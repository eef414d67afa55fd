"""The one operator of every sum. Exported programs store its name and its schema, so neither may change."""

from collections.abc import Sequence
from functools import lru_cache
from math import nan, prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_vsum import runtime
from cute_vsum.ir import NO_EXTRAS, Extras, Grouped, Reduction, factored, row_dim
from cute_vsum.ir.reduction import encode
from cute_vsum.runtime import Results
from cute_vsum.support.torch_private import PLAIN_TYPES, example_size, is_symbolic_number, is_transformed

# The tensors are the operands, the mapping's own and any initial value. The `scalars` are 0-d CPU tensors,
# and come before the `numbers`. It returns the result, then any auxiliaries.
SCHEMA = (
    "reduction(str reduction, Tensor[] tensors, Tensor[] scalars, float[] numbers, SymInt? size) -> Tensor[]"
)
# The same, for calls with scalars. The host reads those, so a CUDA graph would keep their old values.
# As an overload with the same signature, it would make torch abort at exit.
UNCAPTURED_SCHEMA = f"uncaptured_{SCHEMA}"
# For the compile backend, whose graphs are past differentiating: a new result, and an update of a target.
FINAL_SCHEMA = "reduction.final(str reduction, Tensor[] tensors, float[] numbers, SymInt? size) -> Tensor"
INTO_SCHEMA = (
    "reduction.into(str reduction, Tensor[] tensors, float[] numbers, SymInt size, Tensor(a!) target) -> ()"
)
SHARED_SORT_ROW_BYTES = 128  # the sum of shorter rows may do without a sort


def call(reduction: Reduction, tensors: Sequence[Tensor], extras: Extras = NO_EXTRAS) -> Results:
    """The reduction's result type must be settled."""
    mapping = reduction.mapping
    if isinstance(mapping, Grouped) and _may_share_sort(mapping, tensors[0]):
        tensors = *tensors, *torch.ops.cute_vsum.sort_index.default(tensors[-1], extras.size)
        reduction = reduction._replace(mapping=mapping._replace(is_sorted=True))
    scalars = _scalars_of(extras.numbers) if extras.numbers else []
    numbers = list(extras.numbers[len(scalars) :])
    # Torch 2.8 cannot save a NaN, so an absent number stands for that.
    if numbers and numbers[-1] != numbers[-1]:
        numbers = numbers[:-1]
    packet = torch.ops.cute_vsum.uncaptured_reduction if scalars else torch.ops.cute_vsum.reduction
    return tuple(packet.default(encode(reduction), list(tensors), scalars, numbers, extras.size))


def result(reduction: Reduction, tensors: Sequence[Tensor], extras: Extras, is_unwatched: bool) -> Tensor:
    """Spare the dispatcher a sum that nothing will trace or differentiate."""
    if is_unwatched:
        return runtime.run(reduction, tensors, None, with_floats(extras))[0]
    return call(reduction, tensors, extras)[0]


def extras_of(reduction: Reduction, scalars: list[Tensor], numbers: list[float], size: Any) -> Extras:
    """Undo what `call` does."""
    absent = _count_numbers(reduction) - len(scalars) - len(numbers)
    return Extras((*scalars, *numbers, *[nan] * absent), size)


def with_floats(extras: Extras) -> Extras:
    """Return what the runtime takes."""
    return extras._replace(numbers=tuple(map(float, extras.numbers))) if extras.numbers else extras


def _scalars_of(numbers: Sequence[Any]) -> list[Tensor]:
    """Return the first numbers as tensors, as far as any of them may change."""
    scalars = [own for own in numbers if isinstance(own, Tensor)]
    for place in range(len(scalars), len(numbers)):
        if is_symbolic_number(numbers[place]):
            from cute_vsum.ops.dynamo import as_scalar  # slow to import, unless torch traces

            scalars += [as_scalar(own) for own in numbers[len(scalars) : place + 1]]
    return scalars


@lru_cache(1024)
def _count_numbers(reduction: Reduction) -> int:
    return factored(reduction.term).numbers + reduction.epilogue.numbers


def _may_share_sort(mapping: Grouped, tensor: Tensor) -> bool:
    """A compiler can share a sort that is a node of its own. The traced example decides, with no guard."""
    if is_dynamo_compiling() or is_transformed():  # this comes again, from the operator's autograd kernel
        return False
    if (
        mapping.labels != "index"
        or mapping.negatives != "skipped"
        or mapping.is_sorted
        or type(tensor) in PLAIN_TYPES
    ):
        return False
    dim = row_dim(mapping.dims, tensor.dim())
    width = prod(example_size(extent) for other, extent in enumerate(tensor.shape) if other != dim)
    return width * tensor.element_size() >= SHARED_SORT_ROW_BYTES
