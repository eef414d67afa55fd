"""Every private torch name that the package uses, but for those in `torch_wrappers` and `ops.dynamo`.

One that a release of torch drops never costs the import or a plain sum. It has a slower stand-in, or else
the feature that needs it raises an error which names it.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from operator import index as as_index
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_SYMBOLIC_NUMBERS = torch.SymInt, torch.SymFloat

missing: set[str] = set()


def _find(name: str, stand_in: Any = None) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        missing.add(name)
        return partial(_refuse, name) if stand_in is None else stand_in


def _refuse(name: str, *_: object) -> NoReturn:
    raise RuntimeError(
        f"this call of cute_vsum needs torch.{name}, which torch {torch.__version__} does not have; "
        "upgrade cute_vsum, or install an earlier torch"
    )


def _require(*names: str) -> None:
    for name in missing.intersection(names):
        _refuse(name)


def _always(*_: object) -> bool:
    return True


# These have public forms, which cost several times as much on a path that counts nanoseconds.
bump_versions = _find("_C._increment_version", torch.autograd.graph.increment_version)
current_device = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_current_device = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
storage_address: Callable[[Tensor], int] = _find(
    "_C._data_address", lambda tensor: tensor.data_ptr() and tensor.untyped_storage().data_ptr()
)
foreach_abs = _find("_foreach_abs", lambda tensors: [tensor.abs() for tensor in tensors])
foreach_mul_ = _find("_foreach_mul_", lambda tensors, factor: [tensor.mul_(factor) for tensor in tensors])

# A watcher that cannot be asked counts as present, which sends every call through the operator.
is_transformed: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _always)
_has_function_modes = _find("_C._is_torch_function_mode_enabled", _always)
_is_tracing = _find("_C._is_tracing", _always)
_dispatch_modes = _find("_C._len_torch_dispatch_stack", _always)
_is_included = _find("_C._dispatch_tls_is_dispatch_key_included", _always)
_is_excluded = _find("_C._dispatch_tls_is_dispatch_key_excluded", _always)
_forward_ad: Any = torch.autograd.forward_ad
if _find("autograd.forward_ad._current_level", _always) is _always:
    _forward_ad = SimpleNamespace(_current_level=0)

# Autograd, as an operator's own kernel sees it.
_SINGLE_LEVEL_FUNCTION = "autograd.function._SingleLevelFunction"
_allow_single_level = _find("_functorch.utils.enable_single_level_autograd_function")
_disable_transforms = _find("_C._DisableFuncTorch")
_is_batched = _find("_C._functorch.is_batchedtensor")
below_autograd = _find("_C._AutoDispatchBelowAutograd")
forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled")
is_forward_mode_enabled = _find("_C._is_fwd_grad_enabled")

_TENSOR_GUARDS, _NEGATIVE_VIEW = "_C._dynamo.guards.TensorGuards", "_neg_view"
_tensor_guards, _negative_view = _find(_TENSOR_GUARDS), _find(_NEGATIVE_VIEW)
_MODE_KEYS = "_C._TorchDispatchModeKey"
_mode_keys, _dispatch_mode = _find(_MODE_KEYS), _find("_C._get_dispatch_mode")
_assume = _find("_check")

is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor")
# Their public forms refuse a tensor that is not coalesced.
sparse_indices, sparse_values = _find("Tensor._indices"), _find("Tensor._values")

# For the override. Every form of `index_put`, and the backward of indexing, ends in the second operator.
FOREACH_NORM = "_foreach_norm.Scalar"
INDEX_PUT = "_index_put_impl_"
POOL_BACKWARD, BAGS_BACKWARD = "_adaptive_avg_pool2d_backward", "_embedding_bag_dense_backward"
ANY_BAGS_BACKWARD = "_embedding_bag_backward"
UNSAFE_INDEX, UNSAFE_PUT = "_unsafe_index", "_unsafe_index_put"
MASKED_PUT = "_unsafe_masked_index_put_accumulate"
SPECTRAL_NORM_BUFFERS = frozenset(("_u", "weight_u"))
ANTIALIASED = "_upsample_{}2d_aa"
memory_format_of: Callable[[Tensor], torch.memory_format] = _find("_prims_common.suggest_memory_format")
_OVERRIDE = "library.Library._destroy", "_C.DisableTorchFunction"
unregister, without_torch_function = map(_find, _OVERRIDE)
check_override = partial(_require, *_OVERRIDE)

DYNAMO = "torch._dynamo"  # the module, which is slow to import
# What torch.compile takes "inductor" for. It checks a mode and options, and applies them.
inductor_backend = _find("_TorchCompileInductorWrapper")

tree_leaves, tree_map_only = (_find(f"utils._pytree.{name}") for name in ("tree_leaves", "tree_map_only"))
tensors_in: Callable[[Any], Iterable[Tensor]] = _find("nn.parallel.distributed._find_tensors")
schema_of: Callable[[Any], Any] = attrgetter("_schema")

# For the audit.
INDUCTOR_CALLER = "/_inductor/output_code.py"  # the file that calls generated code
RUN_BACKWARD = "_engine_run_backward"  # in `torch.autograd`, where every backward pass begins
AUTOCAST_RULE = torch.library.__file__, "kernel"  # the file and function, for `register_autocast`
COMPOSITE = "CompositeImplicitAutograd"
_AUDIT: list[str] = [*_OVERRIDE, _MODE_KEYS]


def _for_audit(name: str, stand_in: Any = None) -> Any:
    _AUDIT.append(name)
    return _find(name, stand_in)


_for_audit(f"autograd.{RUN_BACKWARD}")
DispatchMode: Any = _for_audit("utils._python_dispatch.TorchDispatchMode", object)
dispatch_modes: Callable[[], list[Any]] = _for_audit(
    "utils._python_dispatch._get_current_dispatch_mode_stack"
)
without_modes = _for_audit("utils._python_dispatch._disable_current_modes")
pop_mode = _for_audit("utils._python_dispatch._pop_mode")
running_node = _for_audit("_C._current_autograd_node")
set_deterministic = _for_audit("_C._set_deterministic_algorithms")
below_views = _for_audit("_C._AutoDispatchBelowADInplaceOrView")
operator_names = _for_audit("_C._dispatch_get_all_op_names")
names_with_kernel = _for_audit("_C._dispatch_get_registrations_for_dispatch_key")
_call_boxed = _for_audit("_C._dispatch_call_boxed")
_falls_through = _for_audit("_C._dispatch_kernel_for_dispatch_key_is_fallthrough")
_included_keys = _for_audit("_C._dispatch_tls_local_include_set")
_excluded_keys = _for_audit("_C._dispatch_tls_local_exclude_set")
_with_keys = _for_audit("_C._ForceDispatchKeyGuard")
check_audit = partial(_require, *_AUDIT)

# For ordered gradients.
_will_execute = _find("_C._will_engine_execute_node")
assert_on_device = _find("_assert_async")

# For the benchmark.
sleep, foreach_norm = _find("cuda._sleep"), _find("_foreach_norm")


class SingleLevelFunction(_find(_SINGLE_LEVEL_FUNCTION, torch.autograd.Function)):  # type: ignore[misc]
    """An autograd function whose `apply` does nothing to ready it for torch.func."""

    _compiled_autograd_key = staticmethod(_find("autograd.Function._compiled_autograd_key"))


def on_this_level() -> AbstractContextManager[Any]:
    """Let a `SingleLevelFunction` record on one torch.func level, as a built-in operator's kernel does."""
    if not is_transformed():
        return nullcontext()
    _require(_SINGLE_LEVEL_FUNCTION)
    return _allow_single_level()  # type: ignore[no-any-return]


def without_transforms() -> AbstractContextManager[Any]:
    return _disable_transforms() if is_transformed() else nullcontext()


def is_traced() -> bool:
    """Test for the watchers that a `matcher` may not notice: the rest add to this thread's dispatch keys."""
    return is_dynamo_compiling() or _forward_ad._current_level >= 0 or _dispatch_modes() > 0


def is_watched() -> bool:
    """Tell whether something in torch needs to see the operations that run."""
    return (
        is_traced()
        or is_transformed()
        or _is_tracing()
        # Export's modes are on a stack of their own, and always come with a function mode.
        or (_has_function_modes() and _is_included(torch.DispatchKey.PreDispatch))
    )


def is_recorded() -> bool:
    """Tell whether operations are being faked, or recorded for a replay."""
    if not is_watched():
        return False
    _require(_MODE_KEYS, "_C._is_tracing", "_C._dispatch_tls_is_dispatch_key_included")
    return bool(_is_tracing() or is_faked_or_proxied() or _is_included(torch.DispatchKey.PreDispatch))


def is_faked_or_proxied() -> bool:
    return any(_dispatch_mode(key) is not None for key in (_mode_keys.FAKE, _mode_keys.PROXY))


def call_unwatched(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an operator so that a function mode sees what it calls, and not the operator itself."""
    return _call_boxed(operator._handle, *args, **kwargs)


def has_kernel(operator: Any, key: str) -> bool:
    """The operator's own method would count a decomposition that only the compiler uses."""
    place = operator.name(), getattr(torch.DispatchKey, key)
    return torch._C._dispatch_has_kernel_for_dispatch_key(*place) and not _falls_through(*place)


def has_python_kernel(operator: Any, key: str) -> bool:
    return f"{operator.name().replace('::', '/')}/{key}" in torch.library._impls


def without_mode_keys(keys: Any) -> Any:
    return keys.remove(torch.DispatchKey.Python).remove(torch.DispatchKey.PythonTLSSnapshot)


@contextmanager
def as_outermost_call() -> Iterator[None]:
    """Under a dispatch mode torch notes the keys of the outermost call. Have it note those of inner ones."""
    keys = _included_keys(), _excluded_keys()
    with ExitStack() as stack:
        with suppress(RuntimeError):  # none are noted, as inside torch.func
            stack.enter_context(torch.overrides.enable_reentrant_dispatch())
        stack.enter_context(_with_keys(*keys))
        yield


def has_noted_keys() -> bool:
    with suppress(RuntimeError), torch.overrides.enable_reentrant_dispatch():
        return True
    return False


def with_noted_keys(but: Iterable[str]) -> Any:
    with torch.overrides.enable_reentrant_dispatch():
        excluded = _excluded_keys()
    for key in but:
        excluded = excluded.add(getattr(torch.DispatchKey, key))
    return _with_keys(_included_keys(), excluded)


def matcher(tensors: Sequence[Tensor], any_shape: bool) -> Callable[..., bool] | None:
    """Return torch.compile's test for distinct tensors like these; or None while it is watched or blind.

    It compares dispatch keys as this thread sees them, and inside a dispatch mode those hide the conjugate
    and negative bits. So every test also looks at a tensor that has both, and fails if they do not show. A
    strided nested tensor makes it abort the process.
    """
    bits = torch.DispatchKey.Negative, torch.DispatchKey.Conjugate, torch.DispatchKey.ZeroTensor
    if is_watched() or any(map(_is_excluded, bits)) or missing & {_TENSOR_GUARDS, _NEGATIVE_VIEW}:
        return None
    tensors = [_tensor_with_both_bits(), *tensors]
    free = [[None] * tensor.dim() for tensor in tensors] if any_shape else None
    guards = _tensor_guards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free)
    return partial(guards.check, tensors[0])


@cache
def _tensor_with_both_bits() -> Any:
    with torch.inference_mode(False):
        return _negative_view(torch.empty((), dtype=torch.complex64, device="cpu").conj())


def may_be_dual(tensor: Tensor) -> bool:
    """A batched tensor cannot be asked."""
    if _forward_ad._current_level < 0:
        return False
    return _is_batched(tensor) or torch.autograd.forward_ad.unpack_dual(tensor, level=0).tangent is not None


def will_get_gradient(leaf: Tensor) -> bool:
    """Ask it of the backward pass that is running."""
    return bool(_will_execute(torch.autograd.graph.get_gradient_edge(leaf).node))


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward pass that is running ends, after all callbacks that the pass queues."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(partial(queue, callback))


def hidden_from_dynamo(function: Function) -> Function:
    """Keep torch.compile out of a function and all that it calls, with no wrapper and no slow import."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    return function


def inductor() -> Any:
    """Import it, with the parts that the backend uses."""
    for part in ("config", "custom_graph_pass"):
        import_module(f"torch._inductor.{part}")
    return torch._inductor


def without_autograd_cache() -> Any:
    config = import_module("torch._functorch.config")
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def reset_cuda_graphs() -> None:
    """Free what Inductor has captured, as `torch.compiler.reset` does with its own backend."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def has_strides_from_a_view(dtensor: Any) -> bool:
    """A torch that does not note this has no such views."""
    return not getattr(getattr(dtensor, "_spec", None), "use_strided_shard_as_shard_order", True)


def ragged_dim(nested: Any) -> int:
    return as_index(nested._ragged_idx)  # which dynamo may have made symbolic


def example_size(size: Any) -> int:
    """Return a size's value in the example that is traced, or 1 if it depends on data. It adds no guard."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return 1 if value is None else int(value)


def is_in_backward(node: Any) -> bool:
    """Take a node of a joint graph."""
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def is_symbolic_number(number: Any) -> bool:
    if not is_dynamo_compiling():  # to which a symbolic one looks like any other
        return isinstance(number, _SYMBOLIC_NUMBERS)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def as_float(number: Any) -> Any:
    """`float` would fix a symbolic number at its example's value, and fail on a symbolic truth."""
    if isinstance(number, (bool, torch.SymBool)):
        return 1.0 if number else 0.0
    return torch.sym_float(number) if isinstance(number, _SYMBOLIC_NUMBERS) else float(number)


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
        _assume(condition)
    return holds


def _is_symbolic(condition: Any) -> bool:
    return is_dynamo_compiling() or isinstance(condition, torch.SymBool)
