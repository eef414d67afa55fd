"""Launch shapes, as data. `python -m cute_vsum.bench --tune` prints the dense table for a card."""

from typing import Final, NamedTuple

KIB: Final = 2**10
MIB: Final = 2**20
ANY_SIZE: Final = 2**63


class Card(NamedTuple):
    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int


class DenseRow(NamedTuple):
    """How to sum a dense input of up to `max_bytes`."""

    max_bytes: int
    threads: int
    blocks_per_multiprocessor: int  # at most; 0 means one block in all
    streaming: bool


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


class Tile(NamedTuple):
    max_threads: int
    loads: int  # 128-bit loads that a thread has in flight


# The rest was measured on an NVIDIA H100 80GB HBM3, and is used on every card.
DENSE_TILE: Final = Tile(1024, 2)
# Widening float8 takes most of the time that loading it does, so its blocks must overlap the two.
FLOAT8_ROW: Final = DenseRow(ANY_SIZE, 256, 64, True)
FLOAT8_MIN_BYTES: Final = 32 * MIB
TABLE_TILE: Final = Tile(256, 4)
TABLE_BLOCKS_PER_MULTIPROCESSOR: Final = 32

EXACT_TILES: Final = {"bins": Tile(256, 4), "limbs": Tile(128, 8)}
# Setting up and settling a block's accumulators takes time, so small inputs get fewer blocks.
EXACT_SMALL_BYTES: Final = 16 * MIB
EXACT_BLOCKS_PER_MULTIPROCESSOR: Final = (2, 4)  # small and large, if shared memory allows

STRIDED_LOADS: Final = {"vector": 4, "window": 2, "gather": 2}  # the last two need more registers a load
GATHER_PACKETS_PER_BLOCK: Final = 1024

COLUMN_THREADS: Final = 512
COLUMN_THREADS_PER_MULTIPROCESSOR: Final = 1024
COLUMN_PACKETS_PER_LANE: Final = 16  # longer columns get more lanes
COLUMN_TILE_PACKETS: Final = (32, 8)  # across: the wide tile, and the narrow one that spares splits

# A row's order of additions follows from these and its length, and never from the card or the batch.
ROW_THREADS: Final = 256
ROW_PACKETS_PER_LANE: Final = 4  # twice this where a row has more than a warp
ROW_PACKETS_PER_WARP: Final = 512  # longer rows get more than a warp
ROW_PACKETS_PER_BLOCK: Final = 4096  # longer rows get more than a block
ROW_MAX_SPLITS: Final = 16384


def dense_table(card: Card) -> tuple[DenseRow, ...]:
    return next((rows for model, rows in DENSE_TABLES.items() if model in card.name), DEFAULT_DENSE_TABLE)


def dense_row(card: Card, element: str, size: int) -> DenseRow:
    if element.startswith("float8") and size > FLOAT8_MIN_BYTES:
        return FLOAT8_ROW
    return next(row for row in dense_table(card) if size <= row.max_bytes)
