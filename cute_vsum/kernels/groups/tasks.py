"""Numbered tasks within one launch, of which later ones may wait for earlier ones.

Blocks claim them in order. So an awaited task is always with a block that runs, however few fit on the card.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.spec import EXIT_TICKET_WORD, FINISHED_TASKS_WORD, NEXT_CLAIM_WORD, STALE_SORT_WORD


@cute.jit
def claim(
    workspace: Int64, cell: cute.Pointer, has_finished: bool, each: Int32, last: Int32, end: Int32
) -> Int32:
    """Return the block's next task, once all phases before it have ended. The whole block must call this.

    A phase has `each` tasks, but the last has those from `last` up to `end`. `cell` is in shared memory.
    """
    header = memory.pointer(Int64, workspace)
    cute.arch.sync_threads()
    if cute.arch.thread_idx()[0] == 0:
        task = Int32(memory.add_atomically(header + NEXT_CLAIM_WORD, Int64(1)))
        if Boolean(has_finished):
            cute.arch.fence_acq_rel_gpu()
            memory.add_and_go_on(header + FINISHED_TASKS_WORD, Int64(1))
        if (task >= each) & (task < end):
            awaited, finished = Int64(cutlass.min(task // each * each, last)), Int64(0)
            while finished < awaited:
                finished = memory.load_coherent(header + FINISHED_TASKS_WORD, Boolean(True), finished)
            cute.arch.fence_acq_rel_gpu()
        cell[0] = task
    cute.arch.sync_threads()
    return cell[0]


@cute.jit
def close(workspace: Int64) -> None:
    """Every block calls this when it finds no task left. The last leaves the workspace's header zero."""
    header = memory.pointer(Int64, workspace)
    if cute.arch.thread_idx()[0] == 0:
        if memory.arrive_last(header + EXIT_TICKET_WORD, cute.arch.grid_dim()[0]):
            header[NEXT_CLAIM_WORD] = Int64(0)
            header[FINISHED_TASKS_WORD] = Int64(0)
            header[STALE_SORT_WORD] = Int64(0)
