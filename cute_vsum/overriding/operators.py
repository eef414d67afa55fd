"""The operators that are replaced. Torch builds their other overloads out of these."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cute_vsum.overriding import dense, grid_sample, grouped, indexed, losses, norms, puts, resizing
from cute_vsum.overriding.forms import Form, in_place, into_out, on_a_copy, on_out, typed_by_out
from cute_vsum.overriding.rules import Reason
from cute_vsum.support.torch_private import ANTIALIASED, BAGS_BACKWARD, FOREACH_NORM, INDEX_PUT, POOL_BACKWARD


class Operator(NamedTuple):
    name: str  # under which all its forms are counted
    why_not: Callable[..., Reason]
    run: Callable[..., Any]
    is_in_place: bool = False


def _dense(name: str, form: Form, new: str, out: str, takes_integers: bool = True) -> dict[str, Operator]:
    return {new: Operator(name, *form), out: Operator(name, *typed_by_out(form, takes_integers))}


def _norm(new: str, out: str) -> dict[str, Operator]:
    form = Form(norms.why_not_norm, norms.norm)
    return {new: Operator("norm", *form), out: Operator("norm", *into_out(form, norms.result_type))}


def _update(name: str, update: Form, overload: str = "", out: str = ".out") -> dict[str, Operator]:
    return {
        name + overload: Operator(name, *on_a_copy(update)),
        name + out: Operator(name, *on_out(update)),
        f"{name}_{overload}": Operator(name, *in_place(update), is_in_place=True),
    }


_SCATTER = Form(indexed.why_not_scatter, indexed.scatter)

_FILTERS = (
    resizing.Filter("upsample_bilinear2d", 2, keeps_format=True),
    resizing.Filter("upsample_bicubic2d", 4),
    resizing.Filter(ANTIALIASED.format("bilinear"), 2, is_antialiased=True, keeps_format=True),
    resizing.Filter(ANTIALIASED.format("bicubic"), 4, is_antialiased=True),
)

# Torch has only atomics for these, so that its deterministic mode raises.
ATOMIC_GRADIENTS = {
    **{
        f"{own.forward}_backward": Operator("interpolate_backward", own.why_not, own.gradient)
        for own in _FILTERS
    },
    POOL_BACKWARD: Operator("adaptive_avg_pool_backward", resizing.why_not_pool, resizing.pool_gradient),
    "grid_sampler_2d_backward": Operator("grid_sample_backward", grid_sample.why_not, grid_sample.gradients),
    "cudnn_grid_sampler_backward": Operator(
        "grid_sample_backward", grid_sample.why_not_cudnn, grid_sample.cudnn_gradients
    ),
    BAGS_BACKWARD: Operator("embedding_bag_backward", grouped.why_not_bags, grouped.bags_backward),
}
ATOMIC_ONLY = ATOMIC_GRADIENTS | {
    "nll_loss2d_forward": Operator("nll_loss2d", losses.why_not_nll, losses.nll)
}

# Torch's CUDA kernels for these add with atomics: the embedding's in newer releases, where its rows are few.
UNREPEATABLE = frozenset(
    ("index_add", "index_reduce", "scatter_add", "scatter_reduce", "bincount", "embedding_backward")
) | {operator.name for operator in ATOMIC_ONLY.values()}

OPERATORS = {
    **ATOMIC_ONLY,
    **_dense("sum", Form(dense.why_not_sum, dense.total), "sum.dim_IntList", "sum.IntList_out"),
    **_dense("mean", Form(dense.why_not_mean, dense.mean), "mean.dim", "mean.out", takes_integers=False),
    **_dense("nansum", Form(dense.why_not_nansum, dense.nansum), "nansum", "nansum.out"),
    "dot": Operator("dot", dense.why_not_dot, dense.dot),
    **_norm("linalg_vector_norm", "linalg_vector_norm.out"),
    **_norm("norm.ScalarOpt_dim", "norm.out"),
    **_norm("norm.ScalarOpt_dim_dtype", "norm.dtype_out"),
    FOREACH_NORM: Operator("foreach_norm", norms.why_not_foreach_norm, norms.foreach_norm),
    **_update("index_add", Form(indexed.why_not_index_add, indexed.index_add)),
    **_update("index_reduce", Form(indexed.why_not_index_reduce, indexed.index_reduce)),
    **_update("scatter_add", _SCATTER),
    **_update("scatter_reduce", _SCATTER, ".two", ".two_out"),
    INDEX_PUT: Operator(
        "index_put", *in_place(Form(puts.why_not_index_put, puts.index_put)), is_in_place=True
    ),
    "embedding_dense_backward": Operator(
        "embedding_backward", grouped.why_not_embedding, grouped.embedding_backward
    ),
    "bincount": Operator("bincount", grouped.why_not_bincount, grouped.bincount),
    "segment_reduce": Operator("segment_reduce", grouped.why_not_segments, grouped.segment_reduce),
}
