"""Every private torch name that the package uses. Check them against each new torch release.

Most have public forms, which cost several times as much on a path that counts nanoseconds.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from operator import index as as_index
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_guards: Any = torch._C._dynamo.guards

Function = TypeVar("Function", bound=Callable[..., Any])

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_HIDDEN_KEYS = (torch.DispatchKey.Negative, torch.DispatchKey.Conjugate, torch.DispatchKey.ZeroTensor)

bump_versions: Callable[[tuple[Tensor, ...]], None] = torch._C._increment_version
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
version_of: Callable[[Tensor], int] = attrgetter("_version")
is_transformed: Callable[[], bool] = _are_functorch_transforms_active
# Lets a `SingleLevelFunction` record on one torch.func level alone, as a built-in operator's kernel does.
single_level_functions = enable_single_level_autograd_function
without_transforms = torch._C._DisableFuncTorch
below_autograd = torch._C._AutoDispatchBelowAutograd
forward_mode = forward_ad._set_fwd_grad_enabled
is_forward_mode_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
foreach_norm = torch._foreach_norm
foreach_abs = torch._foreach_abs
foreach_mul_: Callable[..., object] = torch._foreach_mul_
dtensor_kind = attrgetter("_spec.mesh", "_spec.placements", "_local_tensor.device", "_local_tensor.dtype")
dtensor_local = attrgetter("_local_tensor")
# Their public forms refuse a tensor that is not coalesced.
sparse_indices, sparse_values = Tensor._indices, Tensor._values

# For the override. Every form of `index_put`, and the backward of indexing, ends in the second operator.
FOREACH_NORM = "_foreach_norm.Scalar"
INDEX_PUT = "_index_put_impl_"
unregister: Callable[[torch.library.Library], None] = torch.library.Library._destroy
share_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
without_torch_function = torch._C.DisableTorchFunction

# For the benchmark.
sleep = torch.cuda._sleep

# A CPU build has none of these, and never calls them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
empty_on_current_device: Any = _guards._empty_strided_cuda


def is_traced() -> bool:
    """Test for the watchers that a `matcher` may not notice: the rest add to this thread's dispatch keys."""
    return is_dynamo_compiling() or forward_ad._current_level >= 0 or _len_torch_dispatch_stack() > 0


def is_watched() -> bool:
    """Tell whether something in torch needs to see the operations that run."""
    return (
        is_traced()
        or _are_functorch_transforms_active()
        or _is_tracing()
        # Export's modes are on a stack of their own, and always come with a function mode.
        or (
            _is_torch_function_mode_enabled()
            and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
        )
    )


def is_recorded() -> bool:
    """Tell whether operations are being faked, or recorded for a replay."""
    keys = torch._C._TorchDispatchModeKey
    return (
        _is_tracing()
        or any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))
        or torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
    )


def matcher(tensors: Sequence[Tensor], any_shape: bool) -> Callable[..., bool] | None:
    """Return torch.compile's test for distinct tensors like these; or None while it is watched or blind.

    It compares dispatch keys as this thread sees them, and inside a dispatch mode those hide the lazy
    signs. So every test also looks at a tensor that has both, and fails if they do not show. A strided
    nested tensor makes it abort the process.
    """
    if is_watched() or any(map(torch._C._dispatch_tls_is_dispatch_key_excluded, _HIDDEN_KEYS)):
        return None
    tensors = [_tensor_with_both_signs(), *tensors]
    free = [[None] * tensor.dim() for tensor in tensors] if any_shape else None
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free)
    return partial(guards.check, tensors[0])


@cache
def _tensor_with_both_signs() -> Tensor:
    with torch.inference_mode(False):
        return torch._neg_view(torch.empty((), dtype=torch.complex64, device="cpu").conj())


def primal_of(tensor: Tensor) -> Tensor:
    """Forward mode has one level. A compiled graph enters it without telling `forward_ad`."""
    return torch._unpack_dual(tensor, 0)[0]


def has_tangent(tensor: Tensor) -> bool:
    return torch._unpack_dual(tensor, 0)[1] is not None


def may_be_dual(tensor: Tensor) -> bool:
    """A batched tensor cannot be asked."""
    return forward_ad._current_level >= 0 and (
        torch._C._functorch.is_batchedtensor(tensor) or has_tangent(tensor)
    )


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An autograd function whose `apply` does nothing to ready it for torch.func."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def hidden_from_dynamo(function: Function) -> Function:
    """Keep torch.compile out of a function and all that it calls, with no wrapper and no slow import."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def ragged_dim(nested: Any) -> int:
    return as_index(nested._ragged_idx)  # which dynamo may have made symbolic


def example_size(size: Any) -> int:
    """Return a size's value in the example that is traced, or 1 if it depends on data. It adds no guard."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return 1 if value is None else int(value)


def may_hold(condition: Any) -> bool:
    """Decide a condition on sizes. One that depends on a traced tensor's data counts as true."""
    if not _is_symbolic(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow to import, unless torch traces

    return guard_or_true(condition)


def must_hold(condition: Any) -> bool:
    """As `may_hold`, and a traced graph then relies on the condition and asserts it."""
    holds = may_hold(condition)
    if holds and _is_symbolic(condition):
        torch._check(condition)
    return holds


def _is_symbolic(condition: Any) -> bool:
    return is_dynamo_compiling() or isinstance(condition, torch.SymBool)
