"""Launch shapes, as data. `python -m cute_vsum.bench --tune` prints the dense table for a card."""

from typing import Final, NamedTuple

from cute_vsum.plan.spec import KernelSpec

KIB: Final = 2**10
MIB: Final = 2**20
ANY_SIZE: Final = 2**63


class Card(NamedTuple):
    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    slow_float64: bool = False


# The cards that run float64 at half of float32's rate. Their architecture does not tell: the H20 and the H800
# share the H100's, at a sixtieth of its rate.
FAST_FLOAT64_MODELS: Final = frozenset(
    ("A30", "A100", "A800", "H100", "H200", "GH200", "B100", "B200", "GB200")
)


class DenseRow(NamedTuple):
    """How to sum a dense input of up to `max_bytes`."""

    max_bytes: int
    threads: int
    blocks_per_multiprocessor: int  # at most; 0 means one block in all
    streaming: bool
    claiming: bool = False  # for fixed point only


# A table serves the cards that have its key in their name.
DENSE_TABLES: Final = {
    # Measured on an NVIDIA H100 80GB HBM3.
    "H100": (
        DenseRow(4 * KIB, 256, 0, True),
        DenseRow(32 * KIB, 1024, 0, True),
        DenseRow(2 * MIB, 256, 4, True),
        DenseRow(32 * MIB, 512, 16, True),
        DenseRow(64 * MIB, 512, 64, True),
        # Two such blocks leave an SM partly empty. Fewer loads in flight evict fewer dirty lines.
        DenseRow(128 * MIB, 768, 64, True),
        DenseRow(384 * MIB, 704, 256, True),
        DenseRow(768 * MIB, 896, 128, True),
        DenseRow(2048 * MIB, 1024, 128, False),
        DenseRow(ANY_SIZE, 1024, 512, False),
    ),
    # Measured on an NVIDIA H200 from 96 to 512 MiB, where its faster memory needs the SMs full.
    # The other rows are the H100's.
    "H200": (
        DenseRow(4 * KIB, 256, 0, True),
        DenseRow(32 * KIB, 1024, 0, True),
        DenseRow(2 * MIB, 256, 4, True),
        DenseRow(32 * MIB, 512, 16, True),
        DenseRow(768 * MIB, 512, 128, True),
        DenseRow(2048 * MIB, 1024, 128, False),
        DenseRow(ANY_SIZE, 1024, 512, False),
    ),
}

# Not measured. 512 threads fill the SM of every supported card, and few blocks keep the float64
# work of the finish small on cards that are slow at it.
DEFAULT_DENSE_TABLE: Final = (
    DenseRow(4 * KIB, 128, 0, True),
    DenseRow(32 * KIB, 512, 0, True),
    DenseRow(512 * MIB, 512, 16, True),
    DenseRow(ANY_SIZE, 512, 64, False),
)


class DenseTile(NamedTuple):
    max_threads: int
    loads: int  # vectors that a thread has in flight


# The rest was measured on an NVIDIA H100 80GB HBM3, and is used on every card.
DENSE_TILE: Final = DenseTile(1024, 2)
# For terms that take arithmetic, measured on an NVIDIA H200. Blocks live longer, to spread the finish's cost.
HEAVY_TILE: Final = DenseTile(256, 4)
FORMULA_ROWS: Final = DenseRow(16 * KIB, 256, 0, True), DenseRow(ANY_SIZE, 256, 32, True)
SUMMARY_ROWS: Final = DenseRow(16 * KIB, 256, 0, True), DenseRow(ANY_SIZE, 256, 4, True)
BOUNDS_ROW: Final = DenseRow(ANY_SIZE, 256, 16, True)
LIST_TILE: Final = DenseTile(256, 4)
LIST_BLOCKS_PER_MULTIPROCESSOR: Final = 32
# Widening float8 takes most of the time that loading it does, so its blocks must overlap the two.
FLOAT8_ROW: Final = DenseRow(ANY_SIZE, 256, 64, True)
FLOAT8_MIN_BYTES: Final = 32 * MIB

BLOCK_CELL_BYTES: Final = 72 * KIB  # of shared memory, at most
# Exact totals of these lengths go by bounds. For others, starting over would cost more than torch's sum.
BOUNDED_TOTALS: Final = range(2**15 + 1, 2**18 + 1)
# Where float64 is slow, longer totals and lists go by bounds.
MOST_UNBOUNDED_TERMS: Final = 2**22
# An exact sum of more reads its columns in vectors, though that takes a second launch.
MOST_SCALAR_COLUMN_TERMS: Final = 2**23


def dense_tile(spec: KernelSpec) -> DenseTile:
    if spec.problem.is_light and not spec.is_bounds:
        return DENSE_TILE
    return HEAVY_TILE if len(spec.readers) <= 3 else HEAVY_TILE._replace(loads=2)


def dense_rows(spec: KernelSpec, card: Card) -> tuple[DenseRow, ...]:
    """Return the table for a span."""
    if spec.has_cells:
        return _rows_with_cells(spec, card)
    if not spec.problem.is_light:
        return FORMULA_ROWS if spec.problem.term.is_computed else SUMMARY_ROWS
    rows = next((rows for model, rows in DENSE_TABLES.items() if model in card.name), DEFAULT_DENSE_TABLE)
    if spec.problem.operands[0].startswith("float8"):
        return (*(row for row in rows if row.max_bytes <= FLOAT8_MIN_BYTES), FLOAT8_ROW)
    return rows


def _rows_with_cells(spec: KernelSpec, card: Card) -> tuple[DenseRow, ...]:
    """Setting up a block's cells takes time, and so does a claim. Narrow elements are more work a byte."""
    most = 1024 if spec.operand_bytes[0] < 4 else 768  # threads on an SM
    rows = (6 * MIB, 512, False), (32 * MIB, 768, False), (ANY_SIZE, most, True)
    block, resident = spec.max_threads, resident_blocks(spec, card)
    return tuple(
        DenseRow(size, block, min(threads // block, resident), True, claiming)
        for size, threads, claiming in rows
    )


def cell_threads(spec: KernelSpec) -> int:
    return next(threads for threads in (256, 128, 64, 32) if 8 * spec.cell_rows * threads <= BLOCK_CELL_BYTES)


def resident_blocks(spec: KernelSpec, card: Card) -> int:
    """Return how many blocks of a fixed-point kernel an SM holds."""
    reserved = 2 * KIB  # by the driver and the finish
    by_memory = card.shared_bytes_per_multiprocessor // (8 * spec.cell_rows * spec.max_threads + reserved)
    return min(by_memory, 1024 // spec.max_threads)


def cell_loads(spec: KernelSpec) -> int:
    """Fewer threads need more loads in flight each."""
    loads = dense_tile(spec).loads if cell_threads(spec) == 256 else 8
    while spec._replace(loads=loads).most_vectors == 0:
        loads //= 2
    return loads


def dense_blocks(spec: KernelSpec, card: Card) -> int:
    """Return the blocks that an SM must have registers for."""
    if spec.is_bounds or not spec.problem.is_light:
        return 1
    if card.arch == 80 and spec.problem.term.is_weighted:  # there, a full SM leaves too few for two operands
        return 1
    return card.threads_per_multiprocessor // spec.max_threads


def most_lossless_terms(spec: KernelSpec) -> int:
    """Return the terms of ordinary data in which, most of the time, no block's float64 sum loses a bit."""
    return 2**21 if spec.operand_bytes[0] == 4 else 2**24
