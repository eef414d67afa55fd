"""Which calls are known not to repeat, and what makes a call repeat."""

import re
from typing import NamedTuple

import torch

from cute_vsum.auditing.replay import Call
from cute_vsum.overriding import switch
from cute_vsum.overriding.grouped import BY_MAXIMUM
from cute_vsum.overriding.operators import ATOMIC_ONLY, OPERATORS, UNREPEATABLE
from cute_vsum.support.torch_private import ANY_BAGS_BACKWARD, BAGS_BACKWARD, tensors_in

DEVICE = "cuda"  # where torch's kernels have atomics; the tests take the CPU for it

OVERRIDE = 'cute_vsum.override(), or in compiled code backend="cute_vsum"'
SWITCH = "torch.use_deterministic_algorithms(True)"
CUDNN = "torch.backends.cudnn.deterministic = True, and torch.backends.cudnn.benchmark = False"
ATTENTION = f"{SWITCH}, or torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
NO_KERNEL = "none in torch; write it with other operators, or run it on the CPU"
CUSTOM = "make its kernel add in a fixed order, as cute_vsum.reduce(x, by=...) does"
STRATEGY = 'leave out strategy="atomic"'

# Operators of torch's that add with atomics, and that the override does not cover.
_ATOMIC = {
    r"scaled_dot_product_\w+_attention_backward|(flash|efficient|cudnn)_attention_backward": ATTENTION,
    r"(adaptive_max_pool|fractional_max_pool)[23]d_backward|(adaptive_)?avg_pool3d_backward": NO_KERNEL,
    r"upsample_trilinear3d_backward|replication_pad[123]d_backward": SWITCH,  # torch then calls others
    r"upsample_linear1d_backward|grid_sampler_3d_backward|ctc_loss_backward": NO_KERNEL,
}
_NO_OTHER_KERNEL = {"bincount", "index_reduce", *(operator.name for operator in ATOMIC_ONLY.values())}


class Advice(NamedTuple):
    remedy: str | None = None  # if it is known without a trial
    is_known: bool = False  # not to repeat


def advice_for(call: Call) -> Advice:
    packet = call.operator.overloadpacket.__name__
    if call.operator.namespace != "aten":
        remedy = STRATEGY if call.operator.namespace == "cute_vsum" else CUSTOM
        return Advice(remedy, torch.Tag.nondeterministic_bitwise in call.operator.tags)
    if all(own.device.type != DEVICE for own in tensors_in(call.args)):
        return Advice()
    if "convolution" in packet:  # the benchmark's winner may be another in the next process
        return Advice(CUDNN, torch.backends.cudnn.benchmark)
    is_lenient = torch.get_deterministic_debug_mode() < 2
    if name := _overridden_as(call, packet):
        is_atomic = (
            is_lenient if name in _NO_OTHER_KERNEL else not torch.are_deterministic_algorithms_enabled()
        )
        is_atomic &= name != "embedding_backward"  # that depends on the release and the sizes
        return Advice(OVERRIDE, is_atomic and not switch.replaces(name))
    for pattern, remedy in _ATOMIC.items():
        if re.fullmatch(pattern, packet.lstrip("_")):
            return Advice(remedy, is_lenient)
    return Advice()


def _overridden_as(call: Call, packet: str) -> str | None:
    if packet == ANY_BAGS_BACKWARD:
        given = call.arguments()
        return OPERATORS[BAGS_BACKWARD].name if given["mode"] == BY_MAXIMUM and not given["sparse"] else None
    operator = OPERATORS.get(call.operator.__name__.removesuffix(".default"))
    if operator is None or operator.name not in UNREPEATABLE:
        return None
    return None if operator.why_not("high", *call.args, **call.kwargs) else operator.name
