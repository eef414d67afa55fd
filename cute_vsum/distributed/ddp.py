"""Ordered gradients under DistributedDataParallel.

Rank 0 adds its gradient onto the running one, as one process would. The others drop their running gradient
as the new one comes, so their buckets hold that alone. The exchange then adds the buckets in rank order.
An absent gradient is -0.0, the one value that changes no sum.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge, register_multi_grad_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from cute_vsum.distributed import exchange
from cute_vsum.distributed.microbatch import Microbatch
from cute_vsum.runtime.ordered import add_in_order
from cute_vsum.support import torch_private, torch_wrappers

UNEVEN = "only some ranks are under no_sync; ordered gradients need as many microbatches on every rank"


class Order:
    """The model's hooks keep it alive."""

    def __init__(self, model: DistributedDataParallel, average: bool) -> None:
        self._microbatch, self._group = Microbatch(), model.process_group
        self._divisor = self._group.size() if average else 1
        self._allows_unused = model.find_unused_parameters or model.static_graph
        self._names: dict[Tensor, str] = {}
        self._hooks: dict[Node, Any] = {}  # an accumulator loses its hook if nothing holds it
        self._exchanged: set[str] = set()
        self._asks_for_sync = True
        _check(model)
        try:
            model.register_comm_hook(None, self._exchange)
        except RuntimeError as error:
            raise ValueError(
                "the model already has a communication hook: from register_comm_hook, DDP's mixed_precision "
                "or an earlier order_gradients. Ordered gradients need that place; leave the other out"
            ) from error
        torch_wrappers.compile_as_if_alone(model)
        self._watch(model)
        weakref.finalize(model, self._unwatch)  # the parameters may outlive their wrapper
        model.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        model.register_forward_hook(torch.compiler.disable(self._after_forward))

    def _watch(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter not in self._names:
                self._names[parameter] = name
                node = get_gradient_edge(parameter).node
                self._hooks[node] = node.register_prehook(partial(self._before_accumulation, parameter))

    def _unwatch(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _before_forward(self, model: DistributedDataParallel, _: Any) -> None:
        if torch.is_grad_enabled():
            _check(model)
            self._watch(model)  # one that has thawed must not go unnoticed
            self._microbatch.begin()
            self._exchanged.clear()
            self._asks_for_sync, model.require_backward_grad_sync = model.require_backward_grad_sync, True

    def _after_forward(self, model: DistributedDataParallel, _: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            model.require_backward_grad_sync = self._asks_for_sync
        if tensors := [own for own in torch_private.tensors_in(output) if own.grad_fn is not None]:
            at_the_end = partial(torch_private.after_backward, self._check_all_exchanged)
            register_multi_grad_hook(tensors, lambda _: at_the_end(), mode="any")

    def _before_accumulation(self, parameter: Tensor, gradients: tuple[Tensor | None]) -> Any:
        if (gradient := gradients[0]) is None:
            return None
        if gradient.layout != torch.strided:
            raise RuntimeError(f"{self._names[parameter]} got a sparse gradient, which cannot be ordered")
        self._microbatch.arrive(self._names[parameter])
        if self._group.rank() > 0:
            parameter.grad = None
        elif self._divisor > 1:
            return (gradient * (1 / self._divisor),)
        return None

    def _exchange(self, _: None, bucket: dist.GradBucket) -> Future[Tensor]:
        given, parameters = bucket.buffer(), bucket.parameters()
        buffer = given.view(given.dtype.to_real())
        slots = buffer.split([own.nbytes // buffer.itemsize for own in parameters])  # some may be complex
        for parameter, slot in zip(parameters, slots, strict=True):
            self._exchanged.add(name := self._names[parameter])
            if name not in self._microbatch.arrived:
                self._leave_out(parameter, slot)
        done: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        with _beside_backward(buffer.device):
            if bucket.index() == 0:
                self._check_in_step(buffer.device)
            exchange.all_reduce(buffer, self._group, self._add)
            done.set_result(given)
        return done

    def _check_in_step(self, device: torch.device) -> None:
        """Plain DDP lets ranks skip different numbers of exchanges. Ours would then mix two steps."""
        syncing = torch.full((1,), self._asks_for_sync, dtype=torch.int32, device=device)
        dist.all_reduce(syncing, group=self._group)
        torch_private.assert_on_device(syncing % self._group.size() == 0, UNEVEN)

    def _leave_out(self, parameter: Tensor, slot: Tensor) -> None:
        """A negative zero changes no sum."""
        if not self._allows_unused:
            raise RuntimeError(_unused(self._names[parameter]))
        if self._group.rank() > 0 or parameter.grad is None:
            slot.fill_(-0.0)

    def _add(self, rows: Tensor, out: Tensor) -> None:
        add_in_order(out, rows[0], rows[1:], self._divisor)

    def _check_all_exchanged(self) -> None:
        if not (kept := self._microbatch.arrived - self._exchanged):
            return
        trained = {name for parameter, name in self._names.items() if parameter.requires_grad}
        if not self._allows_unused and (unused := trained - self._microbatch.arrived):
            raise RuntimeError(_unused(min(unused)))
        raise RuntimeError(
            f"DDP did not exchange the gradient of {min(kept)}. Freeze and thaw parameters before the model "
            "is wrapped, or leave them all thawed and pass find_unused_parameters=True"
        )


def _beside_backward(device: torch.device) -> AbstractContextManager[Any]:
    """On a GPU, backward goes on while a second stream exchanges."""
    if device.type != "cuda":
        return nullcontext()
    (stream := _stream_of(device)).wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)


@cache
def _stream_of(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)


def _check(model: DistributedDataParallel) -> None:
    if option := torch_wrappers.bypass_of_ddp(model):
        raise ValueError(f"with {option}, gradients are not all exchanged by DDP's hook; leave that out")


def _unused(name: str) -> str:
    return f"{name} got no gradient in this microbatch; give DDP find_unused_parameters=True, or freeze it"
