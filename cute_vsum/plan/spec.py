"""The contract between the planner and the kernels: what is compiled in, and what is passed at run time.

A *vector* is the `items` neighbouring elements that a thread reads at once. A *team* of threads, its
*members*, adds up one output, or one vector of outputs. A *tile* is the outputs of a block's teams. Where
tiles are few, several blocks *split* each one's terms, and meet through *partials* in the workspace.
"""

from typing import Final, NamedTuple

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.ir.problem import FIXED_POINT, Problem
from cute_vsum.plan import superaccumulator

VECTOR_BYTES: Final = 16
SECTOR_BYTES: Final = 32
LINE_BYTES: Final = 128
WARP_THREADS: Final = 32
RELAY_SPLITS: Final = 4096  # the most partials that one block collects in a single pass
COUNTED_SPLITS: Final = 2**15  # the most fixed-point partials whose count fits beside their sum
UPLOAD_WORDS: Final = 480  # of a list's directory, in the 4 KiB of one launch's parameters

# The workspace, in 64-bit words. The words that many blocks touch have a cache line each.
NEXT_CHUNK_WORD: Final = 0
UNDECIDED_WORD: Final = 16
REPAIR_TICKET_WORD: Final = 32
FIRST_PARTIAL_WORD: Final = 48
WORKSPACE_WORDS: Final = 120 * 1024  # 960 KiB
PARTIAL_WORDS: Final = WORKSPACE_WORDS - FIRST_PARTIAL_WORD

# Workspace words for one running sum of each accumulator that lives in registers.
REGISTER_WORDS: Final = {"float32": 1, "float64": 1, "int64": 2, "interval": 2, "compensated": 3}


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
    """

    program: str  # a key of kernels.programs.PROGRAMS
    arch: int  # 90 for sm_90
    problem: Problem = Problem()
    accumulator: str = "float64"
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
    fallback: str | None = None
    labels: str = "int64"  # the type of the offsets or the index
    # A negative index is "skipped"; or "refused", as one too large is; or "wrapped", to count from the end.
    negatives: str = "skipped"
    is_thin: bool = False  # a sum by offsets has about as many groups as rows, or more

    @property
    def is_repair(self) -> bool:
        return self.program in ("repair", "repair_segments", "refresh_sort")

    @property
    def takes_turns(self) -> bool:
        """Whether a warp of a sum by offsets may have several tasks, which costs registers."""
        return self.wide or self.is_thin or self.is_repair

    @property
    def is_fixed_point(self) -> bool:
        return self.accumulator in FIXED_POINT

    @property
    def is_bounds(self) -> bool:
        return self.accumulator in ("interval", "compensated")

    @property
    def has_dependent(self) -> bool:
        """Whether another kernel follows, which may start early."""
        return self.finish == "two_pass" or (self.is_bounds and self.fallback is None)

    @property
    def passes_on_lossless(self) -> bool:
        """Whether a partial is an interval whose bounds agree, so that one of them does for both."""
        return self.accumulator == "interval" and self.fallback is not None

    @property
    def operand_bytes(self) -> tuple[int, ...]:
        return tuple(TYPES[name].size for name in self.problem.term.operands)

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
        return superaccumulator.limbs_in_use(self.accumulator, self.problem.term)

    @property
    def channel_words(self) -> int:
        """Workspace words that carry one sum to another block."""
        if self.is_fixed_point:
            return len(self.limbs) + 2  # and the two infinities
        return 1 if self.passes_on_lossless else REGISTER_WORDS[self.accumulator]

    @property
    def partial_words(self) -> int:
        return self.problem.channels * self.channel_words

    @property
    def node_words(self) -> int:
        """The 64-bit words of a thread's settled sums, as a sum by groups keeps them in memory."""
        return self.width * (self.problem.channels if self.accumulator == "int64" else self.partial_words)

    @property
    def cell_rows(self) -> int:
        """The 64-bit cells of shared memory in a thread's fixed-point accumulator."""
        return self.problem.channels * (
            superaccumulator.BINS if self.accumulator == "bins" else self.channel_words
        )

    @property
    def most_vectors(self) -> int:
        """How many vectors one thread may add: a whole number of batches of loads."""
        if not self.is_fixed_point:
            return self.with_fallback().most_vectors if self.fallback else 2**50
        ragged_ends = 2 * LINE_BYTES // WARP_THREADS  # single elements from either end of a span
        terms = superaccumulator.terms_per_thread(self.accumulator, self.problem.term) - ragged_ends
        return terms // (self.items * self.loads) * self.loads

    def with_fallback(self) -> "KernelSpec":
        return self._replace(accumulator=str(self.fallback), fallback=None)


class Step(NamedTuple):
    """One call of a compiled function. Its arguments, all of them numbers, are in this order:

    the mean of nothing, for a mean
    the `tile`, which `plan.grids` defines for each mapping
    the stream and the workspace
    the addresses of the output, of the divisors if the problem has them, and of the operands
    the sizes: a span's count; a list's entries and count; or the kept and then the summed `layout.Axis`;
        or for groups what `launcher.GroupsLauncher` gives
    """

    spec: KernelSpec
    tile: tuple[int, ...]
    workspace_words: int


Plan = list[Step]
