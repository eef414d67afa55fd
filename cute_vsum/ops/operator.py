"""The one operator of every sum. Exported programs store its name and its schema, so neither may change."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_vsum.ir import NO_EXTRAS, Extras, Grouped, Reduction, row_dim
from cute_vsum.ir.reduction import encode
from cute_vsum.runtime import Results
from cute_vsum.support.torch_private import PLAIN_TYPES, example_size, is_transformed

# The tensors are the operands, the mapping's own and any initial value. It returns the result, then any
# auxiliaries.
SCHEMA = "reduction(str reduction, Tensor[] tensors, float[] numbers, SymInt? size) -> Tensor[]"
SHARED_SORT_ROW_BYTES = 128  # the sum of shorter rows may do without a sort


def call(reduction: Reduction, tensors: Sequence[Tensor], extras: Extras = NO_EXTRAS) -> Results:
    """The reduction's result type must be settled."""
    mapping = reduction.mapping
    if isinstance(mapping, Grouped) and _may_share_sort(mapping, tensors[0]):
        tensors = *tensors, *torch.ops.cute_vsum.sort_index.default(tensors[-1], extras.size)
        reduction = reduction._replace(mapping=mapping._replace(is_sorted=True))
    # Torch 2.8 cannot save a program with a NaN, so an absent number stands for that.
    numbers = [] if all([number != number for number in extras.numbers]) else list(extras.numbers)  # noqa: C419
    results = torch.ops.cute_vsum.reduction.default(encode(reduction), list(tensors), numbers, extras.size)
    return tuple(results)


def _may_share_sort(mapping: Grouped, tensor: Tensor) -> bool:
    """A compiler can share a sort that is a node of its own. The traced example decides, with no guard."""
    if is_dynamo_compiling() or is_transformed():  # this comes again, from the operator's autograd kernel
        return False
    if mapping.labels != "index" or mapping.is_sorted or type(tensor) in PLAIN_TYPES:
        return False
    dim = row_dim(mapping.dims, tensor.dim())
    width = prod(example_size(extent) for other, extent in enumerate(tensor.shape) if other != dim)
    return width * tensor.element_size() >= SHARED_SORT_ROW_BYTES
