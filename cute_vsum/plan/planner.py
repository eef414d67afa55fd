"""The planner's front: from a checked request and its operands' strides to a plan."""

from math import prod
from typing import NamedTuple

from cute_vsum.plan import dtypes, fixed_point
from cute_vsum.plan.dense import plan_span, plan_table
from cute_vsum.plan.dtypes import STATE, TYPES
from cute_vsum.plan.layout import Axis, coalesce
from cute_vsum.plan.spec import KernelSpec, Plan
from cute_vsum.plan.strided import interleave, plan_strided
from cute_vsum.plan.tuning import Card


class Request(NamedTuple):
    """What to compute, with every option checked and resolved."""

    element: str
    result: str
    dims: tuple[int, ...] | None = None  # sorted and not negative; None sums everything, in any order
    precision: str = "high"
    strategy: str = "auto"
    transform: str | None = None


class View(NamedTuple):
    """Where a tensor's elements are, and the signs that torch has yet to apply to them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool = False
    conjugated: bool = False


def plan_sum(request: Request, source: View, target: View, aligned: bool, card: Card) -> Plan:
    """Plan a sum into a `target` that has elements. `aligned` says that `source` starts on a packet."""
    dims = range(len(source.shape)) if request.dims is None else request.dims
    size = TYPES[request.element].size
    spec = _arithmetic(request, source, target, prod(source.shape[dim] for dim in dims), card)

    out_size = spec.result_bytes * (2 if dtypes.is_complex(request.result) else 1)
    # Leaving out extents of 1 lines the two views up, with or without keepdim.
    out_strides = (stride for extent, stride in zip(target.shape, target.strides, strict=True) if extent != 1)
    kept = [
        Axis(extent, stride * size, next(out_strides) * out_size)
        for dim, (extent, stride) in enumerate(zip(source.shape, source.strides, strict=True))
        if dim not in dims and extent != 1
    ]
    # Peeling makes the order depend on the address, which a row's must not.
    may_peel = not kept and (request.dims is None or len(request.dims) > 1 or spec.is_exact)
    if dtypes.is_complex(request.element):
        kept.append(Axis(2, spec.element_bytes, spec.result_bytes))
    kept = coalesce(kept)
    summed = coalesce(Axis(source.shape[dim], source.strides[dim] * size) for dim in dims)
    if not summed or summed[0].extent == 0:
        summed = [Axis(0 if summed else 1, size)]

    is_dense = len(summed) == 1 and summed[0].stride == size
    if may_peel and is_dense and (not kept or interleave(spec, kept, summed)):
        return plan_span(spec._replace(width=size // spec.element_bytes), summed[0].extent * size, card)
    return plan_strided(spec, kept, summed, aligned, card)


def plan_many(request: Request, count: int, size: int, target: View, card: Card) -> Plan:
    """Plan one total over `count` dense real tensors of `size` bytes in all."""
    elements = size // TYPES[request.element].size
    return plan_table(_arithmetic(request, View((), ()), target, elements, card), count, size, card)


def _arithmetic(request: Request, source: View, target: View, count: int, card: Card) -> KernelSpec:
    """Return a spec that says what is computed, and not yet how it is loaded."""
    element = TYPES[request.element].scalar
    accumulator = dtypes.choose_accumulator(
        element, request.result, request.precision, request.transform, count
    )
    if accumulator in dtypes.EXACT_ACCUMULATORS and count > fixed_point.MAX_ELEMENTS:
        raise ValueError(
            f"an exact sum takes at most 2**40 elements a call, and this view has {count}; "
            "add it to an ExactSum in pieces"
        )
    real = (source.negated and request.transform is None) != target.negated
    imaginary = real != (dtypes.is_complex(request.element) and source.conjugated != target.conjugated)
    return KernelSpec(
        "sum",
        card.arch,
        element=element,
        result=STATE if request.result == STATE else TYPES[request.result].scalar,
        zero_imaginary=dtypes.is_complex(request.result) and not dtypes.is_complex(request.element),
        negate=(real, imaginary),
        transform=request.transform,
        accumulator=accumulator,
        # One launch was the fastest repeatable finish at every size measured.
        finish="single_pass" if request.strategy == "auto" else request.strategy,
    )
