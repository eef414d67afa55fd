"""Finds the operators whose bits change from run to run.

`mode` sees each call, `effects` tells whether it may run again, and `replay` does so on copies. `remedies`
knows what helps, and `sources` finds the user's line. `keys` and `unwatched` keep the mode from changing a
result, and `patches` puts them in torch's way.
"""

from cute_vsum.auditing.report import audit

__all__ = ["audit"]
