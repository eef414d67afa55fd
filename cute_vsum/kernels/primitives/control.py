"""Votes, exits, the overlap of launches, and a hint to the compiler."""

import cutlass
from cutlass import Boolean, Int32, cute


def block_any(condition: Boolean) -> Boolean:
    """Tell every thread of the block whether the condition holds in any. It is also a barrier."""
    vote = cute.arch.inline_ptx(
        "{ .reg .pred mine, any; setp.ne.b32 mine, {$r0}, 0; barrier.red.or.pred any, 1, mine; "
        "selp.b32 {$w0}, 1, 0, any; }",
        write_only_types=[Int32],
        read_only_args=[Int32(condition)],
    )
    return vote != 0


def exit_if(condition: Boolean) -> None:
    """End the thread here. An `if` round the rest would put the way out behind seldom fetched code."""
    cute.arch.inline_ptx(
        "{ .reg .pred done; setp.ne.b32 done, {$r0}, 0; @done exit; }", read_only_args=[Int32(condition)]
    )


@cute.jit
def fail_unless(condition: Boolean, message: str) -> None:
    """Fail as CUDA's `assert` does. The DSL's own only traps, which CUDA reports as an unknown fault."""
    if cutlass.not_(condition):
        cute.arch.inline_ptx(
            "{ .extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line, "
            ".param .b64 function, .param .b64 character_size); "
            + _text("message", message)
            + _text("origin", "cute_vsum")
            + "call __assertfail, (message_at, origin_at, 0, origin_at, 1); }"
        )


def let_next_launch_start(arch: int) -> None:
    if arch >= 90:
        cute.arch.griddepcontrol_launch_dependents()


def wait_for_earlier_launch(arch: int) -> None:
    if arch >= 90:
        cute.arch.griddepcontrol_wait()


def opaque(value: Int32) -> Int32:
    """Return a copy, from which the compiler works out anew what it would have kept in registers."""
    return cute.arch.inline_ptx("mov.b32 {$w0}, {$r0};", write_only_types=[Int32], read_only_args=[value])


def _text(name: str, text: str) -> str:
    """Declare a string, and a register `name_at` with its address."""
    characters = ", ".join(map(str, (*text.encode(), 0)))
    return (
        f".global .b8 {name}[] = {{{characters}}}; .reg .b64 {name}_at; cvta.global.u64 {name}_at, {name}; "
    )
