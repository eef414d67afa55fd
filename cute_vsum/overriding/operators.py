"""The operators that are replaced. Torch builds their other overloads out of these.

A kernel takes the precision and then the operator's arguments. It returns the result; or None for a call that
rounds no sum and so is none of our business; or it raises, to refuse the call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cute_vsum.overriding import dense, grouped, indexed, norms
from cute_vsum.overriding.forms import Prepare, in_place, into_out, on_a_copy, typed_by_out
from cute_vsum.support.torch_private import FOREACH_NORM, INDEX_PUT


class Operator(NamedTuple):
    name: str  # under which all its forms are counted
    kernel: Callable[..., Any]
    is_in_place: bool = False


def _with_out(name: str, kernel: Callable[..., Any], new: str, out: str) -> dict[str, Operator]:
    return {new: Operator(name, kernel), out: Operator(name, into_out(kernel))}


def _update(name: str, prepare: Prepare, overload: str = "", out: str = ".out") -> dict[str, Operator]:
    return {
        **_with_out(name, on_a_copy(prepare), name + overload, name + out),
        f"{name}_{overload}": Operator(name, in_place(prepare), is_in_place=True),
    }


OPERATORS = {
    "sum.dim_IntList": Operator("sum", dense.total),
    "sum.IntList_out": Operator("sum", typed_by_out(dense.total)),
    "mean.dim": Operator("mean", dense.mean),
    "mean.out": Operator("mean", typed_by_out(dense.mean, takes_integers=False)),
    "nansum": Operator("nansum", dense.nansum),
    "nansum.out": Operator("nansum", typed_by_out(dense.nansum)),
    "dot": Operator("dot", dense.dot),
    **_with_out("norm", norms.norm, "linalg_vector_norm", "linalg_vector_norm.out"),
    **_with_out("norm", norms.norm, "norm.ScalarOpt_dim", "norm.out"),
    **_with_out("norm", norms.norm, "norm.ScalarOpt_dim_dtype", "norm.dtype_out"),
    FOREACH_NORM: Operator("foreach_norm", norms.foreach_norm),
    **_update("index_add", indexed.index_add),
    **_update("scatter_add", indexed.scatter_add),
    **_update("scatter_reduce", indexed.scatter_reduce, ".two", ".two_out"),
    INDEX_PUT: Operator("index_put", in_place(indexed.index_put), is_in_place=True),
    "embedding_dense_backward": Operator("embedding_backward", grouped.embedding_backward),
    "bincount": Operator("bincount", grouped.bincount),
    "segment_reduce": Operator("segment_reduce", grouped.segment_reduce),
}
