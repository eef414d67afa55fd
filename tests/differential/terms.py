"""Turns a case with a function into a plain sum of its terms, which the reference knows."""

import numpy as np
import torch

from tests.differential.cases import Operand


def term_type(operands):
    return torch.float64 if any(own.palette.dtype is torch.float64 for own in operands) else torch.float32


def arguments_of(operands):
    """Return arrays of one shape and of the terms' type. An integer is rounded once on its way there."""
    real, arrays = np.float64 if term_type(operands) is torch.float64 else np.float32, []
    for own in operands:
        values = np.array(own.values()) if own.palette.is_floating_point() else own.palette.numpy()
        arrays.append(values.astype(real)[own.codes().numpy()])
    return np.broadcast_arrays(*arrays)


def as_plain(case):
    """The kind keeps its expression, which tells how far off a term may be."""
    if not callable(case.options.get("transform")):
        return case
    calls = [[operand] for operand in case.inputs] if case.kind.is_list else [case.inputs]
    inputs = [_operand_of(case.kind.expression.values(arguments_of(own), case.numbers)) for own in calls]
    kind = case.kind._replace(dtypes=tuple(own.palette.dtype for own in inputs))
    return case._replace(kind=kind, inputs=inputs, options=case.options | {"transform": None})


def _operand_of(terms):
    palette, codes = map(torch.from_numpy, np.unique(terms.ravel(), return_inverse=True))
    return Operand(palette, codes, terms.shape, codes.view(terms.shape).stride(), 0)
