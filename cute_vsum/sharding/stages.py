"""Norms over a process group whose ranks hold different tensors, as the stages of a pipeline do.

The ranks may differ in the number and types of their tensors, so what they exchange depends on neither.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import nan

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.ir import Listed, Reduction
from cute_vsum.ops import exact_states
from cute_vsum.runtime import states
from cute_vsum.sharding import many, ranks, shards, shares, subtotals
from cute_vsum.sharding.ranks import Group
from cute_vsum.sharding.shares import kinds_of
from cute_vsum.support import Tensors

Convert = Callable[[Tensors], Tensors]  # into types that a list can hold


@ranks.between_graphs
def run_across(
    group: Group, reduction: Reduction, tensors: Tensors, out: Tensor | None, convert: Convert
) -> Tensor:
    """Return one norm of all the ranks' tensors, as `convert` gives them."""
    group = ranks.checked_group(group)
    if reduction.mapping == Listed(each=True):
        raise ValueError("each does not go with group, whose ranks hold different tensors; leave group out")
    device, is_exact = _device_of([*tensors, out], group), reduction.precision == "exact"
    meet = partial(_met_state if is_exact else _met_values, group)
    with _joining_on_failure(meet, device):
        tensors = convert(tensors)
        kinds = many.checked_kinds(tensors)
        dtype = many.check(reduction, tensors, kinds, out)
        with torch.no_grad():
            found = shares.counted_in(group, tensors, kinds)
            exact, rough = many.met_subtotals(reduction, torch.float64, found, device)
            own = exact if is_exact else subtotals.rounded(many.joined(exact, rough), torch.float64)[None]
    if reduction.result is None and out is None:
        dtype = torch.promote_types(dtype, torch.float32)
    finish = subtotals.of_states if is_exact else subtotals.rounded
    result = finish(meet(rough if own is None else own), dtype.to_real(), reduction.epilogue)
    return many.delivered(result.to(dtype), out)


def largest(group: "Group | None", tensors: Tensors, convert: Convert) -> Tensor:
    """Return the infinity norm in float64: of this rank's tensors, or of all of a group's."""
    communicates = group is not None or shards.has_dtensor(tensors)
    return (_largest_between_graphs if communicates else _largest)(group, tensors, convert)


def _largest(group: "Group | None", tensors: Tensors, convert: Convert) -> Tensor:
    if group is None:
        tensors = convert(tensors)
        with shares.all_present(tensors, kinds_of(tensors)) as found:
            return many.met_maxima(found, tensors[0].device).amax()
    group = ranks.checked_group(group)
    device, meet = _device_of(tensors, group), partial(_met_values, group)
    with _joining_on_failure(meet, device):
        tensors = convert(tensors)
        own = many.met_maxima(shares.counted_in(group, tensors, kinds_of(tensors)), device)
    return meet(own.amax(0, keepdim=True)).amax()


_largest_between_graphs = ranks.between_graphs(_largest)


@ranks.between_graphs
def listed_for(group: Group, is_exact: bool, make_list: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Return this rank's tensors for `run_across` or `largest`. If they cannot be listed, join and raise."""
    group = ranks.checked_group(group)
    try:
        return make_list()
    except Exception:
        meet = partial(_met_state if is_exact else _met_values, group)
        with _joining_on_failure(meet, _device_of((), group)):
            raise


def _device_of(tensors: Sequence[object], group: Group) -> torch.device:
    """The device picks the backend, so a rank with no tensor must take the one that the others use."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and not tensor.is_meta:
            return tensor.device
    backends = dist.get_backend_config(group)
    uses_gpu = "cuda:" in backends and ("cpu:" not in backends or torch.cuda.is_initialized())
    return torch.device("cuda", torch.cuda.current_device()) if uses_gpu else torch.device("cpu")


@contextmanager
def _joining_on_failure(meet: Callable[[Tensor], Tensor], device: torch.device) -> Iterator[None]:
    """The other ranks cannot know that this one's tensors are refused. They get NaN rather than wait."""
    try:
        yield
    except Exception:
        with suppress(RuntimeError):  # the first error says more
            meet(torch.full((1,), nan, dtype=torch.float64, device=device))
        raise


def _met_values(group: Group, own: Tensor) -> Tensor:
    return ranks.gather(own, [group])


def _met_state(group: Group, own: Tensor) -> Tensor:
    """Take a state, or float64 values in place of one."""
    if own.is_floating_point():
        values, own = own, states.zero(own.device, 1)
        exact_states.add(own[0], exact_states.into_state(Reduction()), [values])
    ranks.add_states(own, [group])
    return own
