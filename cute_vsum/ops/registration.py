"""Gives each operator its kernels: one for each thing that torch may want of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ops import autograd, batching
from cute_vsum.ops.operators import OPERATORS, SORT_INDEX, Operator
from cute_vsum.runtime import FORMS, checks, memory, sorting
from cute_vsum.runtime.call import Results
from cute_vsum.runtime.options import Options
from cute_vsum.runtime.recipe import problem_of

# Library.define costs a third of what torch.library.custom_op does on each call.
_library = torch.library.Library("cute_vsum", "DEF")


def register_operators() -> None:
    for name, operator in OPERATORS.items():
        _library.define(name + operator.schema, tags=torch.Tag.pt2_compliant_tag)
        for backend in ("CPU", "CUDA"):
            _library.impl(name, _kernel(operator, _run), backend)
        for lazy_sign in ("Conjugate", "Negative"):  # or torch would resolve it in a copy
            _library.impl(name, torch.library.fallthrough_kernel, lazy_sign)
        _library.impl(name, _kernel(operator, autograd.record_in_operator), "Autograd")
        full_name = f"cute_vsum::{name}"
        torch.library.register_fake(full_name, _kernel(operator, _run_fake), lib=_library)
        torch.library.register_vmap(full_name, partial(batching.run_batched, operator), lib=_library)
    _library.define(SORT_INDEX, tags=torch.Tag.pt2_compliant_tag)
    _library.impl("sort_index", _sort, "CompositeExplicitAutograd")
    torch.library.register_fake("cute_vsum::sort_index", _sort_fake, lib=_library)


def _kernel(operator: Operator, run: Callable[[Options, Sequence[Tensor]], Results]) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        return operator.returned(run(*operator.parse(*arguments)))

    return kernel


def _run(options: Options, operands: Sequence[Tensor]) -> Results:
    results: Results = FORMS[options.form].run(options, operands, None, options.has_divisors)
    return results


def _run_fake(options: Options, operands: Sequence[Tensor]) -> Results:
    options, shape = checks.resolve(options, operands, None)
    result = operands[0].new_empty(shape, dtype=options.dtype)
    if not options.has_divisors:
        return result, None
    divisor = problem_of(options, operands, checks.NAMES[result.dtype]).divisor
    return result, result.new_empty(shape, dtype=checks.DTYPES[divisor])


def _sort(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    memory.check_storage(index, "index")
    return sorting.sort(index, size)


def _sort_fake(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return index.new_empty(index.shape, dtype=torch.int64), index.new_empty(size + 1, dtype=torch.int32)
