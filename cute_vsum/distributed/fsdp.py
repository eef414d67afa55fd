"""Ordered gradients under fully_shard.

Our reduce-scatter adds the rows of all ranks but the last onto each sharded gradient, in order. It gives FSDP
the last row, which that adds as it would any result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from cute_vsum import sharding
from cute_vsum.distributed import exchange, inputs
from cute_vsum.distributed.microbatch import Microbatch
from cute_vsum.runtime.ordered import add_in_order
from cute_vsum.sharding.ranks import Group
from cute_vsum.support import torch_private, torch_wrappers
from cute_vsum.support.torch_wrappers import Shard, Unit


class Order:
    """The model's hooks keep it alive."""

    def __init__(self, model: Any, average: bool) -> None:
        if not hasattr(FSDPModule, "set_custom_reduce_scatter"):
            raise RuntimeError(f"ordered gradients under fully_shard need torch 2.9, not {torch.__version__}")
        self.microbatch, units = Microbatch(), torch_wrappers.units_of(model)
        self._shards = [shard for unit in units for shard in unit.shards]
        _check_parameters(model, self._shards)
        exchanges = [Exchange(self, unit, average) for unit in units]
        for own in exchanges:  # only now that all have passed their checks
            own.install()
        model.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        for unit in units:
            for module in (own for own in unit.modules if own is not model):
                module.register_forward_hook(torch.compiler.disable(partial(_after_forward, unit)))

    def check_used(self, unit: Unit) -> None:
        """Call it before each of a unit's exchanges."""
        unused = [own for own in unit.shards if own.parameter.requires_grad and not self._gets_gradient(own)]
        if unused and any(map(self._gets_gradient, self._shards)):  # or else this pass is for an input alone
            raise RuntimeError(
                f"{unused[0].name} got no gradient in this microbatch, and under fully_shard ordered "
                "gradients take no unused parameters; freeze it, or add 0 times its sum to an output"
            )

    def _gets_gradient(self, shard: Shard) -> bool:
        if shard.name in self.microbatch.arrived:
            return True
        return (
            shard.whole is not None
            and shard.whole.requires_grad
            and torch_private.will_get_gradient(shard.whole)
        )

    def _before_forward(self, model: nn.Module, _: Any) -> None:
        if not torch_wrappers.is_root(model):
            raise ValueError("order_gradients was given a part of a sharded model; give it the root")
        if torch.is_grad_enabled():
            _check_parameters(model, self._shards)
            self.microbatch.begin()
            torch.clear_autocast_cache()  # an earlier pass's cast would give its gradient after the exchange


class Exchange:
    """One unit's reduce-scatter, in the form that FSDP calls."""

    def __init__(self, order: Order, unit: Unit, average: bool) -> None:
        self._order, self._unit = order, unit
        self._divisor = unit.shards[0].parameter.device_mesh.size() if average else 1
        self._watched: set[Tensor] = set()
        self._sent: list[Shard] = []
        self._check(None)

    def install(self) -> None:
        self._unit.set_reduce_scatter(self)
        self._unit.wrap("pre_forward", self._before_forward)
        self._unit.wrap("post_backward", self._after_backward)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Group, **_: Any) -> None:
        rows, lengths = (
            exchange.rows_of(input_tensor, group),
            [own.padded_shape.numel() for own in self._sent],
        )
        for shard, own in zip(self._sent, rows[:-1].split(lengths, 1), strict=True):
            self._add(shard, own.unflatten(1, shard.padded_shape))
        torch.mul(rows[-1], 1 / self._divisor, out=output_tensor)

    def _add(self, shard: Shard, padded: Tensor) -> None:
        if shard.parameter.grad is None:  # a negative zero changes no sum
            shard.parameter.grad = torch.full_like(shard.parameter, -0.0, dtype=shard.gradient_type)
        running = sharding.local_of(shard.parameter.grad)
        flat, rows = running.contiguous().view(-1), padded[:, *map(slice, running.shape)].flatten(1)
        add_in_order(flat, flat, rows.to(flat.device), self._divisor)
        if not running.is_contiguous():
            running.copy_(flat.view(running.shape))

    def _before_forward(self, proceed: Callable[[], Any]) -> Any:
        self._take_over()
        given = proceed()
        for shard in self._unit.shards:  # their whole parameters exist from now on
            if self._is_new(shard.whole):
                shard.whole.register_post_accumulate_grad_hook(partial(self._arrive, shard))
            if self._is_new(shard.parameter):
                shard.parameter.register_hook(partial(_refuse_use, shard.name))
        return given

    def _is_new(self, parameter: Tensor) -> bool:
        if is_new := parameter.requires_grad and parameter not in self._watched:
            self._watched.add(parameter)
        return is_new

    def _take_over(self) -> None:
        """The user may change a unit's settings at any time, and FSDP reads them in both passes."""
        self._check(self)
        self._unit.reduce_without_dividing()

    def _arrive(self, shard: Shard, _: Tensor) -> None:
        self._order.microbatch.arrive(shard.name)
        if self._unit.is_past_backward:
            _refuse_use(shard.name, shard.whole)

    def _after_backward(self, proceed: Callable[[], None]) -> None:
        """It may come several times, for a unit that ran more than once."""
        self._take_over()
        self._sent = [
            own for own in self._unit.shards if own.whole is not None and own.whole.grad is not None
        ]
        self._order.check_used(self._unit)
        proceed()

    def _check(self, reduce_scatter: "Exchange | None") -> None:
        unit = self._unit
        if other := unit.communication_other_than(reduce_scatter):
            raise ValueError(f"{unit.name} has {other}, and ordered gradients need that place; leave it out")
        if unit.divide_factor not in (None, self._divisor):
            raise ValueError(
                f"{unit.name} has set_gradient_divide_factor({unit.divide_factor}), and order_gradients "
                f"divides by {self._divisor}; leave the factor out, and choose with average"
            )


def _after_forward(unit: Unit, module: nn.Module, _: Any, output: Any) -> None:
    # Under mixed precision the bits are to be those of this same graph, at world size 1.
    if all(shard.whole.dtype == shard.parameter.dtype for shard in unit.shards):
        inputs.watch(unit, torch_private.tensors_in(output))


def _refuse_use(name: str, _: Tensor) -> None:
    raise RuntimeError(
        f"{name} is used outside its own module's forward, so its gradient would miss the exchange; "
        "compute that term within the module, or as the optimizer's weight decay"
    )


def _check_parameters(model: nn.Module, shards: list[Shard]) -> None:
    sharded, meshes = {own for shard in shards for own in shard.forms}, set()
    for shard in shards:
        mesh, placements = shard.parameter.device_mesh, shard.parameter.placements
        if mesh.ndim > 1 or placements[0].is_replicate():
            raise ValueError(
                f"{shard.name} is placed {placements}. HSDP, replication and tensor parallelism add in an "
                "order of their own; give fully_shard a mesh of one dimension"
            )
        meshes.add(mesh)
    if len({tuple(mesh.mesh.tolist()) for mesh in meshes}) > 1:
        raise ValueError("the parameters are sharded over different ranks; give every fully_shard one mesh")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in sharded:
            raise ValueError(
                f"{name} is trained, but not by a unit that order_gradients has seen; freeze it, or shard it "
                "before that call and without ignored_params"
            )
