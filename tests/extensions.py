"""A function and an epilogue that the package does not have, written as docs/architecture.md says."""

from contextlib import contextmanager
from unittest import mock

from cute_vsum.ir.epilogues import EPILOGUES, Epilogue
from cute_vsum.ir.functions import FUNCTIONS, Function

LOG = Epilogue(
    "trial_log",
    function=lambda m, total: m.log(total),
    derivative=lambda m, change, log: change / m.exp(log),
)
TRIALS = {"successor": Function(lambda m, x: x + 1, lambda g, y, x: [g])}


@contextmanager
def extended():
    with mock.patch.dict(FUNCTIONS, TRIALS), mock.patch.dict(EPILOGUES, {LOG.name: LOG}):
        yield
