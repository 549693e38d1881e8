"""What a Hopper GPU has, and what its copy engine (TMA) can address."""

MULTIPROCESSORS = 132  # Of an H100 SXM or an H200.
SHARED_MEMORY_BYTES = 232_448 - 4096  # Less barriers, alignment and Mosaic's own.
TMA_STRIDE_BYTES = 16  # Strides in global memory are multiples of this,
TMA_TARGET_BYTES = 128  # destinations in shared memory are aligned to this,
TMA_LONGEST_BOX = 256  # and no side of a copy is longer than this.
WGMMA_ROWS = 64
WGMMA_MOST_COLUMNS = 256
WARPGROUP_THREADS = 128
# A block is two consumer warpgroups and a producer, which share the registers.
CONSUMERS = 2
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 232, 40
MOST_ACCUMULATOR_REGISTERS = 192


def cdiv(size: int, block: int) -> int:
    """How many blocks cover a size. It is `pl.cdiv`, without the slow import of Pallas."""
    return -(-size // block)


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple
