"""distributed.order_gradients, against one process with no wrapper."""

import copy
import gc
import math
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from cute_vsum.distributed import exchange, order_gradients
from tests.oracle import bits
from tests.sharded.training import (
    WIDTH,
    Block,
    Experts,
    Loop,
    Model,
    assert_as_one_process,
    ddp,
    fsdp,
    gradients_of_steps,
    ordered,
    tokens_of,
)  # fmt: skip
from tests.sharded.world import assert_refused, traffic_of, without_waiting

HAS_FSDP = hasattr(FSDPModule, "set_custom_reduce_scatter")
WRAPPERS = [ddp, fsdp][: 1 + HAS_FSDP]
TINY_BUCKETS = {"bucket_cap_mb": 1e-4}


def with_fsdp(check):
    return check if HAS_FSDP else lambda world: None


def run_once(model, world, number=0):
    model(tokens_of(number, world.device)).backward()


def check_the_loop_stays_as_it_is(world):
    loops = [Loop(), Loop(skips_sync=True, set_to_none=False), Loop(autocast=True, turns=1)]
    loops += [Loop(average=True, skips_sync=True, turns=3)] * (world.size != 3)
    for wrapper in WRAPPERS:
        for loop in loops:
            assert_as_one_process(world, wrapper(), loop)


def check_plain_torch_has_other_bits(world):
    model, loop = Model().to(world.device), Loop(average=True)
    expected = gradients_of_steps(copy.deepcopy(model), loop, world)
    found = gradients_of_steps(ddp()(model, world), loop, world, world.rank, world.size)
    assert (bits(found[1]) == bits(expected[1])) == (world.size == 1)


def check_an_average_over_any_number(world):
    for wrapper in WRAPPERS:
        model, loop = Model().to(world.device), Loop(average=True)
        expected = gradients_of_steps(copy.deepcopy(model), loop, world)[1]
        found = gradients_of_steps(
            ordered(world, wrapper(), model, True), loop, world, world.rank, world.size
        )[1]
        world.assert_holds(found, expected, 1e-3)


def check_every_float_type(world):
    for wrapper in WRAPPERS:
        for dtype in (torch.float64, torch.float16, torch.bfloat16):
            assert_as_one_process(world, wrapper(), model=Model().to(dtype))


def check_checkpoints(world):
    for wrapper in WRAPPERS:
        for reentrant in (False, True):
            assert_as_one_process(world, wrapper(), model=Model(reentrant))


def check_ddp_options(world):
    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        for loop in (Loop(skips_sync=True), Loop(set_to_none=False, average=world.size != 3)):
            assert_as_one_process(world, ddp(**TINY_BUCKETS, **options), loop)


def check_ddp_with_unused_parameters(world):
    for is_view in (False, True):
        wrap = ddp(find_unused_parameters=True, gradient_as_bucket_view=is_view, **TINY_BUCKETS)
        for loop in (Loop(skips_sync=True), Loop(set_to_none=False)):
            assert_as_one_process(world, wrap, loop, Experts())
    with pytest.raises(RuntimeError, match=r"blocks\.\d\.bias got no gradient.*find_unused_parameters"):
        run_once(ordered(world, ddp(), Experts()), world)


def check_ddp_keeps_its_gradients_through_other_passes(world):
    model = ordered(world, ddp(find_unused_parameters=True))
    run_once(model, world, world.rank)
    before = bits(model.module.head.bias.grad)
    with torch.no_grad():
        model(tokens_of(0, world.device))
    torch.autograd.grad(model.module(tokens_of(0, world.device)), model.module.head.bias)
    assert bits(model.module.head.bias.grad) == before


def check_a_model_outlives_its_wrapper(world):
    run_once(wrapped := ordered(world, ddp()), world)
    model = wrapped.module
    del wrapped
    gc.collect()
    model.zero_grad()
    assert_as_one_process(world, ddp(), model=model)


def check_a_compiled_model_is_not_cut_at_the_buckets(world):
    graphs = []
    compiled = torch.compile(
        ddp(**TINY_BUCKETS)(Model().to(world.device), world),
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    assert_as_one_process(world, lambda *_: compiled, model=copy.deepcopy(compiled.module))
    assert len(graphs) == 1


def check_exchanges_come_during_backward_with_a_rings_bytes(world):
    for wrapper, passes in zip(WRAPPERS, (2, 1), strict=False):
        model = Model(reentrant=True)
        wrapped, events = ordered(world, ddp(**TINY_BUCKETS) if wrapper is ddp else fsdp(), model), []
        for _ in range(2):  # DDP settles its buckets
            run_once(wrapped, world)
        model.words.register_forward_hook(
            lambda _, __, x, events=events: x.register_hook(events.append) and None
        )
        loss = wrapped(tokens_of(0, world.device))

        def rows_of(tensor, *others, events=events, run=exchange.rows_of):
            events.append(tensor.nbytes)
            return run(tensor, *others)

        with mock.patch.object(exchange, "rows_of", rows_of), without_waiting(world):
            sent = traffic_of(loss.backward)
        sizes = [own for own in events if isinstance(own, int)]
        chunks = sum(4 * math.ceil(size / 4 / world.size) for size in sizes)  # a ring pads them too
        assert (world.size > 1) <= sent <= passes * chunks * (world.size - 1)
        assert isinstance(events[0], int) or (world.size == 1 and wrapper is fsdp)


@with_fsdp
def check_fsdp_options(world):
    assert_as_one_process(world, fsdp(reshard_after_forward=False))
    by_last_dim = fsdp(shard_placement_fn=lambda own: Shard(1) if own.shape[1:] == (24,) else None)
    assert_as_one_process(world, by_last_dim)
    if world.size == 4:
        model = ordered(world, fsdp(reshard_after_forward=2))
        with torch.no_grad():
            model(tokens_of(0, world.device))
        run_once(model, world)
    if world.device.type == "cuda":
        model = Model().to(world.device)
        run_once(alone := copy.deepcopy(model), world, 0)
        for number in range(1, world.size):
            run_once(alone, world, number)
        run_once(ordered(world, fsdp(offload_policy=CPUOffloadPolicy()), model), world, world.rank)
        assert bits(model.head.bias.grad.to_local()) == bits(world.spread(alone.head.bias.grad).to_local())


@with_fsdp
def check_fsdp_mixed_precision_is_as_at_world_size_1(world):
    lone = init_device_mesh(world.device.type, (world.size, 1), mesh_dim_names=("all", "own"))["own"]
    for dtype, reduced in (
        (torch.float32, None),
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.float32),
    ):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduced)
        alone = partial(
            lambda wrap, model, world: ordered(world, wrap, model), fsdp(mesh=lone, mp_policy=policy)
        )
        loop = Loop(skips_sync=True, average=world.size != 3)
        assert_as_one_process(world, fsdp(mp_policy=policy), loop, Model().to(dtype), alone)


class Skip(Model):
    """The second block's input is used twice within it, and again later."""

    def forward(self, tokens):
        x = self.blocks[0](self.words(tokens))
        return self.head(self.blocks[1](x) * x).square().mean() + self.idle.sum()


@with_fsdp
def check_fsdp_refuses_to_regroup_an_inputs_gradients(world):
    with pytest.raises(RuntimeError, match=r"blocks\.1 uses an input several times"):
        run_once(ordered(world, fsdp(), Skip()), world)
    mended = Skip()
    mended.blocks[1].register_forward_pre_hook(lambda _, given: given[0].view_as(given[0]))
    assert_as_one_process(world, fsdp(), model=mended)


class Hidden(Model):
    """It keeps a block's input, as one does for a later look or an extra loss."""

    def forward(self, tokens):
        self.hidden = self.blocks[0](self.words(tokens))
        return self.head(self.blocks[1](self.hidden)).square().mean() + self.idle.sum(), self.hidden


@with_fsdp
def check_fsdp_goes_by_what_the_loss_uses(world):
    model, tokens = ordered(world, fsdp(), Hidden()), tokens_of(0, world.device)
    loss, hidden = model(tokens)
    assert torch.autograd.grad(loss, hidden)[0].shape == hidden.shape
    model(tokens)[0].backward()
    with pytest.raises(RuntimeError, match=r"blocks\.1 uses an input several times"):
        (model(tokens)[0] + model.hidden.sum()).backward()
    model = ordered(world, fsdp())
    with pytest.raises(RuntimeError, match=r"blocks\.0\.up\.bias is used outside"):
        (model(tokens) + model.blocks[0].up.bias.to_local().sum()).backward()


def check_one_autocast_around_all_microbatches(world):
    for wrapper in WRAPPERS:
        alone = Model().to(world.device)
        model = ordered(world, wrapper(), copy.deepcopy(alone))
        for own, numbers in ((alone, range(2 * world.size)), (model, (world.rank, world.rank + world.size))):
            with torch.autocast(world.device.type, torch.bfloat16):
                for number in numbers:
                    run_once(own, world, number)
        for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
            if expected.requires_grad:
                world.assert_holds(found.grad, expected.grad)


class ComplexExperts(Experts):
    def forward(self, tokens):
        return self.blocks[int(tokens[0]) % 5](tokens * (1 + 2j)).abs().mean()


def check_ddp_with_unused_complex_parameters(world):
    model = ComplexExperts().to(torch.complex64)
    assert_as_one_process(world, ddp(find_unused_parameters=True, init_sync=False), model=model)


def check_ddp_refuses_uneven_numbers_of_microbatches(world):
    if world.size > 1 and world.device.type == "cpu":  # a GPU's assertion would end its use
        model = ordered(world, ddp())
        with (
            pytest.raises(RuntimeError, match="as many microbatches"),
            nullcontext() if world.rank else model.no_sync(),
        ):
            run_once(model, world)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()])

    def forward(self, tokens):
        x = tokens.float().requires_grad_()
        for _ in range(2):
            x = checkpoint(self.blocks[0], x, use_reentrant=True)
        return x.sum()


def check_a_second_gradient_is_refused(world):
    for wrapper in WRAPPERS:
        with pytest.raises(RuntimeError, match=r"blocks\.0.* follows no forward pass.*use_reentrant=False"):
            run_once(ordered(world, wrapper(), Twice()), world)
        model = ordered(world, wrapper())
        loss = model(tokens_of(0, world.device))
        loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="follows no forward pass"):
            loss.backward()


def check_refusals_of_ddp(world):
    def refused(error, message, model):
        assert_refused(error, message, partial(order_gradients, model))

    def wrapped(model=None, **options):
        return ddp(**options)((model or Model()).to(world.device), world)

    refused(TypeError, "not Model; wrap it first", Model())
    assert_refused(TypeError, "average must be", partial(order_gradients, wrapped(), average=1))
    refused(ValueError, "already has a communication hook", ordered(world, ddp()))
    (hooked := wrapped()).register_comm_hook(None, allreduce_hook)
    refused(ValueError, "already has a communication hook", hooked)
    refused(ValueError, "module has sparse gradients", wrapped(nn.Embedding(3, 2, sparse=True)))
    refused(ValueError, "spectral norm", wrapped(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))))
    refused(ValueError, "skip_all_reduce_unused_params", wrapped(skip_all_reduce_unused_params=True))
    (normed := wrapped()).module.norm = nn.SyncBatchNorm(WIDTH)
    refused(ValueError, r"module\.norm is a SyncBatchNorm", normed)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        partly := Model(), ["idle"]
    )
    refused(ValueError, "that DDP ignores", wrapped(partly))

    model = ordered(world, ddp())
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="Call the wrapped model itself"):
        run_once(model.module, world)
    model.module.blocks[0].norm.bias.requires_grad_()
    with pytest.raises(RuntimeError, match=r"did not exchange the gradient of module\.blocks\.0\.norm\.bias"):
        run_once(model, world)
    model = ordered(world, ddp())
    with pytest.raises(ValueError, match="with Join"), Join([model]):
        run_once(model, world)


def check_refusals_of_fsdp(world):
    def refused(message, model, error=ValueError):
        assert_refused(error, message, partial(order_gradients, model, average=False))

    def wrapped(**options):
        return fsdp(**options)(Model().to(world.device), world)

    if not HAS_FSDP:
        return refused(r"need torch 2\.9", wrapped(), RuntimeError)
    refused("HSDP", wrapped(mesh=world.grid))
    refused("another reduce-scatter", ordered(world, fsdp()))
    (hooked := wrapped()).blocks[1].set_all_reduce_hook(dist.all_reduce)
    refused(r"blocks\.1 has a hook from set_all_reduce_hook", hooked)
    (divided := wrapped()).set_gradient_divide_factor(8.0)
    refused(r"the root has set_gradient_divide_factor\(8", divided)
    partly = Model().to(world.device)
    refused(
        "idle is trained, but not by a unit",
        fully_shard(partly, mesh=world.line, ignored_params={partly.idle}),
    )

    order_gradients((model := wrapped()).blocks[1])
    with pytest.raises(ValueError, match="give it the root"):
        run_once(model, world)
    (model := ordered(world, fsdp())).set_custom_reduce_scatter(object())
    with pytest.raises(ValueError, match="another reduce-scatter"):
        run_once(model, world)
    for wrap in (fsdp(), lambda model, world: fully_shard(model, mesh=world.line)):
        with pytest.raises(RuntimeError, match="take no unused parameters"):
            run_once(ordered(world, wrap, Experts()), world)
