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
        self._microbatch, units = Microbatch(), torch_wrappers.units_of(model)
        self._units = {unit.group: unit for unit in units}
        _check_parameters(model, self._units.values())
        exchanges = [Exchange(unit, self._microbatch, average) for unit in self._units.values()]
        for own in exchanges:  # only now that all have passed their checks
            own.install()
        model.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        model.register_forward_hook(torch.compiler.disable(self._after_forward))

    def _before_forward(self, model: nn.Module, _: Any) -> None:
        if not torch_wrappers.is_root(model):
            raise ValueError("order_gradients was given a part of a sharded model; give it the root")
        if torch.is_grad_enabled():
            _check_parameters(model, self._units.values())
            self._microbatch.begin()

    def _after_forward(self, model: nn.Module, _: Any, output: Any) -> None:
        # Under mixed precision the bits are to be those of this same graph, at world size 1.
        shards = (shard for unit in self._units.values() for shard in unit.shards if shard.whole is not None)
        if all(shard.whole.dtype == shard.parameter.dtype for shard in shards):
            inputs.check_order(torch_private.tensors_in(output), self._units)


class Exchange:
    """One unit's reduce-scatter, in the form that FSDP calls."""

    def __init__(self, unit: Unit, microbatch: Microbatch, average: bool) -> None:
        self._unit, self._microbatch = unit, microbatch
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
            if shard.whole.requires_grad and shard.whole not in self._watched:
                self._watched.add(shard.whole)
                shard.whole.register_post_accumulate_grad_hook(partial(self._arrive, shard))
        return given

    def _take_over(self) -> None:
        """The user may change a unit's settings at any time, and FSDP reads them in both passes."""
        self._check(self)
        self._unit.reduce_without_dividing()

    def _arrive(self, shard: Shard, _: Tensor) -> None:
        self._microbatch.arrive(shard.name)

    def _after_backward(self, proceed: Callable[[], None]) -> None:
        """It may come several times, for a unit that ran more than once."""
        self._take_over()
        self._sent = [
            own for own in self._unit.shards if own.whole is not None and own.whole.grad is not None
        ]
        for shard in self._unit.shards:
            is_missing = shard.parameter.requires_grad and shard.name not in self._microbatch.arrived
            if is_missing and not (
                shard.whole in self._watched and torch_private.will_get_gradient(shard.whole)
            ):
                raise RuntimeError(
                    f"{shard.name} got no gradient in this microbatch, and under fully_shard ordered "
                    "gradients take no unused parameters; freeze it, or add 0 times its sum to an output"
                )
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


def _check_parameters(model: nn.Module, units: Any) -> None:
    sharded = {own for unit in units for shard in unit.shards for own in (shard.parameter, shard.whole)}
    meshes = set()
    for shard in (shard for unit in units for shard in unit.shards):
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
