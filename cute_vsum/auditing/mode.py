"""The dispatch mode. The user's own call runs once, and its result is the one returned."""

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.auditing import effects, keys, remedies, replay, sources
from cute_vsum.auditing.replay import Call
from cute_vsum.support import torch_private

# They compute nothing, and their results may be uninitialized, on their way, or a matter of addresses.
_MOVES = re.compile(
    r"_?(new_)?empty\w*|_?(to_|foreach_)?copy_?|as_strided\w*|resize\w*|record_stream|_pin_memory"
)

_lock = threading.RLock()  # a rerun may switch torch's deterministic mode on, for every thread


class Trial(NamedTuple):
    """What the reruns of one call showed. A remedy means that something is wrong."""

    difference: float | None = None  # None if the bits repeated
    remedy: str | None = None
    obstacle: str | None = None  # to running it again


class AuditMode(torch_private.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, runs: int, record: Callable[[str, sources.Source, Trial], None]) -> None:
        super().__init__()
        self._runs, self._record = runs, record

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else compiled code would run eagerly, and give other bits."""
        return True

    @torch_private.hidden_from_dynamo
    def __torch_dispatch__(
        self, operator: Any, types: Sequence[Any], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        call = Call(operator, args, kwargs or {})
        if torch_private.is_faked_or_proxied():  # as when a DTensor works out a shape
            return call.run()
        if has_subclass(types):
            return NotImplemented if keys.is_in_subclass.get() else self._hand_to_subclass(call)
        if not hasattr(operator, "overloadpacket"):
            self.note(str(operator), Trial(obstacle="it runs code of its own"))
            return call.run()
        with keys.as_in_kernel_of(operator):
            if _computes_nothing(call):
                return call.run()
            if obstacle := effects.foreseen(call):
                result, trial = call.run(), Trial(obstacle=obstacle)
            else:
                with _lock:
                    result, trial = self._try(call)
        self.note(str(operator.overloadpacket), trial)
        return result

    def note(self, name: str, trial: Trial) -> None:
        self._record(name, sources.current(), trial)

    def _hand_to_subclass(self, call: Call) -> Any:
        """The call comes here again, and so do the subclass's own calls on plain tensors."""
        token = keys.is_in_subclass.set(True)
        try:
            with self:
                return call.run()
        finally:
            keys.is_in_subclass.reset(token)

    def _try(self, call: Call) -> tuple[Any, Trial]:
        advice = remedies.advice_for(call)
        known = Trial(remedy=advice.remedy if advice.is_known else None)
        try:
            with torch_private.without_modes():  # such as a counter of operations
                saved = call.copied()
        except torch.OutOfMemoryError:
            return call.run(), known._replace(obstacle="its arguments are too large to copy")
        result, obstacle = effects.watched(call)
        if obstacle is not None:
            return result, known._replace(obstacle=obstacle)
        try:
            with torch_private.without_modes() as others, torch_private.below_autograd():
                # Another mode may have run other operators, and autocast may have used a cast that it kept.
                is_unlike_copies = others or any(map(torch.is_autocast_enabled, keys.AUTOCAST))
                first = replay.rerun(saved) if is_unlike_copies else call.outputs(result)
                return result, self._compare(saved, first, advice) or known
        except Exception as error:  # of the copies, as a lack of memory, and so no concern of the user's call
            return result, known._replace(obstacle=failure(error))

    def _compare(self, saved: Call, first: list[Tensor], advice: remedies.Advice) -> Trial | None:
        for _ in range(self._runs - 1):
            if replay.difference(first, again := replay.rerun(saved)) is None:
                continue
            steady = replay.rerun_deterministically(saved)
            if (difference := replay.difference(first, again, steady)) is not None:
                remedy = advice.remedy or (remedies.NO_KERNEL if steady is None else remedies.SWITCH)
                return Trial(difference, remedy)
        return None


def failure(error: Exception) -> str:
    return f"a rerun raised {type(error).__name__}"


def has_subclass(types: Iterable[Any]) -> bool:
    return any(own.__torch_dispatch__ is not Tensor.__torch_dispatch__ for own in types)


def _computes_nothing(call: Call) -> bool:
    operator, schema = call.operator, torch_private.schema_of(call.operator)
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return True
    if operator.namespace == "aten" and _MOVES.fullmatch(operator.overloadpacket.__name__):
        return True
    gives_tensors = schema.is_mutable or any("Tensor" in str(own.type) for own in schema.returns)
    return not gives_tensors
