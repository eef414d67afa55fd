"""The flag by which a launch asks a later one to repair what it found wanting."""

from cutlass import Boolean, Int64, cute

from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.spec import EXIT_TICKET_WORD, UNDECIDED_WORD


@cute.jit
def ask(workspace: Int64, is_wanted: Boolean, word: int = UNDECIDED_WORD) -> None:
    if is_wanted:
        flag = memory.pointer(Int64, workspace) + word
        if flag[0] == 0:  # a cached look spares the word a store from every output
            memory.store_coherent(flag, Int64(1))


def is_asked(workspace: Int64, word: int = UNDECIDED_WORD) -> Boolean:
    return memory.load_coherent(memory.pointer(Int64, workspace) + word, Boolean(True), Int64(0)) != 0


@cute.jit
def close(workspace: Int64, is_last_launch: Boolean) -> None:
    """Every thread of the grid must call this. The last block lowers the flag."""
    header = memory.pointer(Int64, workspace)
    cute.arch.sync_threads()  # every warp must have seen the flag before it is lowered
    if (cute.arch.thread_idx()[0] == 0) & is_last_launch:
        if memory.arrive_last(header + EXIT_TICKET_WORD, cute.arch.grid_dim()[0]):
            header[UNDECIDED_WORD] = Int64(0)
