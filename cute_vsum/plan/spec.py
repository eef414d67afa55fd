"""The contract between the planner and the kernels: what is compiled in, and what is passed at run time.

A *vector* is the `items` neighbouring elements that a thread reads at once. A *team* of threads, its
*members*, adds up one output, or one vector of outputs. A *tile* is the outputs of a block's teams. Where
tiles are few, several blocks *split* each one's terms, and meet through *partials* in the workspace.
"""

import zlib
from typing import Final, NamedTuple

from cute_vsum.ir import Problem
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.plan.accumulators import FLOAT64, Accumulator

VECTOR_BYTES: Final = 16
SECTOR_BYTES: Final = 32
LINE_BYTES: Final = 128
LOG_WARP_THREADS: Final = 5
WARP_THREADS: Final = 2**LOG_WARP_THREADS
RELAY_SPLITS: Final = 4096  # the most partials that one block collects in a single pass
COUNTED_SPLITS: Final = 2**15  # the most fixed-point partials whose count fits beside their sum
UPLOAD_WORDS: Final = 480  # of a list's directory, in the 4 KiB of one launch's parameters

# The workspace, in 64-bit words. The words that many blocks touch have a cache line each.
NEXT_CLAIM_WORD: Final = 0
UNDECIDED_WORD: Final = 16
FINISHED_TASKS_WORD: Final = 17
EXIT_TICKET_WORD: Final = 32
STALE_SORT_WORD: Final = 33  # not the sum's flag: a sum that overlaps its sort could find that raised in L1
FIRST_PARTIAL_WORD: Final = 48
WORKSPACE_WORDS: Final = 120 * 1024  # 960 KiB
PARTIAL_WORDS: Final = WORKSPACE_WORDS - FIRST_PARTIAL_WORD

NAME_LENGTH: Final = 60  # of a kernel, before its hash; profilers show some 70 characters


class KernelSpec(NamedTuple):
    """All that changes a compiled function. No length is in it, so a new length reuses the binary.

    The mappings, which say where a block finds its terms:

    span     one stretch of memory, for one total
    list     many stretches, for one total
    each     many stretches, with a total for each
    rows     any view; neighbouring threads are members of one team
    columns  any view; neighbouring threads serve neighbouring outputs, and vectors lie across outputs
    segments groups of rows, by offsets; vectors lie across outputs
    sorted   the same, with the rows in the order of a sorted index
    scatter  groups of rows, by an index that is not sorted
    sort     an index, to be sorted
    states   exact states, one for each channel of each output
    ordered  rows that are added one after the other
    none     for a program that reads one fixed thing
    """

    program: str  # a key of kernels.programs.PROGRAMS
    arch: int  # 90 for sm_90
    problem: Problem = Problem()
    accumulator: Accumulator = FLOAT64
    finish: str = "single_pass"  # or "two_pass", "atomic", or "alone" where a team is one thread
    mapping: str = "span"
    items: int = 4
    # For each operand. "vector": one aligned load; "scalars": a load an item; "same": one for all items.
    readers: tuple[str, ...] = ("vector",)
    loads: int = 1  # vectors that a thread has in flight
    max_threads: int = 256
    min_blocks: int = 1  # on one SM; caps the registers
    kept_ndim: int = 0
    summed_ndim: int = 0
    wide: bool = False  # outputs and vectors are counted in 64 bits
    # Where bounds leave a result undecided: the block starts over with this accumulator, or, if there
    # is none, marks the output for a "repair" program.
    fallback: Accumulator | None = None
    labels: str = "int64"  # the type of the offsets or the index
    negatives: str = "skipped"  # as in `ir.mappings.Grouped`
    is_thin: bool = False  # a sum by offsets has about as many groups as rows, or more
    is_sparse: bool = False  # a sorted index's offsets, as `plan.sort` explains
    carried: str | None = None  # the type of the rows that a sort carries, as `plan.sort` explains
    shares_lookups: bool = False  # the lanes that read one row each look up a different one in its index

    @property
    def is_repair(self) -> bool:
        return self.program in ("repair", "repair_segments")

    @property
    def skips_empty(self) -> bool:
        """Whether the output of an empty group is left as it is."""
        return self.problem.skips_empty or self.is_sparse

    @property
    def takes_turns(self) -> bool:
        """Whether a warp of a sum by offsets may have several tasks, which costs registers."""
        return self.wide or self.is_thin or self.is_repair

    @property
    def has_cells(self) -> bool:
        return self.accumulator.has_cells

    @property
    def is_bounds(self) -> bool:
        return self.accumulator.is_bounds

    @property
    def has_dependent(self) -> bool:
        """Whether another kernel follows, which may start early."""
        return self.finish == "two_pass" or (self.is_bounds and self.fallback is None)

    @property
    def passes_on_lossless(self) -> bool:
        """Whether a partial is an interval whose bounds agree, so that one of them does for both."""
        return self.accumulator.can_be_lossless and self.fallback is not None

    @property
    def operand_bytes(self) -> tuple[int, ...]:
        return tuple(TYPES[name].size for name in self.problem.operands)

    @property
    def value_bytes(self) -> tuple[int, ...]:
        """Those of the operands that are no index."""
        return tuple(
            size for at, size in enumerate(self.operand_bytes) if at not in self.problem.term.indices
        )

    @property
    def is_simple(self) -> bool:
        """Whether it adds one operand, much as it is, into one sum. It then needs few registers."""
        return len(self.readers) == 1 and self.problem.channels == 1 and self.problem.is_light

    @property
    def most_items(self) -> int:
        return VECTOR_BYTES // max(self.operand_bytes)

    @property
    def width(self) -> int:
        """The outputs that one thread adds to."""
        return self.items if self.mapping in ("columns", "segments", "sorted") else 1

    @property
    def has_overlaps(self) -> bool:
        """Whether vectors of outputs need not divide their run. The last one then moves back to fit."""
        return self.width > 1 and self.readers[0] == "scalars"

    @property
    def limbs(self) -> range:
        return self.accumulator.limbs(self.problem)

    @property
    def channel_words(self) -> int:
        """Workspace words that carry one sum to another block."""
        return 1 if self.passes_on_lossless else self.accumulator.partial_words(self.problem)

    @property
    def partial_words(self) -> int:
        return self.problem.channels * self.channel_words

    @property
    def node_words(self) -> int:
        """The 64-bit words of a thread's settled sums, as a sum by groups keeps them in memory."""
        is_whole = self.accumulator.is_associative and not self.has_cells  # a partial has an int64 in halves
        return self.width * (self.problem.channels if is_whole else self.partial_words)

    @property
    def cell_rows(self) -> int:
        """The 64-bit cells of shared memory that a thread adds into."""
        return self.problem.channels * self.accumulator.cells(self.problem)

    @property
    def most_vectors(self) -> int:
        """How many vectors one thread may add: a whole number of batches of loads."""
        ragged_ends = 2 * LINE_BYTES // WARP_THREADS  # single elements from either end of a span
        terms = (self.fallback or self.accumulator).most_terms(self.problem) - ragged_ends
        return terms // (self.items * self.loads) * self.loads

    def with_fallback(self) -> "KernelSpec":
        return self._replace(accumulator=self.fallback or self.accumulator, fallback=None)

    def kernel_name(self, kernel: str) -> str:
        """Return what a profiler shows: the main choices, and a hash that tells the others apart."""
        problem, term, words = self.problem, self.problem.term, [kernel]
        if self.mapping not in ("none", "sort", "states", "ordered"):
            steps = [
                "gathered" * bool(term.gathers),
                "formula" * term.is_computed,
                "abs" * term.is_absolute,
                "square" * (term.power > 1),
            ]
            steps += ["weighted" * term.is_weighted, "where" * term.is_selective]
            steps += ["initial" * problem.has_initial, problem.epilogue.name]
            words += [self.mapping * (self.mapping != kernel), problem.operands[0], *steps]
            words += ["in", self.accumulator.name]
        name = "_".join(filter(None, ["cute_vsum", *words]))[:NAME_LENGTH]
        return f"{name}_{zlib.crc32(repr(self).encode()):08x}"


class Step(NamedTuple):
    """One call of a compiled function. `plan.arguments` has the rest of its arguments."""

    spec: KernelSpec
    tile: tuple[int, ...]
    workspace_words: int


Plan = list[Step]
