"""The differential test's random calls, with their operands spread over random meshes."""

import random

import torch
from torch.distributed.tensor import DTensor, Shard

import cute_vsum
from tests.differential import reference
from tests.differential.cases import draw_case, draw_kind
from tests.oracle import FLOAT8S, bits

KINDS = 60
UNKNOWN_TO_GLOO = {*FLOAT8S, torch.int16, torch.uint16, torch.uint32, torch.uint64}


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
        return function(case.argument(inputs), dtype=kind.result, **options, **extras)

    meshes = [world.line, world.grid]
    meshes = meshes if kind.is_list else [rng.choice(meshes)]
    inputs = [
        world.spread(whole, *rng.choice(_allowed_layouts(world, case, whole, meshes))) for whole in wholes
    ]
    if not kind.is_list:  # some of a tuple stay plain
        for position in rng.sample(range(len(inputs)), rng.randrange(len(inputs))):
            inputs[position] = wholes[position]
    result, plain = call(inputs), call(wholes)
    if isinstance(result, DTensor):
        result = _whole_of(result)
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
    reference.check(case, result)
    assert options["precision"] != "exact" or bits(result) == bits(plain)


def _allowed_layouts(world, case, whole, meshes):
    rank, refused = whole.dim(), set()
    if case.by or case.kind.is_statistic:
        missing = len(reference.whole_shape(case)) - rank
        refused = {Shard(dim - missing) for dim in reference.summed_dims(case) if dim >= missing}
    if len(case.inputs) > 1 and not case.kind.is_list and whole.dtype in UNKNOWN_TO_GLOO:
        refused = set(map(Shard, range(rank)))  # torch could not move its shards beside another input's
    return [
        (mesh, own) for mesh, own in world.layouts(rank) if mesh in meshes and not refused.intersection(own)
    ]


def _whole_of(result):
    """As bytes, and by hand: torch 2.8's full_tensor() fails on a shard that is empty in two dimensions."""
    local, mesh = result.to_local().cpu().contiguous(), result.device_mesh
    held = local.reshape(-1).view(torch.uint8).view(*local.shape, result.element_size())
    for axis, placement in reversed(list(enumerate(result.placements))):
        if not placement.is_replicate():
            shards = [None] * mesh.size(axis)
            torch.distributed.all_gather_object(shards, held, mesh.get_group(axis))
            held = torch.cat(shards, placement.dim)
    return held.contiguous().view(-1).view(result.dtype).view(result.shape)
