"""Runs a reduction of tensors that have memory, now. Every entry point ends here."""

from cute_vsum.runtime.cache import find, prepare, run
from cute_vsum.runtime.prepared import PreparedCall, Results
