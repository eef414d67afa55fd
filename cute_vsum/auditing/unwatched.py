"""Keeps the audit from the code of torch's that computes in another way while a dispatch mode is on.

That way suits tensor subclasses, and gives other bits or strides. The tables are of the code that asks
`isTensorSubclassLike`, as far as its answer shows in a result.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from cute_vsum.auditing import effects, mode
from cute_vsum.auditing.replay import Call
from cute_vsum.support import torch_private
from cute_vsum.support.torch_private import COMPOSITE, as_outermost_call

# Each runs twice: on copies for the audit, and then unwatched for the user.
OPERATORS = re.compile(
    r"aten::(matmul(\.out)?|linear|max_pool1d|linalg_(eigvalsh?|svdvals)|(nan)?quantile(\.scalar)?"
    r"|(cross_entropy|hinge_embedding|margin_ranking)_loss|ctc_loss\.Tensor"
    # These have other tangents.
    r"|(batch|rms|native_(batch|group|layer))_norm|_native_batch_norm_legit(\.no_stats)?"
    r"|_batch_norm_with_update|prod(\.dim_int)?)"
)
# These run only unwatched, since a checkpoint gives out a saved tensor once. The last may hold any other.
NODES = re.compile(
    r"(Aminmax|Atan2|Clamp|Cumprod|Fm(in|ax)|M(in|ax)imum|Median|Nanmedian|MaskedSelect|Ormqr"
    r"|BinaryCrossEntropy\w*|Linalg(Det|Eig|HouseholderProduct|MatrixExp))Backward0"
    r"|((Clamp|Foreach)?M(in|ax)|MaskedFill)Backward1|ProdBackward."
    r"|Foreach(ClampM(in|ax)|M(in|ax)imum)Backward.*List|torch::autograd::CopySlices"
)
OBSTACLE = "torch would compute it in another way"


def _audits() -> list[mode.AuditMode]:
    """Return none if another mode is on, since torch would then take the other way regardless."""
    modes = torch_private.dispatch_modes()
    return modes if all(isinstance(own, mode.AuditMode) for own in modes) else []


@torch_private.hidden_from_dynamo
def run_operator(operator: Any, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    audits = _audits()
    is_composite = audits and torch_private.has_kernel(operator, COMPOSITE)
    with torch_private.without_torch_function(), as_outermost_call() if is_composite else nullcontext():
        is_shown = audits and OPERATORS.fullmatch(operator.name()) and not torch_private.is_transformed()
        if not is_shown or mode.has_subclass(map(type, torch_private.tensors_in((args, kwargs)))):
            return kernel.call_boxed(keys, *args, **kwargs)
        call = Call(operator, args, kwargs)
        obstacle = effects.foreseen(call) or _show(partial(kernel.call_boxed, keys), call)
        with torch_private.without_modes():
            result = kernel.call_boxed(torch_private.without_mode_keys(keys), *args, **kwargs)
    for audit in audits if obstacle else ():
        audit.note(str(operator.overloadpacket), mode.Trial(obstacle=obstacle))
    return result


def _show(kernel: Callable[..., object], call: Call) -> str | None:
    """Let the audit watch a run on copies. Return any reason why that failed."""
    try:
        with torch.no_grad():
            with torch_private.without_modes():
                copy = call.copied()
            kernel(*copy.args, **copy.kwargs)
    except Exception as error:  # the user's own call raises what it must
        return mode.failure(error)
    return None


def run_backward(run: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as hooks:
        for node in _nodes_below(outputs) if _audits() else ():
            if NODES.fullmatch(name := node.name()):
                hooks.enter_context(node.register_prehook(partial(_look_away, name)))
            if node.next_functions:  # unwatched, the engine adds up its results in place, with other strides
                hooks.enter_context(node.register_hook(partial(_look_away, None)))
        return run(outputs, *args, **kwargs)


def _nodes_below(outputs: Any) -> set[Any]:
    nodes, waiting = set(), [own.grad_fn if isinstance(own, torch.Tensor) else own.node for own in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [below for below, _ in node.next_functions]
    return nodes


@torch_private.hidden_from_dynamo
def _look_away(name: str | None, *_: object) -> None:
    """The engine gives every node the modes anew."""
    if torch.compiler.is_dynamo_compiling():  # compiled autograd runs all nodes as one
        return
    for audit in _audits():
        if name is not None:
            audit.note(name, mode.Trial(obstacle=OBSTACLE))
        torch_private.pop_mode()
