"""Finds the call that was prepared for tensors like these, for less than it costs to read two of their facts.

Tensors are alike if their class, type, device, layout, number of dimensions, negative and conjugate bits,
inference flag and `requires_grad` agree, and autocast and torch's tracers and transforms treat them alike.
A prepared call may rely on those. From the second time that a shape comes, it has a call of its own, which
may rely on the shapes and strides too. Anything else is checked on every run.

The key is the reduction. A public function may use its arguments instead, to spare building that each time.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from cute_vsum.ir import NO_EXTRAS, Extras, Reduction
from cute_vsum.runtime.layout import picker
from cute_vsum.runtime.prepared import PreparedCall, Results
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors, torch_private
from cute_vsum.support.torch_private import PLAIN_TYPES, is_traced

MAX_LOAD = 4096  # shapes and calls; the call of a long list counts for more
MAX_VARIANTS = 16  # of one shape

Variants = Sequence[tuple[Callable[..., bool], PreparedCall]]  # each with the test that its tensors pass

# By key, then by the number of tensors, which is negative with `out`, and any shape and size.
_calls: dict[Hashable, dict[Hashable, Variants]] = {}
_load = 0
_is_nested = attrgetter("is_nested")


def find(key: Hashable, tensors: Tensors, out: Tensor | None, size: Any) -> PreparedCall | None:
    """Return any call that `prepare` kept for such arguments, in such a state of torch."""
    global _load
    if is_traced():
        return None
    try:
        known, first, count = _calls[key], tensors[0], len(tensors)
        if type(first) not in PLAIN_TYPES:
            return None
        if count > 1 and (not PLAIN_TYPES.issuperset(map(type, tensors)) or any(map(_is_nested, tensors))):
            return None
        everything = tensors
        if out is not None:
            if type(out) not in PLAIN_TYPES or out.is_nested:
                return None
            everything, count = (*tensors, out), -count
        variants = known.get(own := (count, first.shape, size))
    except (LookupError, TypeError, RuntimeError):  # no tensor, an option with no hash, or a nested shape
        return None
    if variants is None:
        known[own], _load = (), _load + 1
        if _load > MAX_LOAD:
            clear()
    else:
        for matches, call in variants:
            if matches(*everything):
                return call
    for matches, call in known.get(count, ()):
        if matches(*everything):
            if variants is not None:
                call = call.for_shapes_of(tensors, out, size)
                _keep(key, own, everything, call)
            return call
    return None


def prepare(
    key: Hashable, reduction: Reduction, tensors: Tensors, out: Tensor | None, size: Any
) -> PreparedCall:
    """Check a reduction of at least one tensor, and keep its call unless torch is being watched."""
    call = PreparedCall(TypedReduction(reduction, tensors, out))
    everything, count = (tensors, len(tensors)) if out is None else ((*tensors, out), -len(tensors))
    if PLAIN_TYPES.issuperset(map(type, everything)) and _keep(key, count, everything, call):
        _calls.get(key, {}).setdefault((count, tensors[0].shape, size), ())
    return call


def run(
    reduction: Reduction,
    tensors: Tensors,
    out: Tensor | None = None,
    extras: Extras = NO_EXTRAS,
    with_auxiliaries: bool = False,
) -> Results:
    """Sum tensors that have memory, whatever their class, with no regard to gradients or torch's modes."""
    size = extras.size
    call = find(reduction, tensors, out, size) or prepare(reduction, reduction, tensors, out, size)
    return call.run(tensors, out, extras, with_auxiliaries)


def clear() -> None:
    global _load
    _calls.clear()
    _load = 0


def _keep(key: Hashable, own: Hashable, tensors: Tensors, call: PreparedCall) -> bool:
    global _load
    if (matches := _matcher(tensors, any_shape=isinstance(own, int))) is None:
        return False
    if _load >= MAX_LOAD:
        clear()
    known, _load = _calls.setdefault(key, {}), _load + 1 + min(len(tensors) // 16, 63)
    known[own] = [(matches, call), *known.get(own, ())][:MAX_VARIANTS]
    return True


def _matcher(tensors: Tensors, any_shape: bool) -> Callable[..., bool] | None:
    """Torch's test fails if it is given one tensor twice, so repeats are compared by identity."""
    firsts: dict[int, int] = {}
    originals = [firsts.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]
    matches = torch_private.matcher([tensors[position] for position in firsts.values()], any_shape)
    if matches is None or len(firsts) == len(tensors):
        return matches
    repeats = [position for position, original in enumerate(originals) if position != original]
    pick_firsts, pick_repeats = picker(list(firsts.values())), picker(repeats)
    pick_originals = picker([originals[position] for position in repeats])
    return lambda *given: (
        all(map(is_, pick_repeats(given), pick_originals(given))) and matches(*pick_firsts(given))
    )
