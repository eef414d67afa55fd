"""The same contract for CPU tensors, in plain torch and in chunks."""

from cute_vsum.cpu.chunks import reduce

__all__ = ["reduce"]
