"""Importing this has torch.compile apply these operators to a `Value` as Python does: by its methods.

Dynamo takes an object for unequal to any symbolic number, without asking it, so `a == k` would silently
become False once k has changed. Before torch 2.14 it also refuses some of the others. It has no public way to
be told, so we wrap the function that picks its handlers. Other objects keep theirs.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

from cute_vsum.ir.tracing import Value

# The method of a left operand, and that of a right one.
METHODS: dict[Any, tuple[str, ...]] = {
    operator.neg: ("neg",), operator.invert: ("invert",),
    operator.eq: ("eq", "eq"), operator.lt: ("lt", "gt"), operator.le: ("le", "ge"),
    operator.ne: ("ne", "ne"), operator.gt: ("gt", "lt"), operator.ge: ("ge", "le"),
    operator.and_: ("and", "rand"), operator.or_: ("or", "ror"), operator.xor: ("xor", "rxor"),
    operator.iand: ("iand", "rand"), operator.ior: ("ior", "ror"), operator.ixor: ("ixor", "rxor"),
}  # fmt: skip

_make_handler = BuiltinVariable._make_handler


def make_handler(function: Any, types: list[type], has_keywords: bool) -> Callable[..., Any]:
    handler = _make_handler(function, types, has_keywords)
    if function not in METHODS or UserDefinedObjectVariable not in types:
        return handler

    def handle(translator: Any, operands: Any, keywords: Any) -> Any:
        for place, (own, method) in enumerate(zip(operands, METHODS[function], strict=False)):
            if type(own) is UserDefinedObjectVariable and own.python_type() is Value:
                others = [*operands[:place], *operands[place + 1 :]]
                return own.call_method(translator, f"__{method}__", others, keywords)
        return handler(translator, operands, keywords)

    return handle


BuiltinVariable._make_handler = staticmethod(make_handler)  # type: ignore[assignment]
BuiltinVariable.call_function_handler_cache.clear()
