"""The contract between the planner and the kernels: what is compiled in, and what is passed at run time."""

from typing import Final, NamedTuple

from cute_vsum.plan import fixed_point
from cute_vsum.plan.dtypes import EXACT_ACCUMULATORS, STATE, TYPES
from cute_vsum.plan.layout import Axis

PACKET_BYTES: Final = 16
LINE_BYTES: Final = 128
WARP_THREADS: Final = 32
SCRATCH_WORDS: Final = 120 * 1024  # 64-bit words: 960 KiB
RELAY_SPLITS: Final = 4096  # the most partials that one block collects in a single pass
UPLOAD_WORDS: Final = 256  # of a table, in one launch's parameters


class KernelSpec(NamedTuple):
    """All that changes a compiled function. No length is in it, so a new length reuses the binary."""

    program: str  # a key of kernels.programs.PROGRAMS
    arch: int  # 90 for sm_90
    element: str = "float32"  # the input's real scalar type
    result: str = "float32"  # the output's real scalar type, or dtypes.STATE
    zero_imaginary: bool = False  # a real sum into a complex result
    negate: tuple[bool, bool] = (False, False)  # even and odd output scalars: real and imaginary parts
    transform: str | None = None
    accumulator: str = "float64"
    source: str = "span"  # "span", "table", or how a strided packet is read: "vector", "window", "gather"
    finish: str = "single_pass"
    columns: bool = False  # neighbouring threads serve neighbouring outputs rather than one output
    width: int = 1  # running sums in a thread; a packet's scalars are dealt to them in turn
    kept_rank: int = 0
    summed_rank: int = 0
    max_threads: int = 256
    min_blocks: int = 1  # on one SM; caps the registers
    loads: int = 1  # packets that a thread has in flight

    @property
    def element_bytes(self) -> int:
        return TYPES[self.element].size

    @property
    def result_bytes(self) -> int:
        return 8 if self.result == STATE else TYPES[self.result].size

    @property
    def packet_items(self) -> int:
        return PACKET_BYTES // self.element_bytes

    @property
    def is_exact(self) -> bool:
        return self.accumulator in EXACT_ACCUMULATORS

    @property
    def is_strided(self) -> bool:
        return self.source not in ("span", "table")

    @property
    def packs_outputs(self) -> bool:
        """Whether a packet lies across outputs rather than along a summed axis."""
        return self.columns and self.source != "gather"

    @property
    def limbs(self) -> range:
        return fixed_point.limbs_in_use(self.accumulator, self.element)

    @property
    def partial_words(self) -> int:
        """Scratch words that carry one group's sums to another block."""
        if self.is_exact:
            return len(self.limbs) + 2  # and the two infinities
        return self.width * (2 if self.accumulator == "int64" else 1)


class Grid(NamedTuple):
    """A launch of `tiles * splits` blocks.

    A block holds 2**log_groups groups of threads, and a group's lanes serve one output packet: `width`
    output scalars. The blocks of one tile split the summed elements of the same outputs between them.
    """

    threads: int
    splits: int
    tiles: int = 1
    log_groups: int = 0
    log_lanes: int = 0  # only strided sources have groups; for the others a group is the block
    first_output: int = 0
    end_output: int = 1
    scalar_stride: int = 0  # bytes in the output between a packet's scalars


class SpanShape(NamedTuple):
    """One stretch of memory, read by the first `workers` blocks."""

    size: int  # bytes
    workers: int
    streaming: int  # nonzero to mark the cache lines for early eviction


class TableShape(NamedTuple):
    """Many stretches, as a device array of (address, bytes in all earlier ones), closed by the total.

    Stretch i belongs to the blocks from `(earlier bytes >> log_block_bytes) + i` on.
    """

    entries: int
    log_block_bytes: int


class StridedShape(NamedTuple):
    """Any view. Axes count packets, fastest first; the first of `summed` or of `kept` holds the run."""

    kept: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    run: int  # scalars along the axis that is cut into packets
    packets: int  # for each output packet
    share: int  # of those, for each split
    footprint: int  # bytes from the input's address that may be read


Shape = SpanShape | TableShape | StridedShape


class Plan(NamedTuple):
    spec: KernelSpec
    shape: Shape
    grids: tuple[Grid, ...]  # several where the outputs' partials do not fit the scratch at once
    scratch_words: int
