"""A faster, more accurate and optionally exact `torch.sum` for NVIDIA GPUs."""

from cute_vsum import distributed
from cute_vsum.api import Groups, clip_grad_norm_, logsumexp, mean, norm, reduce, reduce_all, std, var
from cute_vsum.auditing import audit
from cute_vsum.exact_sum import ExactSum
from cute_vsum.inductor import backend
from cute_vsum.overriding import override
from cute_vsum.support.version import __version__ as __version__

__all__ = [
    "ExactSum", "Groups", "audit", "backend", "clip_grad_norm_", "distributed", "logsumexp", "mean", "norm",
    "override", "reduce", "reduce_all", "std", "var",
]  # fmt: skip
