"""Turns a case with `rows` into the same call on the gathered inputs, which the reference knows."""

import numpy as np


def as_gathered(case):
    if not case.kind.rows:
        return case
    inputs = [_gathered(own, *read) if (read := _read_of(case, own)) else own for own in case.inputs]
    return case._replace(kind=case.kind._replace(rows=None), inputs=inputs, by=case.by._replace(rows=None))


def added_back(case, operand, parts):
    """Take tensors of an input's gathered shape, and add each row to the one that it was read from."""
    read = _read_of(case, operand)
    return [own.new_zeros(operand.shape).index_add(*read, own) for own in parts] if read else parts


def _read_of(case, operand):
    """Return the dimension and the rows, or None if the input is broadcast along it."""
    shape = np.broadcast_shapes(*(own.shape for own in case.inputs))
    dim = (case.options["dim"] or 0) % len(shape) - len(shape)
    if len(operand.shape) < -dim or operand.shape[dim] != shape[dim]:
        return None
    return dim, case.by.rows % shape[dim]


def _gathered(operand, dim, rows):
    codes = operand.codes().index_select(dim, rows).contiguous()
    return operand._replace(
        storage=codes.flatten(), shape=tuple(codes.shape), strides=codes.stride(), offset=0
    )
