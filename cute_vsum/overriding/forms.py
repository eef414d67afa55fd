"""Makes an operator's new-result, in-place and `out=` forms from one predicate and one implementation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.overriding.rules import INEXACT, Attempt, Reason, why_not_target


class Form(NamedTuple):
    """`rules` explains the predicate. The implementation takes an `Attempt`, then the same arguments."""

    why_not: Callable[..., Reason]
    run: Callable[..., Any]


def in_place(update: Form) -> Form:
    """An *update* changes its first tensor, and returns it."""

    def why_not(precision: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Reason:
        return update.why_not(precision, tensor, *args, **kwargs) or why_not_target(tensor, args)

    return Form(why_not, update.run)


def on_a_copy(update: Form) -> Form:
    def run(attempt: Attempt, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return update.run(attempt, tensor.clone(memory_format=torch.contiguous_format), *args, **kwargs)

    return Form(update.why_not, run)


def on_out(update: Form) -> Form:
    def why_not(precision: str, tensor: Tensor, *args: Any, out: Tensor, **kwargs: Any) -> Reason:
        storages = (each.untyped_storage() for each in (tensor, *args) if isinstance(each, Tensor))
        if out.shape != tensor.shape and out.untyped_storage() in storages:
            return "out may grow into an input"
        return why_not_out(precision, tensor, *args, out=out, **kwargs)

    def run(attempt: Attempt, tensor: Tensor, *args: Any, out: Tensor, **kwargs: Any) -> Any:
        if out is not tensor:  # torch's kernel would begin with the same copy, so this commits nothing
            _write(out, tensor if out.shape == tensor.shape else tensor.contiguous())
        return update.run(attempt, out, *args, **kwargs)

    why_not_out = _with_out(update.why_not, lambda tensor, **_: tensor.dtype)
    return Form(why_not, run)


def into_out(form: Form, result_type: Callable[..., torch.dtype]) -> Form:
    """`result_type` takes the first tensor, and the arguments that go by name."""

    def run(attempt: Attempt, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = form.run(attempt, *args, **kwargs)
        attempt.commit()
        return _write(out, result)

    return Form(_with_out(form.why_not, result_type), run)


def typed_by_out(form: Form, takes_integers: bool = True) -> Form:
    """As `into_out`, for an operator whose `dtype` is by default that of `out`."""
    typed = into_out(form, lambda _, dtype: dtype)

    def why_not(precision: str, tensor: Tensor, *args: Any, out: Tensor, dtype: Any = None) -> Reason:
        if not (takes_integers or dtype is not None or tensor.dtype in INEXACT):
            return "integers need a dtype"
        return typed.why_not(precision, tensor, *args, out=out, dtype=dtype or out.dtype)

    def run(attempt: Attempt, *args: Any, out: Tensor, dtype: Any = None) -> Any:
        return typed.run(attempt, *args, out=out, dtype=out.dtype)

    return Form(why_not, run)


def _with_out(
    why_not: Callable[..., Reason], result_type: Callable[..., torch.dtype]
) -> Callable[..., Reason]:
    def with_out(precision: str, tensor: Tensor, *args: Any, out: Tensor, **kwargs: Any) -> Reason:
        if reason := why_not(precision, tensor, *args, **kwargs):
            return reason
        if out.dtype != result_type(tensor, **kwargs) or out.device != tensor.device:
            return "out has another type or device"
        return why_not_target(out, args if out is tensor else (tensor, *args))

    return with_out


def _write(out: Tensor, values: Tensor) -> Tensor:
    if out.shape == values.shape:
        return out.copy_(values)
    return torch.alias_copy(values, out=out)  # which resizes by torch's rule, with torch's warning
