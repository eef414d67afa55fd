"""Collectives that round once, and gradients that do not depend on the number of ranks."""

from cute_vsum.distributed.collectives import all_reduce, reduce_scatter
from cute_vsum.distributed.gradients import order_gradients

__all__ = ["all_reduce", "order_gradients", "reduce_scatter"]
