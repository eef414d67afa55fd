"""Every private attribute of DistributedDataParallel and of fully_shard that ordered gradients use.

Each is read before it is written, so one that torch drops raises an error and changes no result.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

UNDIVIDED = float(1)  # told from a user's 1.0 by its identity


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def bypass_of_ddp(model: Any) -> str | None:
    """Return any option with which some gradients would not go through the communication hook."""
    ignored = (own for name, own in model.module.named_parameters() if name in model.parameters_to_ignore)
    options = {
        "Join": model._join_config.enable,
        "the Python reducer of torch.compile": model._use_python_reducer,
        "delay_all_reduce_named_params": model._delay_all_reduce_params,
        "skip_all_reduce_unused_params": model.skip_all_reduce_unused_params,
        "trained parameters that DDP ignores": model.parameters_to_ignore
        and any(own.requires_grad for own in ignored),
    }
    return next((name for name, is_set in options.items() if is_set), None)


def compile_as_if_alone(model: Any) -> None:
    """Keep torch.compile from cutting a graph at DDP's buckets, which would change what it fuses."""
    _replace(model, "_inside_ddp_forward", nullcontext)


class Shard:
    """One parameter under fully_shard."""

    def __init__(self, state: Any, name: str) -> None:
        self._state, self.name = state, name

    @property
    def parameter(self) -> Any:
        return self._state.sharded_param

    @property
    def whole(self) -> Any:
        """What autograd sees, or None before the first all-gather."""
        return getattr(self._state, "_unsharded_param", None)

    @property
    def forms(self) -> tuple[Any, ...]:
        """Each that its module may hold at some time."""
        return self.parameter, self.whole, getattr(self._state, "_sharded_post_forward_param", None)

    @property
    def padded_shape(self) -> torch.Size:
        return torch.Size(self._state.padded_sharded_param_size)

    @property
    def gradient_type(self) -> torch.dtype:
        return getattr(self.parameter, "grad_dtype", None) or self.parameter.dtype  # type: ignore[no-any-return]


class Unit:
    """The parameters whose gradients one reduce-scatter carries."""

    def __init__(self, group: Any, name: str, names: dict[nn.Module, str]) -> None:
        self.group, self.name, self.modules = group, name or "the root", group.modules
        owners = (own._module_info for own in group.fsdp_params)
        paths = (f"{names[own.module]}.{own.param_name}".lstrip(".") for own in owners)
        self.shards = list(map(Shard, group.fsdp_params, paths))

    @property
    def is_past_backward(self) -> bool:
        return self.group._training_state is type(self.group._training_state).POST_BACKWARD

    @property
    def divide_factor(self) -> float | None:
        """The user's own."""
        factor: float | None = self.group.gradient_divide_factor
        return None if factor is UNDIVIDED else factor

    def communication_other_than(self, reduce_scatter: Any) -> str | None:
        """None stands for those of torch's own."""
        own = self.group._reduce_scatter_comm
        if not (own is reduce_scatter if reduce_scatter else type(own).__module__.startswith("torch.")):
            return "another reduce-scatter, from set_custom_reduce_scatter or an earlier order_gradients"
        return self.group._all_reduce_hook and "a hook from set_all_reduce_hook"

    def set_reduce_scatter(self, reduce_scatter: Any) -> None:
        _replace(self.group, "_reduce_scatter_comm", reduce_scatter)

    def reduce_without_dividing(self) -> None:
        _replace(self.group, "reduce_grads", True)
        _replace(self.group, "gradient_divide_factor", UNDIVIDED)
        _replace(self.group, "force_sum_reduction_for_comms", True)
        self.group.reduce_scatter_unused_params = False  # which only newer releases of torch have

    def wrap(self, method: str, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
        """The wrapper is given the call that it stands in for."""
        own = getattr(self.group, method)
        setattr(self.group, method, torch.compiler.disable(lambda *given: wrapper(partial(own, *given))))


def units_of(model: nn.Module) -> list[Unit]:
    """In older releases of torch a module has at most one."""
    names = {module: name for name, module in model.named_modules()}
    groups: dict[Any, str] = {}
    for module in (own for own in names if hasattr(own, "_get_fsdp_state")):
        state = _state_of(module)
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            groups.setdefault(group, names[module])
    return [Unit(group, name, names) for group, name in groups.items()]


def is_root(model: nn.Module) -> bool:
    """It is known from the first forward pass on."""
    return _state_of(model)._is_root is not False


def group_entered_at(node: Any) -> Any:
    """Return `Unit.group`, for the autograd node that a unit's inputs pass through."""
    return getattr(node, "param_group", None)


def _state_of(module: Any) -> Any:
    return module._get_fsdp_state()


def _replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)
    setattr(owner, name, value)
