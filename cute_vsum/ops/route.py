"""Sends a call straight to the runtime, or by way of an operator if something in torch needs to see it.

The dispatcher costs more than all the rest of a call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, is_grad_enabled

from cute_vsum import distributed
from cute_vsum.ops import autograd, jagged, operators
from cute_vsum.runtime import Prepared, checks, groups, lists, memory
from cute_vsum.runtime.call import find, prepare
from cute_vsum.runtime.lists import Convert
from cute_vsum.runtime.options import Given, Grouping, Options, options_of
from cute_vsum.support.torch_private import is_transformed, is_watched


def run(given: Given, operands: tuple[Tensor, ...], out: Tensor | None) -> Tensor:
    """Sum one input."""
    call = find(given, operands, out)
    if call is None:
        if jagged.is_jagged(operands[0]):
            return jagged.run(_run_groups, options_of(given), operands, out)
        options = _under_autocast(options_of(given), operands, out)
        if distributed.has_dtensor((*operands, out)):
            return distributed.run(options, operands, out)
        return _run(None if is_watched() else prepare(given, options, operands, out), options, operands, out)
    return _run(call, call.options, operands, out) if call.requires_grad else call.run(operands, out)[0]


def run_groups(given: Given, by: Grouping, operands: tuple[Tensor, ...], out: Tensor | None) -> Tensor:
    """Sum each group of one input's rows."""
    return _run_groups(options_of(given).grouped(by), operands, out)


def run_list(
    given: Options, tensors: Sequence[Tensor], out: Tensor | None, convert: Convert | None = None
) -> Tensor:
    """Sum a list. One that has run before needed no converting, and is spared the look at each tensor."""
    if call := lists.find(given, tensors, out):
        return _run(call, call.options, tensors, out)
    tensors = tensors if convert is None else convert(given, tensors)
    options = _under_autocast(given, tensors, out)
    if distributed.has_dtensor((*tensors, out)):
        return distributed.run_list(options, tensors, out)
    return _run(None if is_watched() else lists.prepare(given, options, tensors, out), options, tensors, out)


def _run_groups(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Tensor:
    options = _under_autocast(options, operands, out)
    call = None if is_watched() else groups.prepared(options, operands, out)
    if call is None and distributed.has_dtensor((*operands, options.by.labels, out)):
        return distributed.run(options, operands, out)
    return _run(call, options, operands, out)


def _run(call: Prepared | None, options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Tensor:
    if call is not None:
        if not (call.requires_grad and is_grad_enabled()):
            return call.run(operands, out)[0]
        if out is None:
            return autograd.record(call, operands)[0]
    return _through_operator(options, operands, out)


def _under_autocast(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Options:
    """CUDA autocast gives torch's sums and norms, though not its means, at least a float32 result."""
    has_type = out is not None or options.dtype is not None
    if has_type or options.sink == "mean" or not torch.is_autocast_enabled("cuda"):
        return options
    numbers = operands[:-1] if options.masked else operands
    if not all(
        isinstance(number, Tensor) and number.is_cuda and number.dtype in checks.NAMES for number in numbers
    ):
        return options
    if checks.promoted_type(numbers) not in (torch.float16, torch.bfloat16):
        return options
    return options.resolved(options.dim, torch.float32)


def _through_operator(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Tensor:
    options, shape = checks.resolve(options, operands, out)
    if out is None:
        return operators.call(options, operands)[0] if operands else torch.zeros(shape, dtype=options.dtype)
    checks.check_no_derivative([*operands, out])
    if not torch.compiler.is_compiling():
        _check_memory(options, operands, out)
    if not operands:
        return out.zero_()
    # A functional operator and a copy, because CUDA graphs skip operators that write their arguments.
    return out.copy_(operators.call(options, operands)[0].view(out.shape))


def _check_memory(options: Options, operands: Sequence[Tensor], out: Tensor) -> None:
    """Refuse what a direct call refuses, as far as the tensors are real."""
    if _is_real(out):
        memory.check_out(out)
        for name, operand in zip(checks.operand_names(options, len(operands)), operands, strict=True):
            if _is_real(operand):
                memory.check_disjoint(operand, out, name)
        if options.by is not None and _is_real(options.by.labels):
            memory.check_disjoint(options.by.labels, out, options.by.name)


def _is_real(tensor: Tensor) -> bool:
    return memory.are_plain([tensor]) and not tensor.is_meta and not is_transformed()
