"""Runs one case, cold and then warm, and holds it to the reference."""

import contextlib
import math
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cute_vsum
from cute_vsum.device import workspace
from tests import caches, oracle
from tests.differential import gradients, reference
from tests.differential.cases import draw_case, draw_kind
from tests.plans import two_rounds

CANARY = 0x5A


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def run_kind(number, cases, device, most_elements=2**17):
    kind = draw_kind(number)
    for index in cases:
        case = draw_case(kind, number * 1000 + index, most_elements)
        try:
            with two_rounds() if index % 2 else contextlib.nullcontext():
                run_case(case, device)
        except Exception as error:
            error.add_note(f"kind {number}, case {index}: {case}")
            raise


def failure_of(kind, cases, device):
    """Return any as text, since the compiler's errors cannot be pickled."""
    try:
        run_kind(kind, cases, device)
    except Exception:
        return traceback.format_exc()
    return None


def run_case(case, device):
    operands, eager = _operands(case, device), case._replace(mode="eager")
    if any(case.kind.signs):  # what a call without those bits leaves cached must not serve this one
        unsigned = [operand._replace(negated=False, conjugated=False) for operand in case.inputs]
        caches.warm(_checked_call, eager, _operands(case._replace(inputs=unsigned), device), device)
    if case.numbers:  # nor must that of a call with other numbers
        caches.warm(_checked_call, eager.with_numbers([own + 1 for own in case.numbers]), operands, device)
    cold = _checked_call(case, operands, device)
    later = [_checked_call(eager, operands, device) for _ in range(caches.CALLS_TO_WARM)]
    is_atomic = case.options.get("strategy") == "atomic" and case.options["precision"] != "exact"
    # A compiled graph may copy its input, and the order of additions follows the layout.
    may_differ = is_atomic or (case.is_compiled and case.options["precision"] != "exact")
    for result in (cold, later[-1]) if may_differ else (cold,):
        reference.check(case, result)
    assert may_differ or {*map(_bits, later)} == {_bits(cold)}, "a later call gave other bits"
    is_portable = not (case.kind.expression and case.kind.expression.ulps)
    if case.options["precision"] == "exact" and device != "cpu" and is_portable:
        assert _bits(cold) == _bits(_checked_call(eager, _operands(case, "cpu"), "cpu"))
    if case.mode == "gradient" and gradients.can_check(case):
        gradients.check(case, lambda *own: _call(case, *own, *operands[2:], None), *operands[:2])
    assert not any(buffer.any() for buffer in workspace.buffers()), "the workspace was not left zero"


def _bits(result):
    """A NaN read through a negative bit may have either sign."""
    parts = torch.view_as_real(result) if result.is_complex() else result
    parts = parts.where(parts == parts, math.nan) if parts.is_floating_point() else parts
    return parts.flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _operands(case, device):
    weights, mask = (operand and operand.tensor(device) for operand in (case.weights, case.mask))
    return (
        [operand.tensor(device) for operand in case.inputs],
        weights,
        mask,
        case.by and case.by.on(case.kind, device),
    )


def _call(case, inputs, weights, mask, by, out):
    function, options = case.kind.function, case.options
    extras = {
        name: value
        for name, value in (("weights", weights), ("where", mask), ("by", by))
        if value is not None
    }
    if function == "ExactSum":
        total = cute_vsum.ExactSum(inputs[0].device)
        total.add(*inputs, transform=options["transform"], ignore_nan=options["ignore_nan"], **extras)
        return total.result(case.kind.result)
    call = getattr(cute_vsum, "norm" if function == "norm_all" else function)
    return call(case.argument(inputs), out, dtype=case.kind.result, **options, **extras)


def _checked_call(case, operands, device):
    shape, dtype = reference.result_shape(case), reference.result_type(case)
    out = canvas = None
    if case.out:
        step = 2 if case.out == "strided" else 1
        canvas = torch.full(
            ((step * math.prod(shape) + 6) * dtype.itemsize,), CANARY, dtype=torch.uint8, device=device
        )
        cells = canvas.view(dtype)[3:-3:step]
        out = (
            cells.view(shape[::-1]).permute(tuple(reversed(range(len(shape)))))
            if step == 2
            else cells.view(shape)
        )
        if case.out == "signed" and (dtype in oracle.FLOATS or dtype.is_complex) and not case.is_compiled:
            out = out.conj() if dtype.is_complex else torch._neg_view(out)

    call = _call
    if case.is_compiled:
        torch.compiler.reset()
        bare = case._replace(inputs=None, weights=None, mask=None, by=None)
        call = torch.compile(
            lambda _, *tensors: _call(bare, *tensors),
            backend="aot_eager",
            fullgraph=True,
            dynamic=case.mode == "dynamic",
        )
    with Watcher() if case.mode == "dispatch" else contextlib.nullcontext():
        result = call(None if call is not _call else case, *operands, out)

    assert (result.shape, result.dtype) == (shape, dtype)
    assert out is None or result is out
    result = result.resolve_conj().resolve_neg().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if canvas is not None:
        canvas.view(-1, dtype.itemsize)[3:-3:step] = CANARY
        assert (canvas == CANARY).all(), "a byte beside out was written"
    return result
