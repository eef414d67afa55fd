"""Turns the override on and off."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial, wraps
from typing import Any, Literal, Never, ParamSpec, Self, TypeVar

import torch

from cute_vsum.ir import Precision, describe
from cute_vsum.overriding.operators import OPERATORS, UNREPEATABLE
from cute_vsum.overriding.registration import Registration, Scope
from cute_vsum.runtime.checks import check_flag
from cute_vsum.support.torch_private import check_override

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

NAMES = {None: frozenset(operator.name for operator in OPERATORS.values()), "unrepeatable": UNREPEATABLE}


class Override:
    """A context manager, a decorator and a switch. Printing it gives its counts as a table.

    Attributes:
        taken: The number of calls that our kernels served, by operator.
        handed_back: The number of calls that went to torch's kernels, by operator and then by reason.
    """

    def __init__(
        self, registration: Registration | None, precision: str, strict: bool, only: str | None = None
    ) -> None:
        self._options: dict[str, Any] = {"precision": precision, "strict": strict} | (
            {"only": only} if only else {}
        )
        self._registration, self._scope = registration, Scope(precision, strict, NAMES[only])
        self.taken, self.handed_back = self._scope.taken, self._scope.handed_back

    def enable(self) -> Self:
        """Switch it on until `disable`, or until the program ends."""
        if self._registration is not None:
            self._registration.open(self._scope)
        return self

    def disable(self) -> None:
        """Undo one `enable`, if there is one to undo."""
        if self._registration is not None:
            self._registration.close(self._scope)

    def uninstall(self) -> None:
        """Take the kernels of every override out of torch's dispatcher, until one is next switched on.

        None may be on, and no other thread may be calling an operator that they cover.
        """
        if self._registration is not None:
            self._registration.uninstall()

    def __enter__(self) -> Self:
        return self.enable()

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        runs_later = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if inspect.isclass(function) or any(test(function) for test in runs_later):
            raise TypeError(
                f"{function!r} does its work after the call has returned, so override() cannot decorate it; "
                "use a with statement"
            )

        @wraps(function, updated=())  # a module's attributes are not to be copied
        def overridden(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with self:
                return function(*args, **kwargs)

        return overridden

    def __deepcopy__(self, memo: object) -> "Override":
        """A copy, as of a model that holds an override, is off. It counts on by itself."""
        copy = Override(self._registration, **self._options)
        copy.taken.update(self.taken)
        copy.handed_back.update(deepcopy(self.handed_back))
        return copy

    def __reduce__(self) -> tuple[Callable[[], "Override"], tuple[()]]:
        return partial(override, **self._options), ()

    def __repr__(self) -> str:
        title = (
            f"cute_vsum.override({', '.join(f'{name}={value!r}' for name, value in self._options.items())})"
        )
        if self._registration is None:
            return f"{title}: no CUDA device, so nothing was replaced"
        taken, handed_back = dict(self.taken), dict(self.handed_back)  # other threads may be counting
        rows = [("operator", "taken", "handed back", "why")]
        for name in sorted({*taken, *handed_back}):
            reasons = dict(handed_back.get(name, {}))
            why = "; ".join(f"{reason} ({count})" for reason, count in reasons.items())
            rows.append((name, str(taken.get(name, 0)), str(sum(reasons.values())), why))
        width = max(len(row[0]) for row in rows)
        lines = (f"{name:<{width}}  {ours:>8}  {torchs:>11}  {why}" for name, ours, torchs, why in rows)
        return "\n".join([title, *map(str.rstrip, lines)])


def override(
    *misplaced: Never,
    precision: Precision = "high",
    strict: bool = False,
    only: Literal["unrepeatable"] | None = None,
) -> Override:
    """Serve torch's own sums of CUDA tensors with our kernels, in every thread and in backward passes.

    Result types, shapes, strides and errors stay torch's. CPU tensors and the kernels that Inductor
    generates are not reached. Without a GPU it does nothing. A CUDA graph's replays are not counted.

    Args:
        precision: As in `reduce`.
        strict: Raise a RuntimeError for a sum that would fall back to torch's kernel.
        only: "unrepeatable" replaces just the operators whose bits change from run to run in torch.
    """
    if misplaced:
        raise TypeError("override takes its options by name, and as a decorator it is written @override()")
    describe(precision=precision)
    check_flag("strict", strict)
    if not (only is None or isinstance(only, str)) or only not in NAMES:
        raise ValueError(f"only must be 'unrepeatable' or None, not {only!r}")
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(
            f"override needs torch.library.get_kernel, which came with torch 2.9, and this is torch "
            f"{torch.__version__}; upgrade it, or call reduce, mean and norm directly"
        )
    check_override()
    return Override(_registration_for_gpus(), precision, strict, only)


def replaces(name: str) -> bool:
    """Tell whether an override is on for an operator."""
    return (registration := _registration_for_gpus()) is not None and registration.replaces(name)


@cache
def _registration_for_gpus() -> Registration | None:
    return Registration("CUDA") if torch.cuda.is_available() else None
