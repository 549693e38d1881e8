"""A rough model of the cycles that a kernel takes, fitted on AMD Zen 4. It only ranks choices."""

import math

from jaxconv.cpu.blocking import LINE, Blocking
from jaxconv.cpu.layer import Layer
from jaxconv.cpu.microkernel import Product, Tile
from jaxconv.spec.layout import Layout

CYCLES_PER_PACKED_FLOAT = 0.4
CYCLES_PER_DECODED_TERM = 0.15


def step_cycles(tile: Tile) -> float:
    """Returns the time for one term of a whole tile, on a core with two 256-bit FMA units."""
    unit, accumulators = max(tile.lanes / 16, 0.5), tile.rows * tile.vectors
    left = accumulators * unit if tile.product is Product.BY_GROUP else tile.rows / 2
    loads, latency = left + tile.vectors * unit, 6 if tile.product is Product.BFLOAT16_PAIRS else 4
    return max(accumulators * unit, loads, latency) + 0.1 * left + 0.3 * tile.vectors * unit


def tile_cycles(tile: Tile, terms: float, starts: int = 1) -> float:
    """Returns the time for a tile's terms, in chains that are started and stored this often."""
    return terms * step_cycles(tile) + starts * (20 + 2 * tile.rows * tile.vectors)


def row_overhead(layer: Layer) -> int:
    """Returns what the ends of a row cost, in positions. Channels-first, they split cache lines."""
    return 8 if layer.spec.layout is Layout.CHANNELS_LAST else 2 * LINE


def cycles_per_float(floats: int, stride: int) -> float:
    """Returns the time to pack from an array, which is longer if it is large or transposed."""
    return min(0.25 * max(floats / 2**17, 1) ** 0.4, 0.8) + (0.3 if stride > 1 else 0)


def window_cycles(blocking: Blocking) -> float:
    """Returns the time to pack one window."""
    slots = math.prod(each.slots for each in blocking.windows)
    channels = blocking.groups * blocking.inputs
    layer = blocking.layer
    per_float = cycles_per_float(math.prod(layer.spec.geometry.x_shape), layer.x_strides[-1])
    row_ends = 1 + row_overhead(layer) / blocking.windows[-1].length
    cycles = slots * (3 + channels * per_float) * row_ends
    if blocking.winograd_axes:
        cycles += blocking.points * blocking.transformed.window_floats * CYCLES_PER_PACKED_FLOAT
    return blocking.halves * cycles


def product_cycles(
    blocking: Blocking, rows: int, terms: float, per_float: float, tiles: int = 1
) -> float:
    """Returns the time to multiply one packed window by every panel, and to pack those."""
    tile = blocking.tile
    one_tile = tile_cycles(tile, terms, tiles)
    packing = blocking.halves * terms * tile.vectors * tile.lanes * per_float
    return blocking.points * blocking.panels * (max(rows / tile.rows + 0.3, 1) * one_tile + packing)


def cache_factor(blocking: Blocking, scratch_bytes: int) -> float:
    """Returns how much slower a task runs for using this much scratch."""
    cache, per_doubling = 2**19, 0.01
    if blocking.winograd_axes:  # It streams through its buffers one point at a time.
        cache = 2**21
    elif blocking.layer.has_narrow_groups:  # It does little but move data.
        cache, per_doubling = 2**16, 0.12
    return 1 + per_doubling * max(math.log2(scratch_bytes / cache), 0)
