"""What follows from a call's options, types, device and rank, and so serves every shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_vsum.cpu import CpuGroupsLauncher, CpuLauncher, Summation
from cute_vsum.ir import dtypes
from cute_vsum.ir.problem import FIXED_POINT, Problem, choose_accumulator, most_int64_terms
from cute_vsum.ir.terms import TRANSFORMS, Term
from cute_vsum.launcher import GroupsLauncher, Launcher, allocator_for
from cute_vsum.plan.superaccumulator import LOG_MAX_TERMS
from cute_vsum.runtime import checks
from cute_vsum.runtime.checks import COMPLEX, DTYPES, NAMES
from cute_vsum.runtime.memo import picker
from cute_vsum.runtime.options import Options

LOG_MAX_ELEMENTS = 48  # in one call; only an expanded view can have more
MAX_RECIPES = 1024


class Recipe:
    def __init__(self, options: Options, operands: Sequence[Tensor], out: Tensor | None) -> None:
        dims, result = checks.check_kinds(options, operands, out)
        tensor = operands[0]
        self.options, self.names = options, checks.operand_names(options)
        self.later_operands = tuple(range(1, len(operands)))
        self.summed_dims = range(tensor.dim()) if dims is None else dims
        self.kept_dims = [dim for dim in range(tensor.dim()) if dim not in self.summed_dims]
        self.is_total, self.has_result_dims = dims is None, bool(self.kept_dims) or options.keepdim
        self.result_shape: Any = (
            partial(checks.result_shape, dims=dims, keepdim=True)
            if options.keepdim
            else picker(self.kept_dims)
        )
        self.problem = problem = problem_of(options, operands, result)
        self.dtype, self.divisor_dtype = DTYPES[result], DTYPES[problem.divisor]
        self.has_divisors = problem.has_divisors
        self.has_memory = not tensor.is_meta
        # The bytes of an element of each operand, and of the result.
        *self.sizes, self.result_size = (
            dtypes.TYPES[name].size * self.has_memory for name in (*problem.term.operands, result)
        )
        self.size = self.sizes[0]
        self.allocate = allocator_of(tensor)
        self.is_repeatable = (
            options.strategy != "atomic" or options.precision == "exact" or problem.term.is_integer
        )
        self.has_signed_out = out is not None and (out.is_neg() or out.is_conj())
        self.has_inference_out = out is not None and out.is_inference() and options.sink != "state"
        self.requires_grad = any(tensor.requires_grad for tensor in (*operands, out) if tensor is not None)
        is_ordinary = out is None and self.has_memory and self.is_repeatable
        self.may_be_rows = is_ordinary and self.kept_dims == list(range(len(self.kept_dims)))
        self._index = tensor.get_device() if tensor.is_cuda else None
        self._most_int64_terms = most_int64_terms(problem)
        self._launchers: dict[bool, tuple[Any, int]] = {}

    def launcher_for(self, count: int, outputs: int = 1) -> Any:
        """Return what prepares sums of `count` terms each, on this device."""
        may_wrap = count > self._most_int64_terms
        launcher, most = self._launchers.get(may_wrap) or self._add_launcher(may_wrap, count)
        if count * outputs > most:
            check_count("the input", count, is_exact=most == 2**LOG_MAX_TERMS)
            check_count("the input", count * outputs, is_exact=False)
        return launcher

    def _add_launcher(self, may_wrap: bool, count: int) -> tuple[Any, int]:
        problem, options = self.problem, self.options
        accumulator = choose_accumulator(problem, options.precision, count)
        empty = options.empty_mean
        is_grouped = options.form == "groups"
        launcher: object
        if self._index is None:
            launcher = (CpuGroupsLauncher if is_grouped else CpuLauncher)(
                Summation(problem, accumulator, empty)
            )
        elif is_grouped:
            launcher = GroupsLauncher(problem, accumulator, empty, self._index)
        else:
            launcher = Launcher(problem, accumulator, options.strategy, empty, self._index)
        most = 2 ** (LOG_MAX_TERMS if accumulator in FIXED_POINT or is_grouped else LOG_MAX_ELEMENTS)
        return self._launchers.setdefault(may_wrap, (launcher, most))


_recipes: dict[tuple[Any, ...], Recipe] = {}


def recipe_for(options: Options, operands: Sequence[Tensor], out: Tensor | None) -> Recipe:
    key: tuple[Any, ...] = options, operands[0].dim(), out is not None and out.is_inference()
    for tensor in operands if out is None else (*operands, out):
        dtype = tensor.dtype
        is_conjugated = dtype in COMPLEX and tensor.is_conj()
        key += dtype, tensor.device, tensor.layout, tensor.requires_grad, tensor.is_neg(), is_conjugated
    recipe = _recipes.get(key)
    if recipe is None:
        if len(_recipes) >= MAX_RECIPES:
            _recipes.clear()
        recipe = _recipes[key] = Recipe(options, operands, out)
    return recipe


def check_count(name: str, count: int, is_exact: bool) -> None:
    if is_exact and count > 2**LOG_MAX_TERMS:
        raise ValueError(
            f"an exact or grouped sum takes at most 2**{LOG_MAX_TERMS} elements for each result, and "
            f"{name} has {count}; add it to an ExactSum in pieces"
        )
    if count > 2**LOG_MAX_ELEMENTS:
        raise ValueError(
            f"a sum takes at most 2**{LOG_MAX_ELEMENTS} elements, and {name} has {count}; "
            "sum it before it is expanded, and multiply"
        )


def problem_of(options: Options, operands: Sequence[Tensor], result: str) -> Problem:
    tensor, element = operands[0], NAMES[operands[0].dtype]
    weight = NAMES[operands[1].dtype] if options.weighted else None
    # A transform that changes only a sign has nothing to do where there is none.
    is_idle = dtypes.TYPES[element].kind == "unsigned" and TRANSFORMS[options.transform].power == 1
    term = Term(element, None if is_idle else options.transform, weight, options.masked)
    # Integers have no NaN, but a mean has promised its divisors.
    term = term._replace(ignore_nan=options.ignore_nan and (options.sink == "mean" or not term.is_integer))
    negated_weights = options.weighted and operands[1].is_neg()
    real = (tensor.is_neg() and not TRANSFORMS[options.transform].is_even) != negated_weights
    imaginary = dtypes.is_complex(element) and real != tensor.is_conj()
    negate = real, imaginary, negated_weights and options.sink == "mean"
    return Problem(term, options.sink, result, negate, "known" if options.form == "groups" else "equal")


def allocator_of(tensor: Tensor) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Return an `empty_strided` for a tensor's device."""
    return allocator_for(tensor.get_device()) if tensor.is_cuda else partial(_allocate, tensor.device)


def _allocate(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
