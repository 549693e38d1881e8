"""The limits of a Hopper GPU and of its copy engine (TMA)."""

from jaxconv.spec.target import Target

SHARED_MEMORY_BYTES = 232_448 - 4096  # Less barriers, alignment and Mosaic's own use.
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
    """Returns the quotient rounded up, as `pl.cdiv` does, without the slow import of Pallas."""
    return -(-size // block)


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple


def why_not(target: Target) -> str | None:
    """Returns why the target cannot run a Hopper kernel, or None if it can."""
    if target.interpreter is None and target.platform != "cuda":
        return (
            f"the kernel needs a Hopper GPU, and this call is for {target.platform}; to simulate "
            "one, make the call inside `with jaxconv.testing.interpret_pallas():`"
        )
    if target.interpreter is None and target.compute_capability not in (None, "9.0"):
        return (
            "the kernel needs a Hopper GPU (compute capability 9.0), and this one has "
            f"{target.compute_capability}"
        )
    return None
