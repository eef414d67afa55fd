"""distributed.all_reduce and distributed.reduce_scatter."""

import random
from fractions import Fraction
from functools import partial

import torch
import torch.distributed as dist

from cute_vsum.distributed import all_reduce, reduce_scatter
from tests import oracle
from tests.oracle import FLOAT8S, FLOATS, INTEGERS, bits, random_bits, random_values
from tests.sharded.world import assert_refused, fractions, nearest, traffic_of, without_waiting


def check_a_narrow_sum_is_rounded_once(world):
    values = [512.0, 2.0, 2.0, 0.0][: world.size]
    own = torch.full((5,), values[world.rank], dtype=torch.bfloat16, device=world.device)
    assert all_reduce(own) is own
    assert own.tolist() == [{1: 512, 2: 512}.get(world.size, 516)] * 5


def check_every_real_type(world):
    for dtype in FLOATS + FLOAT8S + INTEGERS:
        parts = random_values(world.size * 67, dtype).view(world.size, 67)
        found = all_reduce(parts[world.rank].to(world.device, copy=True), None, "exact").cpu()
        for result, column in zip(found, parts.T, strict=True):
            if dtype == torch.bool:
                assert result == column.any()
            elif dtype in FLOAT8S:
                assert result.double() == _nearest_float8(oracle.true_sum(oracle.numbers(column)), dtype)
            else:
                oracle.assert_sum(result, oracle.numbers(column), "exact")


def _nearest_float8(value, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    finite = [
        (abs(Fraction(own) - value), code % 2, own)
        for code, own in enumerate(every.tolist())
        if own - own == 0
    ]
    return min(finite)[2]


def check_an_8_bit_float_is_not_rounded_twice(world):
    if world.size >= 3:  # a tie, but for a term that a float32 would lose
        own = torch.tensor([[2.0**15], [2.0**12], [2.0**-16], [0]])[world.rank].to(
            world.device, torch.float8_e5m2
        )
        assert all_reduce(own).double().item() == 2**15 + 2**13


def check_random_calls(world):
    for seed in range(12):
        rng = random.Random(seed)
        dtype, precision = rng.choice(FLOATS), rng.choice(oracle.PRECISIONS)
        shape = rng.choice([(), (0,), (1,), (3,), (world.size * 4,), (5, 7), (2, 0, 3)])
        count = torch.Size(shape).numel()
        parts = random_values(world.size * count, dtype).view(world.size, *shape)
        own = rng.choice([oracle.fenced, partial(oracle.fenced, offset=1), _spaced])(
            parts[world.rank].to(world.device)
        )
        found = all_reduce(own, precision=precision).cpu().flatten()
        for result, column in zip(found, parts.view(world.size, count).T, strict=True):
            oracle.assert_sum(result, oracle.numbers(column), precision)
        others = [None] * world.size
        dist.all_gather_object(others, bits(found))
        assert others == [bits(found)] * world.size


def _spaced(values):
    return torch.stack([values, values], -1)[..., 0]


def check_exact_does_not_depend_on_who_holds_what(world):
    large = random_bits(50, torch.float32)
    parts = torch.stack([large, torch.randn(50), -large, torch.randn(50)])[: world.size]
    for shift in range(world.size):
        own = parts.roll(shift, 0)[world.rank].to(world.device, copy=True)
        world.assert_holds(all_reduce(own, precision="exact"), nearest(fractions(parts).sum(0)))


def check_complex_and_lazy_signs(world):
    own = torch.tensor([1 + 2j, 3 - 4j] * world.size, device=world.device).conj()
    assert all_reduce(own).tolist() == [world.size * (1 - 2j), world.size * (3 + 4j)] * world.size
    assert reduce_scatter(torch.empty(2, device=world.device), own.imag).tolist() == [
        -2 * world.size**2,
        4 * world.size**2,
    ]


def check_reduce_scatter(world):
    parts = torch.randn(world.size, world.size, 3, 5).bfloat16()
    totals, own = fractions(parts[:, world.rank]).sum(0), parts[world.rank].to(world.device)
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        output = torch.empty(5, 3, dtype=dtype, device=world.device).T
        assert reduce_scatter(output, own.view(-1, 5), precision="exact") is output
        world.assert_holds(output, nearest(totals, dtype))
    world.assert_holds(reduce_scatter(own[world.rank], own), nearest(totals, torch.bfloat16))
    counts = torch.full((world.size,), 100, dtype=torch.int8, device=world.device)
    assert reduce_scatter(counts.new_empty((), dtype=torch.int32), counts).item() == 100 * world.size


def check_a_group_of_some_ranks(world):
    group = dist.new_group(members := list(range(world.size))[::-2])
    own = torch.full((3,), 2.0**world.rank, device=world.device)
    if world.rank in members:
        assert all_reduce(own, group).tolist() == [sum(2**rank for rank in members)] * 3
    else:
        assert_refused(ValueError, "not in group", lambda: all_reduce(own, group))


def check_no_more_bytes_than_a_ring(world):
    own, ring = (
        torch.ones(1200, dtype=torch.bfloat16, device=world.device),
        2400 * (world.size - 1) // world.size,
    )
    assert traffic_of(partial(all_reduce, own)) == 2 * ring
    assert traffic_of(partial(reduce_scatter, own.new_empty(1200 // world.size).float(), own)) == ring


def check_memory_and_waiting(world):
    if world.backend != "nccl":
        return
    for dtype, count in (
        (torch.bfloat16, 3 * 2**18),
        (torch.float32, 2**18 + 1),
        (torch.float8_e5m2, 3 * 2**18),
    ):
        own = all_reduce(torch.zeros(count, dtype=dtype, device=world.device))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with without_waiting(world):
            all_reduce(own)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= 2 * own.nbytes


def check_a_write_is_counted(world):
    own = torch.ones(world.size, device=world.device)
    before = own._version
    assert all_reduce(own)._version > before


def check_refusals(world):
    x = torch.ones(world.size * 2, device=world.device)
    with torch.inference_mode():
        frozen = x.clone()
    for error, message, call in (
        (TypeError, "must be a torch.Tensor", partial(all_reduce, [x])),
        (TypeError, "ProcessGroup", partial(all_reduce, x, dist.ReduceOp.SUM)),
        (ValueError, "precision must be", partial(all_reduce, x, precision="best")),
        (TypeError, "not a DTensor", partial(all_reduce, world.spread(x))),
        (TypeError, "meta device", partial(all_reduce, x.to("meta"))),
        (TypeError, "only strided", partial(all_reduce, x.to_sparse())),
        (ValueError, "share memory", partial(all_reduce, x.expand(2, -1))),
        (RuntimeError, "inference mode", partial(all_reduce, frozen)),
        (RuntimeError, "no gradient flows", partial(all_reduce, x.clone().requires_grad_())),
        (ValueError, "for each of the", partial(reduce_scatter, x.new_empty(3), x)),
        (TypeError, "truncate", partial(reduce_scatter, x.new_empty(2).long(), x)),
        (TypeError, "cannot hold a sum", partial(reduce_scatter, x.new_empty(2).bool(), x)),
    ):
        assert_refused(error, message, call)
    assert x.tolist() == [1] * len(x)
