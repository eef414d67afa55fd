"""The public functions. Each describes its sum, and `dispatch` runs it."""

from cute_vsum.api.clip_grad_norm import clip_grad_norm_
from cute_vsum.api.groups import Groups
from cute_vsum.api.logsumexp import logsumexp
from cute_vsum.api.mean import mean
from cute_vsum.api.norm import norm
from cute_vsum.api.reduce import reduce
from cute_vsum.api.reduce_all import reduce_all
from cute_vsum.api.variance import std, var
