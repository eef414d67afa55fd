"""The sum, mean or norm of one DTensor."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cute_vsum.distributed import epilogues, ranks, shards, subtotals
from cute_vsum.distributed.ranks import RankGrid
from cute_vsum.distributed.shards import DTensor, Mesh, Placement
from cute_vsum.ops import operators
from cute_vsum.ops.products import counted
from cute_vsum.runtime import checks, states
from cute_vsum.runtime.options import Options
from cute_vsum.runtime.recipe import check_count


@ranks.between_graphs
def run(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Tensor:
    """Sum operands of which the plain ones count as replicated. The checks read only what ranks agree on."""
    options, shape = checks.resolve(options, operands, out)
    tensor, rank = operands[0], operands[0].dim()
    mesh, placements = _layout_of(options, operands, out)
    summed = options.dim or range(rank)
    kept = [dim for dim in range(rank) if dim not in summed]
    new_dims = {dim: dim if options.keepdim or options.by else place for place, dim in enumerate(kept)}
    result_placements = shards.renumbered(placements, rank, new_dims)
    count = prod(tensor.shape[dim] for dim in summed)
    _check_can_meet(options, mesh, placements, tensor.shape, count)
    if out is not None:
        checks.check_no_derivative([*operands, out])
        target = shards.target_of(out, mesh, result_placements)

    if options.by:
        options = options.grouped(replace(options.by, labels=shards.local_of(options.by.labels)))
    own = [shards.beside(operand, mesh, placements, tensor.shape) for operand in operands]
    if not shards.is_member(mesh):  # such a rank holds an empty tensor of every DTensor
        result = own[0].to(options.dtype)
    elif groups := shards.groups_along(mesh, placements, rank, summed):
        result = _across_ranks(options, own, groups, count, is_total=not kept)
    else:
        result = operators.call(options, own)[0]

    if out is None:
        whole: Tensor = shards.from_local(result, mesh, result_placements, shape)
        return whole
    if shards.is_member(mesh):
        target.copy_(result.view(target.shape))
    return out


def _layout_of(
    options: Options, operands: Sequence[Tensor], out: Tensor | None
) -> tuple[Mesh, Sequence[Placement]]:
    """Return the mesh, and the placements to follow: the first DTensor's, unless that is broadcast."""
    named = dict(zip(checks.operand_names(options), operands, strict=True))
    if options.by:
        named[options.by.name] = options.by.labels
    spread: dict[str, DTensor] = {
        name: given for name, given in {**named, "out": out}.items() if shards.is_dtensor(given)
    }
    (first_name, first), *others = spread.items()
    for name, other in others:
        if other.device_mesh != first.device_mesh:
            raise ValueError(f"{name} and {first_name} are on different meshes; put them on the same one")
    if options.by and options.by.name in spread and not shards.is_whole(options.by.labels):
        raise ValueError(f"by takes a plain or replicated {options.by.name}; pass its .full_tensor()")
    if first is not out and first.shape == operands[0].shape:
        return first.device_mesh, first.placements
    return first.device_mesh, shards.replicated(first.device_mesh)


def _check_can_meet(
    options: Options, mesh: Mesh, placements: Sequence[Placement], shape: torch.Size, count: int
) -> None:
    is_exact = options.precision == "exact"
    check_count("the input", count, is_exact)
    check_count("the input", prod(shape), is_exact=False)
    split = {
        shards.sharded_dim(own, len(shape)) for axis, own in enumerate(placements) if mesh.size(axis) > 1
    }
    crossed = [dim for dim in options.dim or () if dim in split]
    if crossed and options.by:
        raise ValueError(
            f"dim {crossed[0]} is sharded, and by cannot group rows across ranks; "
            "redistribute the tensor so that this dim is whole"
        )
    if crossed and is_exact and len(options.dim or ()) < len(shape):
        raise ValueError(
            f"dim {crossed[0]} is sharded, and only a total can be exact across ranks; "
            "redistribute the tensor so that this dim is whole, or use precision='high'"
        )


def _across_ranks(
    options: Options, own: Sequence[Tensor], groups: RankGrid, count: int, is_total: bool
) -> Tensor:
    assert options.dtype is not None
    types = [operand.dtype for operand in own[: 1 + options.weighted]]
    if not (is_total and states.is_needed(options.precision, options.dtype, *types)):
        return _from_subtotals(options, options.dtype, own, groups, count)
    result = _from_states(options, options.dtype, own, groups, count)
    if torch.is_grad_enabled() and any(operand.requires_grad for operand in own):
        result = _ValueOf.apply(result, _from_subtotals(options, options.dtype, own, groups, count))
    return result


def _from_states(
    options: Options, dtype: torch.dtype, own: Sequence[Tensor], groups: RankGrid, count: int
) -> Tensor:
    sums, parts = _sums_behind(options, own), 1 + dtype.is_complex
    totals = states.zero(own[0].device, parts + len(sums) - 1)
    for (term, operands), targets in zip(sums, totals.split(parts), strict=True):
        subtotals.add_to_states(targets, term, operands[:1], operands[1:])
    ranks.add_states(totals, groups)
    return epilogues.of_states(options, dtype, totals, count).view((1,) * own[0].dim() * options.keepdim)


def _from_subtotals(
    options: Options, dtype: torch.dtype, own: Sequence[Tensor], groups: RankGrid, count: int
) -> Tensor:
    if options.is_weighted_mean and own[1].requires_grad and torch.is_grad_enabled():
        return _mean_with_learned_weights(options, dtype, own, groups, count)
    wide = epilogues.subtotal_type(dtype)
    pieces = [subtotals.pieces_of(*plain, wide, count) for plain in _sums_behind(options, own)]
    if options.sink == "total":
        return ranks.total(pieces[0], groups, dtype)
    if len(pieces) == 1:
        return epilogues.of_totals(options, dtype, ranks.total(pieces[0], groups, wide), count)
    totals, divisors = ranks.total(pad_sequence(pieces), groups, wide)
    return epilogues.of_totals(options, dtype, totals, divisors.real)


def _mean_with_learned_weights(
    options: Options, dtype: torch.dtype, own: Sequence[Tensor], groups: RankGrid, count: int
) -> Tensor:
    """The divisors meet first, to mask the empty outputs. Their zero gradient times a NaN would be NaN."""
    own = [own[0], own[1].double(), *own[2:]]  # their gradient is a difference, which must not be narrow
    (terms, operands), of_weights = _sums_behind(options, own)
    divisors = ranks.total(subtotals.pieces_of(*of_weights, torch.float64, count), groups, torch.float64)
    mask = (divisors != 0).view(checks.result_shape(own[0].shape, options.dim, keepdim=True))
    operands = [*operands[:2], mask & operands[2] if terms.masked else mask]
    wide = epilogues.subtotal_type(dtype)
    totals = ranks.total(
        subtotals.pieces_of(terms._replace(masked=True), operands, wide, count), groups, wide
    )
    return epilogues.of_totals(options, dtype, totals, divisors)


def _sums_behind(options: Options, own: Sequence[Tensor]) -> list[tuple[Options, Sequence[Tensor]]]:
    """Return the plain sums that the result follows from: of the terms, and then any that gives a divisor."""
    terms = options._replace(sink="total", empty=None, default_float=None)
    if not (options.sink == "mean" and options.has_divisors):
        return [(terms, own)]
    values, weights, masks = own[0], own[1] if options.weighted else None, own[1 + options.weighted :]
    if options.ignore_nan:
        masks = [counted(values, weights, masks[0] if masks else None)]
    terms = terms._replace(ignore_nan=False, masked=bool(masks))
    if weights is None:
        return [(terms, [values, *masks]), (terms._replace(masked=False), [masks[0].expand(values.shape)])]
    divisors = terms._replace(weighted=False), [weights.expand(values.shape), *masks]
    return [(terms, [values, weights, *masks]), divisors]


class _ValueOf(torch.autograd.Function):
    """An exact result, with the derivatives of the same sum in float64."""

    @staticmethod
    def forward(ctx: Any, exact: Tensor, rough: Tensor) -> Tensor:
        return exact.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
