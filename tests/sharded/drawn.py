"""The differential test's random calls, with their operands spread over random meshes."""

import random

import torch
from torch.distributed.tensor import DTensor, Shard

import cute_vsum
from tests.differential import reference
from tests.differential.cases import draw_case, draw_kind
from tests.oracle import bits

KINDS = 60


def check_random_calls(world):
    for number in range(world.size * KINDS, (world.size + 1) * KINDS):
        kind = draw_kind(number)
        case = draw_case(kind, number, 2**11)
        if kind.function != "ExactSum":
            try:
                _check(world, case, random.Random(number))
            except Exception as error:
                error.add_note(f"kind {number}: {case}")
                raise


def _check(world, case, rng):
    kind, options = case.kind, case.options
    wholes = [operand.tensor("cpu") for operand in case.inputs]
    given = {"weights": case.weights, "where": case.mask}
    extras = {name: operand.tensor("cpu") for name, operand in given.items() if operand}
    if case.by:
        extras["by"] = case.by.on(kind, "cpu")

    def call(inputs):
        function = getattr(cute_vsum, kind.function.replace("norm_all", "norm"))
        return function(inputs if kind.is_list else inputs[0], dtype=kind.result, **options, **extras)

    inputs = [
        world.spread(whole, *rng.choice(_allowed_layouts(world, case, whole.dim()))) for whole in wholes
    ]
    result, plain = call(inputs), call(wholes)
    if isinstance(result, DTensor):
        result = _whole_of(result)
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
    reference.check_exactly(case, result)
    reference.check_roughly(case, result)
    assert options["precision"] != "exact" or bits(result) == bits(plain)


def _allowed_layouts(world, case, rank):
    dims = case.options.get("dim")
    whole_dims = [dims or 0] if case.by else dims if case.options["precision"] == "exact" and dims else []
    refused = {Shard(dim % rank) for dim in whole_dims}
    return [layout for layout in world.layouts(rank) if not refused.intersection(layout[1])]


def _whole_of(result):
    """Gloo gathers bytes of any type."""
    local, shape = result.to_local().contiguous(), (*result.shape, result.element_size())
    as_bytes = local.reshape(-1).view(torch.uint8).view(*local.shape, shape[-1])
    strides = torch.empty(shape, device="meta").stride()
    spread = DTensor.from_local(as_bytes, result.device_mesh, result.placements, shape=shape, stride=strides)
    return spread.full_tensor().contiguous().view(-1).view(result.dtype).view(result.shape)
