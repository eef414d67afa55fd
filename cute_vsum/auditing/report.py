"""`audit`, and the report that it fills."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from cute_vsum.auditing.mode import AuditMode, Trial
from cute_vsum.auditing.patches import patches
from cute_vsum.auditing.sources import Source
from cute_vsum.support import torch_private

COMPILED = 'compiled kernels at {}:{}; audit the eager model. Sums by index need backend="cute_vsum"'
CAVEAT = (
    "It never sees kernels that bypass torch's dispatcher (compiled, Triton, CUDA graphs), other threads,\n"
    "or what differs only between processes. Atomics can repeat by chance, so finding nothing proves nothing."
)


@dataclass(frozen=True)
class Finding:
    """An operator that did not repeat at one line of source, or that is known not to."""

    operator: str  # as "aten.index_add_"
    file: str  # for a backward operator, that of its forward
    line: int
    is_backward: bool
    calls: int
    changed: int  # the calls whose bits changed
    difference: float  # the greatest change, over the greatest magnitude in its tensor
    remedy: str

    def __str__(self) -> str:
        what = f"known not to repeat, though it did in {_counted(self.calls, 'call')}"
        if self.changed:
            what = (
                f"changed in {self.changed} of {_counted(self.calls, 'call')}, by up to {self.difference:.1e}"
            )
        place = f"{'the backward of ' * self.is_backward}{self.file}:{self.line}"
        return f"{self.operator}, at {place}\n    {what}\n    remedy: {self.remedy}"


class Report:
    """What an audit found. Printing it gives all of this.

    Attributes:
        checked: The number of calls that were run again.
        unseen: The number of calls that were not, by what they were and why.
    """

    def __init__(self) -> None:
        self.checked, self.unseen = 0, Counter[str]()
        self._calls = Counter[tuple[str, str, int, bool]]()
        self._faults = defaultdict[tuple[str, str, int, bool], list[Trial]](list)

    @property
    def findings(self) -> list[Finding]:
        """In the order in which they first showed."""
        found = []
        for place, trials in self._faults.items():
            changes = [trial.difference for trial in trials if trial.difference is not None]
            counts = self._calls[place], len(changes)
            found.append(Finding(*place, *counts, max(changes, default=0.0), str(trials[-1].remedy)))
        return found

    def __repr__(self) -> str:
        title = (
            f"cute_vsum.audit: {_counted(len(self._faults), 'finding')} in {_counted(self.checked, 'call')}"
        )
        unseen = [f"not checked: {what} ({count})" for what, count in self.unseen.items()]
        return "\n".join([title, *map(str, self.findings), *unseen, CAVEAT])

    def _record(self, operator: str, source: Source, trial: Trial) -> None:
        place = operator, source.file, source.line, source.is_backward
        self._calls[place] += 1
        if source.is_compiled:
            self.unseen[COMPILED.format(source.file, source.line)] = 1
        if trial.obstacle is None:
            self.checked += 1
        else:
            self.unseen[f"{operator}, since {trial.obstacle}"] += 1
        if trial.remedy is not None:
            self._faults[place].append(trial)


@contextmanager
def audit(*, runs: int = 3) -> Iterator[Report]:
    """Run each operator in the block `runs` times on the same inputs, and report those whose bits change.

    The other runs are on copies, and draw no random numbers. Keep `backward()` inside the block.
    """
    if type(runs) is not int:
        raise TypeError(f"runs must be an int, not {type(runs).__name__}")
    if runs < 2:
        raise ValueError(f"runs must be at least 2, to have something to compare, not {runs}")
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"audit needs torch 2.9, and this is torch {torch.__version__}; upgrade torch")
    torch_private.check_audit()
    report = Report()
    with patches.applied(), AuditMode(runs, report._record):
        yield report


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
