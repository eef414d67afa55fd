"""Finds the operators whose bits change from run to run.

`mode` sees each call, `effects` tells whether it may run again, and `replay` does so on copies. `remedies`
knows what helps, `sources` finds the user's line, and `unwatched` keeps the mode from changing a result.
"""

from cute_vsum.auditing.report import audit

__all__ = ["audit"]
