"""The public functions. Each turns its arguments into options and operands for `interop.route`."""

from cute_vsum.api.groups import Groups
from cute_vsum.api.mean import mean
from cute_vsum.api.norm import norm
from cute_vsum.api.reduce import reduce
from cute_vsum.api.reduce_all import reduce_all

__all__ = ["Groups", "mean", "norm", "reduce", "reduce_all"]
