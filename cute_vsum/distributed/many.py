"""Sums over a list that holds DTensors. Every rank gets a plain tensor, and no gradient flows through it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_vsum.distributed import epilogues, ranks, shards, shares, subtotals
from cute_vsum.distributed.kinds import Kind, kinds_of
from cute_vsum.distributed.shares import Share
from cute_vsum.ops import operators
from cute_vsum.runtime import checks, lists, states
from cute_vsum.runtime.options import Options
from cute_vsum.support.torch_private import is_watched


@ranks.between_graphs
def run_list(
    options: Options, tensors: Sequence[Tensor], out: Tensor | None, kinds: Sequence[Kind] = ()
) -> Tensor:
    """Sum tensors of any meshes and devices, whose kinds may be known. Plain ones count as replicated."""
    kinds = kinds or checked_kinds(tensors)
    dtype = check(options, tensors, kinds, out)
    if not tensors:
        return delivered(torch.zeros(checks.list_shape(options, 0), dtype=dtype), out)
    options, device = options.resolved(None, dtype), tensors[0].device
    with torch.no_grad(), shares.all_present(tensors, kinds) as found:
        if options.form == "each":
            result = _each(options, dtype, found, device)
        elif len(found) == 1 and not found[0].groups:
            result = _sum_here(options, found[0].tensors)
        else:
            result = _result(options, dtype, *met_subtotals(options, dtype, found, device))
    return delivered(result, out)


def checked_kinds(tensors: Sequence[Tensor]) -> list[Kind]:
    if not all(issubclass(own, Tensor) for own in set(map(type, tensors))):
        for position, tensor in enumerate(tensors):
            checks.check_tensor(tensor, f"tensors[{position}]")
    return kinds_of(tensors)


def check(
    options: Options, tensors: Sequence[Tensor], kinds: Sequence[Kind], out: Tensor | None
) -> torch.dtype:
    """Return the result type."""
    result = checks.check_list(options, tensors, [kind.positions[0] for kind in kinds], out, any_devices=True)
    if checks.needs_derivative(tensors):
        raise RuntimeError(
            "no gradient flows through a list of DTensors or through group, and a tensor requires grad; "
            "call under torch.no_grad(), or on one DTensor at a time"
        )
    if out is not None:
        checks.check_no_derivative([out])
        shards.target_of(out)
    return checks.DTYPES[result]


def delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    target = shards.target_of(out)
    target.copy_(result.view(target.shape))
    return out


def met_subtotals(
    options: Options, dtype: torch.dtype, found: Sequence[Share], device: torch.device
) -> tuple[Tensor | None, Tensor]:
    """Return the states of the shares that need them, if any, and a vector of all ranks' other subtotals."""
    wide = epilogues.subtotal_type(dtype)
    exact, rough = None, [torch.empty(0, dtype=wide, device=device)]
    for share in found:
        if states.is_needed(options.precision, dtype, share.tensors[0].dtype):
            own = _met_states(options, dtype, [share.tensors], share.groups)[0].to(device)
            if share.counts:
                exact = own if exact is None else exact + own
        else:
            own = _sum_here(options._replace(dtype=wide, sink="total"), share.tensors)
            own = ranks.gather(own[None], share.groups).to(device)
            if share.counts:
                rough.append(own)
    return exact, torch.cat(rough)


def joined(exact: Tensor | None, rough: Tensor) -> Tensor:
    """Return what `met_subtotals` gave as one vector."""
    return (
        rough
        if exact is None
        else torch.cat([rough, epilogues.of_states(Options(), rough.dtype, exact)[None]])
    )


def met_maxima(found: Sequence[Share], device: torch.device) -> Tensor:
    """Return a float64 vector whose maximum is the largest magnitude in the shares, or zero."""
    maxima = [torch.zeros(1, dtype=torch.float64, device=device)]
    for share in found:
        filled = [tensor for tensor in share.tensors if tensor.numel()] or [share.tensors[0].new_zeros(1)]
        own = torch.nn.utils.get_total_norm(filled, torch.inf).double()[None]
        maxima.append(ranks.gather(own, share.groups).to(device))
    return torch.cat(maxima)


def _result(options: Options, dtype: torch.dtype, exact: Tensor | None, rough: Tensor) -> Tensor:
    if exact is not None and not len(rough):
        return epilogues.of_states(options, dtype, exact)
    return epilogues.of_subtotals(joined(exact, rough), dtype, options.sink)


def _each(options: Options, dtype: torch.dtype, found: Sequence[Share], device: torch.device) -> Tensor:
    by_position: dict[int, Tensor] = {}
    for share in found:
        if not share.groups:
            results = _sum_here(options, share.tensors)
        elif states.is_needed(options.precision, dtype, share.tensors[0].dtype):
            met = _met_states(options, dtype, [[tensor] for tensor in share.tensors], share.groups)
            results = torch.stack([epilogues.of_states(options, dtype, own) for own in met])
        else:
            own = _sum_here(
                options._replace(dtype=epilogues.subtotal_type(dtype), sink="total"), share.tensors
            )
            results = epilogues.of_subtotals(ranks.gather(own[None], share.groups), dtype, options.sink)
        if len(found) == 1 and share.positions == sorted(share.positions):
            return results
        by_position.update(zip(share.positions, results.to(device).unbind(), strict=True))
    ordered = [by_position[position] for position in sorted(by_position)]
    return torch.stack(ordered) if ordered else torch.empty(0, dtype=dtype, device=device)


def _met_states(
    options: Options, dtype: torch.dtype, sublists: Sequence[Sequence[Tensor]], groups: ranks.RankGrid
) -> Tensor:
    """Return the states of each sublist, added over the ranks."""
    totals = states.zero(sublists[0][0].device, len(sublists), 1 + dtype.is_complex)
    for targets, tensors in zip(totals, sublists, strict=True):
        subtotals.add_to_states(targets, options, tensors)
    ranks.add_states(totals, groups)
    return totals


def _sum_here(options: Options, tensors: Sequence[Tensor]) -> Tensor:
    """A shard may be a subclass, such as the result of a collective that has yet to finish."""
    call = None if is_watched() else lists.prepared(options, tensors, None)
    return (operators.call(options, tensors) if call is None else call.run(tensors))[0]
