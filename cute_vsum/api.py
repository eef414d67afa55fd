"""The public functions. Each sends a plain call straight to `eager`, and any other through `ops`."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cute_vsum import checks, eager, eager_all, ops
from cute_vsum.checks import DTYPES, Options, Precision, Strategy, Transform
from cute_vsum.routing import are_plain, is_plain, is_watched, may_repeat


def reduce(
    tensor: Tensor,
    out: Tensor | None = None,
    *,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    strategy: Strategy = "auto",
    transform: Transform | None = None,
) -> Tensor:
    """Sum `tensor`, on its device and the current stream, without waiting for the GPU.

    Args:
        tensor: A CUDA or CPU tensor of any strides.
        out: Where to write the result, which is then returned. One element for a total.
        dim: The dimension or dimensions to sum, as in `torch.sum`. All of them by default.
        keepdim: Keep the summed dimensions, with extent 1.
        dtype: The result type. By default that of `out`, or else the one `torch.sum` gives.
        precision: "high" accumulates in float64 and rounds once. "fast" accumulates in float32.
            "exact" gives the correctly rounded real-number sum, the same on every device.
        strategy: How the blocks of a total meet. All but "atomic" give the same bits on every run.
        transform: Sum absolute values or squares, taken after widening.
    """
    given = (tuple(dim) if type(dim) is list else dim, keepdim, dtype, precision, strategy, transform)
    if may_repeat(tensor) and (total := eager.repeat(tensor, out, given)) is not None:
        return total

    options = Options(*given)
    if dtype is None and out is None and torch.is_autocast_enabled("cuda"):
        options = options._replace(dtype=_autocast_result([tensor]))
    if not is_watched() and is_plain(tensor) and (out is None or is_plain(out)):
        return eager.reduce(tensor, out, options)

    request, _ = checks.check_reduce(tensor, out, options)
    _check_no_derivative([tensor], out)
    resolved = Options(request.dims, keepdim, DTYPES[request.result], precision, strategy, transform)
    return _write(ops.reduce(tensor, resolved), out)


def reduce_all(
    tensors: Iterable[Tensor],
    out: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    precision: Precision = "high",
    transform: Transform | None = None,
) -> Tensor:
    """Sum every element of many tensors on one device to one total, rounded once.

    The tensors may differ in shape, strides and type; the default result type is their promoted one.
    No tensors give zero. The other arguments are those of `reduce`.
    """
    if not isinstance(tensors, Iterable):
        raise TypeError(f"tensors must be an iterable of tensors, not {type(tensors).__name__}")
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if dtype is None and out is None and torch.is_autocast_enabled("cuda"):
        dtype = _autocast_result(tensors)
    options = Options(dtype=dtype, precision=precision, transform=transform)
    if tensors and not is_watched() and are_plain(tensors) and (out is None or is_plain(out)):
        return eager_all.reduce_all(tensors, out, options)

    dtype = DTYPES[checks.check_reduce_all(tensors, range(len(tensors)), out, options)]
    _check_no_derivative(tensors, out)
    if not tensors:
        return torch.zeros((), dtype=dtype) if out is None else out.zero_()
    resolved = Options(dtype=dtype, precision=precision, transform=transform)
    return _write(ops.reduce_all(tensors, resolved), out)


def _autocast_result(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """CUDA autocast gives torch.sum a float32 result for any narrower float."""
    if all(isinstance(t, Tensor) and t.is_cuda and not t.is_complex() for t in tensors):
        sizes = [tensor.element_size() for tensor in tensors if tensor.is_floating_point()]
        if sizes and max(sizes) <= 4:
            return torch.float32
    return None


def _check_no_derivative(tensors: Sequence[Tensor], out: Tensor | None) -> None:
    if out is None:
        return
    backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, out))
    forward = not torch.compiler.is_compiling() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in (*tensors, out)
    )
    if backward or forward:
        raise RuntimeError(
            "out= does not support automatic differentiation, and an argument requires grad; "
            "call without out=, or under torch.no_grad()"
        )


def _write(total: Tensor, out: Tensor | None) -> Tensor:
    # A functional operator and a copy, because CUDA graphs skip operators that write their arguments.
    return total if out is None else out.copy_(total.view(out.shape))
