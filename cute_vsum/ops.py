"""The registered operators, through which autograd, torch.func, torch.compile and export see a sum.

Exported programs store the operators' names and schemas, so neither may change.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_vsum import checks, derivatives, eager, eager_all, routing
from cute_vsum.checks import Options

# Library.define costs a third of what torch.library.custom_op does on each call.
_library = torch.library.Library("cute_vsum", "DEF")
_library.define(
    "reduce(Tensor tensor, int[]? dim, bool keepdim, ScalarType dtype, str precision, str strategy, "
    "str? transform) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.define(
    "reduce_all(Tensor[] tensors, ScalarType dtype, str precision, str? transform) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_reduce_op = torch.ops.cute_vsum.reduce.default
_reduce_all_op = torch.ops.cute_vsum.reduce_all.default


def reduce(tensor: Tensor, options: Options) -> Tensor:
    """Sum with options that are checked and resolved."""
    # torch.compile cannot trace a Function with a jvp, and torch.func cannot see one inside an operator.
    total: Tensor = (
        _reduce_op(tensor, *options) if torch.compiler.is_compiling() else _Reduce.apply(tensor, options)
    )
    return total


def reduce_all(tensors: Sequence[Tensor], options: Options) -> Tensor:
    if torch.compiler.is_compiling():
        total: Tensor = _reduce_all_op(tensors, options.dtype, options.precision, options.transform)
    else:
        total = _ReduceAll.apply(options, *tensors)
    return total


class _Reduce(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, options: Options) -> Any:
        if not routing.is_watched() and routing.is_plain(tensor):
            return eager.reduce(tensor, None, options)
        with torch._C._AutoDispatchBelowAutograd():
            return _reduce_op(tensor, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Options], output: Tensor) -> None:
        derivatives.remember(ctx, inputs[:1], inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return derivatives.input_gradient(ctx, 0, ctx.saved_tensors, gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        term = derivatives.tangent_term(ctx, 0, ctx.saved_tensors, tangent)
        return reduce(term, ctx.options._replace(transform=None))


class _ReduceAll(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(options: Options, *tensors: Tensor) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return _reduce_all_op(tensors, options.dtype, options.precision, options.transform)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        derivatives.remember(ctx, inputs[1:], inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return None, *(
            derivatives.input_gradient(ctx, position, saved, gradient) if needed else None
            for position, needed in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        saved = ctx.saved_tensors
        terms = [
            derivatives.tangent_term(ctx, position, saved, tangent)
            for position, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return reduce_all(terms, ctx.options._replace(transform=None))


def _options(dim: Sequence[int] | None, *rest: Any) -> Options:
    return Options(None if dim is None else tuple(dim), *rest)


def _all_options(dtype: torch.dtype, precision: str, transform: str | None) -> Options:
    return Options(dtype=dtype, precision=precision, transform=transform)


def _reduce_kernel(tensor: Tensor, *options: Any) -> Tensor:
    return eager.reduce(tensor, None, _options(*options))


def _reduce_all_kernel(tensors: list[Tensor], *options: Any) -> Tensor:
    return eager_all.reduce_all(tensors, None, _all_options(*options))


def _reduce_autograd(tensor: Tensor, *options: Any) -> Any:
    return _Reduce.apply(tensor, _options(*options))


def _reduce_all_autograd(tensors: list[Tensor], *options: Any) -> Any:
    return _ReduceAll.apply(_all_options(*options), *tensors)


def _reduce_fake(tensor: Tensor, *options: Any) -> Tensor:
    request, shape = checks.check_reduce(tensor, None, _options(*options))
    return tensor.new_empty(shape, dtype=checks.DTYPES[request.result])


def _reduce_all_fake(tensors: list[Tensor], *options: Any) -> Tensor:
    result = checks.check_reduce_all(tensors, range(len(tensors)), None, _all_options(*options))
    return tensors[0].new_empty((), dtype=checks.DTYPES[result])


def _reduce_batched(
    info: Any, batch_dims: tuple[Any, ...], tensor: Tensor, *given: Any
) -> tuple[Tensor, int]:
    options = _options(*given)
    batch = tensor.movedim(batch_dims[0], 0)
    rank = batch.dim() - 1
    if rank == 0:
        return _reduce_op(batch[:, None], *options._replace(dim=(1,), keepdim=False, strategy="auto")), 0
    dims = tuple(dim % rank + 1 for dim in options.dim or range(rank))
    return _reduce_op(batch, *options._replace(dim=dims, strategy="auto")), 0


def _reduce_all_batched(info: Any, batch_dims: tuple[Any, ...], tensors: list[Tensor], *options: Any) -> Any:
    def sample(index: int) -> list[Tensor]:
        return [
            t if dim is None else t.select(dim, index) for t, dim in zip(tensors, batch_dims[0], strict=True)
        ]

    return torch.stack([_reduce_all_op(sample(index), *options) for index in range(info.batch_size)]), 0


def _register(name: str, kernel: Any, autograd: Any, fake: Any, batched: Any) -> None:
    for backend in ("CPU", "CUDA"):
        _library.impl(name, kernel, backend)
    for lazy_sign in ("Conjugate", "Negative"):  # or torch would resolve it in a copy
        _library.impl(name, torch.library.fallthrough_kernel, lazy_sign)
    _library.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"cute_vsum::{name}", fake, lib=_library)
    torch.library.register_vmap(f"cute_vsum::{name}", batched, lib=_library)


_register("reduce", _reduce_kernel, _reduce_autograd, _reduce_fake, _reduce_batched)
_register("reduce_all", _reduce_all_kernel, _reduce_all_autograd, _reduce_all_fake, _reduce_all_batched)
