"""Takes an output's unrounded totals: applies the epilogue, rounds once, and stores."""

from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Float64, Int64, Uint64, cute

from cute_vsum.ir import dtypes
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.ir.enclosures import Enclosure
from cute_vsum.kernels.finish import repair
from cute_vsum.kernels.load import vectors
from cute_vsum.kernels.primitives import functions, memory, rounding
from cute_vsum.kernels.primitives.arithmetic import joined, where
from cute_vsum.kernels.primitives.memory import Words
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.spec import VECTOR_BYTES, KernelSpec


class Target(NamedTuple):
    out: Int64
    auxiliaries: tuple[Int64, ...]
    workspace: Int64
    count: Any  # terms for each output, as `count_of` gives them
    numbers: tuple[Float64, ...]
    term_numbers: tuple[Any, ...] = ()
    narrow_numbers: tuple[Float32, ...] = ()  # the epilogue's again, where float64 is avoided


class Result(NamedTuple):
    bits: list[Any]  # of each part
    auxiliaries: list[Any]  # a Float64 or an `Enclosure` for each
    undecided: Boolean


def target_of(spec: KernelSpec, given: Arguments, count: Any = 0) -> Target:
    data, own = given.data, vectors.term_numbers(spec, given)
    numbers = data.numbers if spec.accumulator.avoids_float64 else ()
    narrow = tuple(rounding.on_the_way(spec.problem.result_scalar, number) for number in numbers)
    return Target(
        data.out, data.auxiliaries, given.workspace, count_of(spec, count), data.numbers, own, narrow
    )


def count_of(spec: KernelSpec, count: Any) -> Any:
    return Int64(count) if spec.accumulator.avoids_float64 else Float64(count)


def result_of(spec: KernelSpec, totals: list[Any], target: Target) -> Result:
    """Take each channel's total: a number, or the leading bits of limbs."""
    values, auxiliaries = spec.problem.outcome(functions, totals, Float64(target.count), target.numbers)
    bits = [rounding.result_bits(spec.problem.result_scalar, value, spec.arch) for value in values]
    return Result(bits, auxiliaries, Boolean(False))


def marked(spec: KernelSpec, result: Result) -> Result:
    """Show a later launch that a result is undecided, unless this one will see to it."""
    first, *others = result.bits
    if spec.is_bounds and spec.fallback is None:
        first = where(result.undecided, _mark(spec), first)
    return result._replace(bits=[first, *others])


def store(
    spec: KernelSpec, results: list[Result], target: Target, output: Int64, stride: Int64 | int = 1
) -> Boolean:
    """Store the results of one output, or of a vector of them. Tell whether any is undecided."""
    if spec.problem.term.results > 1:
        for part, out in enumerate((target.out, *target.auxiliaries)):
            _store_bits(
                spec, [result.bits[part:] for result in results], target._replace(out=out), output, stride
            )
        return Boolean(False)
    _store_bits(spec, [result.bits for result in results], target, output, stride)
    for place, (address, name) in enumerate(zip(target.auxiliaries, spec.problem.auxiliaries, strict=True)):
        for item, result in enumerate(results):
            _store_auxiliary(name, result.auxiliaries[place], address, output + item * stride)
    undecided = reduce(or_, (result.undecided for result in results))
    if spec.is_bounds and spec.fallback is None:
        repair.ask(target.workspace, undecided)
    return undecided


def peek(spec: KernelSpec, target: Target, output: Int64, present: Boolean) -> Words:
    """Start to load a stored result, for `is_marked`."""
    address = _result_pointer(spec, target, output).toint()
    return memory.load_words(address, TYPES[spec.problem.result_scalar].size, present, False)


def is_marked(spec: KernelSpec, words: Words) -> Boolean:
    bits = Uint64(words[0]) if len(words) == 1 else joined(*words)
    return bits == Uint64(_mark(spec))


def _mark(spec: KernelSpec) -> Any:
    """Return a NaN that no result has."""
    scalar = spec.problem.result_scalar
    return memory.UNSIGNED[TYPES[scalar].size](rounding.NAN_BITS[scalar] | 1)


@cute.jit
def _store_auxiliary(name: str, value: Any, address: Int64, output: Int64) -> None:
    if address != 0:
        number = _number_of(name, value)
        memory.pointer(number.dtype, address)[output] = number


def _number_of(name: str, value: Any) -> Any:
    if isinstance(value, Enclosure):
        return functions.convert(value.value, name) + functions.convert(
            (value.above - value.below) * 0.5, name
        )
    return functions.convert(value, name)


def _result_pointer(spec: KernelSpec, target: Target, output: Int64) -> cute.Pointer:
    unsigned = memory.UNSIGNED[TYPES[spec.problem.result_scalar].size]
    return memory.pointer(unsigned, target.out + output * TYPES[spec.problem.result].size)


def _store_bits(
    spec: KernelSpec, outputs: list[list[Any]], target: Target, output: Int64, stride: Any
) -> None:
    is_complex = dtypes.is_complex(spec.problem.result)
    scalars = [[*bits, bits[0].dtype(0)][: 1 + is_complex] for bits in outputs]
    size = len(outputs) * TYPES[spec.problem.result].size
    if len(outputs) > 1 and size >= 4:
        _store_vector(spec, scalars, target, output, stride, min(size, VECTOR_BYTES))
    else:
        _store_apart(spec, scalars, target, output, stride)


@cute.jit
def _store_vector(
    spec: KernelSpec, scalars: list[list[Any]], target: Target, output: Int64, stride: Int64, alignment: int
) -> None:
    address = _result_pointer(spec, target, output).toint()
    if (stride == 1) & ((address & (alignment - 1)) == 0):
        memory.store_packed(address, [scalar for parts in scalars for scalar in parts])
    else:
        _store_apart(spec, scalars, target, output, stride)


def _store_apart(
    spec: KernelSpec, scalars: list[list[Any]], target: Target, output: Int64, stride: Any
) -> None:
    for item, parts in enumerate(scalars):
        for part, bits in enumerate(parts):
            _result_pointer(spec, target, output + item * stride)[part] = bits
