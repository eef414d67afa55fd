"""Keeps torch.compile from silent mistakes with numbers that change. Importing it imports and amends Dynamo.

Dynamo takes an object for unequal to any symbolic number, without asking it, so a transform's `a == k` would
become False once k has changed. Before torch 2.14 it also refuses some other operators on objects. It has no
public way to be told, so we wrap the functions that apply them. Objects other than a `Value` see no change.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo import variables
from torch.utils._sympy.interp import handlers
from torch.utils._sympy.reference import TensorReferenceAnalysis

from cute_vsum.ir.tracing import Value

# The method of a left operand, and that of a right one.
METHODS = {
    "neg": ("neg",), "invert": ("invert",),
    "eq": ("eq", "eq"), "lt": ("lt", "gt"), "le": ("le", "ge"),
    "ne": ("ne", "ne"), "gt": ("gt", "lt"), "ge": ("ge", "le"),
    "and": ("and", "rand"), "or": ("or", "ror"), "xor": ("xor", "rxor"),
    "iand": ("iand", "rand"), "ior": ("ior", "ror"), "ixor": ("ixor", "rxor"),
}  # fmt: skip
_NAMES = {getattr(operator, f"__{name}__"): name for name in METHODS}


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def as_scalar(number: Any) -> Any:
    """A graph is compiled anew for each value of a float, unless it makes a tensor of that.

    AOTAutograd's cache passes over a graph that calls this. Before torch 2.16 it would give back a graph with
    an old value in it, if another operator took the same float as a constant.
    """
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _by_method(name: str, translator: Any, operands: Any) -> Any:
    """Apply an operator as Python does. Return None if no operand is a `Value`."""
    for place, (own, method) in enumerate(zip(operands, METHODS[name], strict=False)):
        if type(own) is variables.UserDefinedObjectVariable and own.python_type() is Value:
            others = [*operands[:place], *operands[place + 1 :]]
            return own.call_method(translator, f"__{method}__", others, {})
    return None


def _make_handler(make: Any, function: Any, types: list[type], has_keywords: bool) -> Callable[..., Any]:
    handler: Callable[..., Any] = make(function, types, has_keywords)
    if function not in _NAMES or variables.UserDefinedObjectVariable not in types:
        return handler
    return lambda translator, operands, keywords: (
        _by_method(_NAMES[function], translator, operands) or handler(translator, operands, keywords)
    )


def _compare(compare: Any, translator: Any, left: Any, right: Any, op: str) -> Any:
    return _by_method(op.strip("_"), translator, (left, right)) or compare(translator, left, right, op)


def _decline(*_: Any) -> NoReturn:
    """Torch then compiles for the float's value. Some steps on floats, such as %, lack even this answer."""
    raise NotImplementedError


def _amend(builtins: Any, protocol: Any) -> None:
    builtins._make_handler = staticmethod(partial(_make_handler, builtins._make_handler))
    builtins.call_function_handler_cache.clear()
    if hasattr(protocol, "generic_richcompare"):  # since torch 2.13, `in` compares by this
        protocol.generic_richcompare = partial(_compare, protocol.generic_richcompare)
    for step in set(handlers().values()).difference(dir(TensorReferenceAnalysis)):
        setattr(TensorReferenceAnalysis, step, staticmethod(_decline))


_amend(variables.BuiltinVariable, getattr(variables, "object_protocol", None))
