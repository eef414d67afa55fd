"""Sums over a list that holds DTensors. Every rank gets a plain tensor, and no gradient flows through it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import NO_EXTRAS, ROUND, Extras, Listed, Reduction
from cute_vsum.ops import operator
from cute_vsum.runtime import checks, memory, states
from cute_vsum.runtime.torch_types import DTYPES, NAMES
from cute_vsum.sharding import ranks, shards, shares, subtotals
from cute_vsum.sharding.shares import Kind, Share, kinds_of
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import PLAIN_TYPES, is_watched


@ranks.between_graphs
def run_list(
    reduction: Reduction,
    tensors: Tensors,
    out: Tensor | None,
    kinds: Sequence[Kind] = (),
    extras: Extras = NO_EXTRAS,
) -> Tensor:
    """Sum tensors of any meshes and devices, whose kinds may be known. Plain ones count as replicated."""
    kinds = kinds or checked_kinds(tensors)
    dtype, each = check(reduction, tensors, kinds, out), reduction.mapping == Listed(each=True)
    if not tensors:
        return delivered(torch.zeros((0,) * each, dtype=dtype), out)
    reduction, device = reduction.replaced(result=NAMES[dtype]), tensors[0].device
    with torch.no_grad(), shares.all_present(tensors, kinds) as found:
        if each:
            result = _each(reduction, extras, dtype, found, device)
        elif len(found) == 1 and not found[0].groups:
            result = _sum_here(reduction, found[0].tensors, extras)
        else:
            exact, rough = met_subtotals(reduction, dtype, found, device, extras)
            if exact is not None and not len(rough):
                result = subtotals.of_states(exact, dtype, reduction.epilogue)
            else:
                result = subtotals.rounded(joined(exact, rough), dtype, reduction.epilogue)
    return delivered(result, out)


def checked_kinds(tensors: Tensors) -> list[Kind]:
    if not all(issubclass(own, Tensor) for own in set(map(type, tensors))):
        for position, tensor in enumerate(tensors):
            checks.check_tensor(tensor, f"tensors[{position}]")
    return kinds_of(tensors)


def check(reduction: Reduction, tensors: Tensors, kinds: Sequence[Kind], out: Tensor | None) -> torch.dtype:
    """Return the result type."""
    firsts = [kind.positions[0] for kind in kinds]
    result = checks.check_types(reduction, tensors, out, firsts, apart=True)
    checks.check_shapes(reduction, tensors, out, None)
    if checks.needs_derivative(tensors):
        raise RuntimeError(
            "no gradient flows through a list of DTensors or through group, and a tensor requires grad; "
            "call under torch.no_grad(), or on one DTensor at a time"
        )
    if out is not None:
        checks.check_no_derivative([out])
        shards.target_of(out)
    return DTYPES[result]


def delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    target = shards.target_of(out)
    target.copy_(result.view(target.shape))
    return out


def met_subtotals(
    reduction: Reduction,
    dtype: torch.dtype,
    found: Sequence[Share],
    device: torch.device,
    extras: Extras = NO_EXTRAS,
) -> tuple[Tensor | None, Tensor]:
    """Return the states of the shares that need them, if any, and a vector of all ranks' other subtotals."""
    wide = subtotals.subtotal_type(dtype, reduction.epilogue)
    exact, rough = None, [torch.empty(0, dtype=wide, device=device)]
    for share in found:
        are_states, met = _met(reduction, extras, dtype, share, [share.tensors])
        if share.counts and are_states:
            exact = met[:, 0].to(device) if exact is None else exact + met[:, 0].to(device)
        elif share.counts:
            rough.append(met.to(device))
    return exact, torch.cat(rough)


def joined(exact: Tensor | None, rough: Tensor) -> Tensor:
    """Return what `met_subtotals` gave as one vector."""
    return rough if exact is None else torch.cat([rough, subtotals.of_states(exact, rough.dtype)[None]])


def met_maxima(found: Sequence[Share], device: torch.device) -> Tensor:
    """Return a float64 vector whose maximum is the largest magnitude in the shares, or zero."""
    maxima = [torch.zeros(1, dtype=torch.float64, device=device)]
    for share in found:
        filled = [tensor for tensor in share.tensors if tensor.numel()] or [share.tensors[0].new_zeros(1)]
        own = torch.nn.utils.get_total_norm(filled, torch.inf).double()[None]
        maxima.append(ranks.gather(own, share.groups).to(device))
    return torch.cat(maxima)


def _each(
    reduction: Reduction, extras: Extras, dtype: torch.dtype, found: Sequence[Share], device: torch.device
) -> Tensor:
    by_position: dict[int, Tensor] = {}
    for share in found:
        results = _each_of(reduction, extras, dtype, share)
        if len(found) == 1 and share.positions == sorted(share.positions):
            return results
        by_position.update(zip(share.positions, results.to(device).unbind(), strict=True))
    ordered = [by_position[position] for position in sorted(by_position)]
    return torch.stack(ordered) if ordered else torch.empty(0, dtype=dtype, device=device)


def _each_of(reduction: Reduction, extras: Extras, dtype: torch.dtype, share: Share) -> Tensor:
    if not share.groups:
        return _sum_here(reduction, share.tensors, extras)
    are_states, met = _met(reduction, extras, dtype, share, [[tensor] for tensor in share.tensors])
    if are_states:
        return subtotals.of_states(met, dtype, reduction.epilogue)
    return subtotals.rounded(met, dtype, reduction.epilogue)


def _met(
    reduction: Reduction, extras: Extras, dtype: torch.dtype, share: Share, sublists: list[Any]
) -> tuple[bool, Tensor]:
    """Return each sublist's states, added over the ranks; or else every rank's subtotals. Tell which."""
    wide = subtotals.subtotal_type(dtype, reduction.epilogue)
    if not states.is_needed(reduction.precision, dtype, share.tensors[0].dtype):
        own = _sum_here(reduction._replace(result=NAMES[wide], epilogue=ROUND), share.tensors, extras)
        return False, ranks.gather(own[None], share.groups)
    totals = states.zero(share.tensors[0].device, 1 + wide.is_complex, len(sublists))
    for targets, tensors in zip(totals.unbind(1), sublists, strict=True):
        subtotals.add_to_states(targets, reduction, tensors, (), extras)
    ranks.add_states(totals, share.groups)
    return True, totals


def _sum_here(reduction: Reduction, tensors: Tensors, extras: Extras) -> Tensor:
    """A shard may be a subclass, such as the result of a collective that has yet to finish."""
    are_plain = PLAIN_TYPES.issuperset(map(type, tensors)) and memory.are_plain(tensors[:1])  # on one device
    return operator.result(reduction, tensors, extras, are_plain and not is_watched())
