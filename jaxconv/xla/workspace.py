"""Chooses the largest tile that a workspace limit and a method allow."""

import bisect
import math
from collections.abc import Callable, Sequence

from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import INDEX_LIMIT, Geometry
from jaxconv.xla import windows
from jaxconv.xla.method import Method

DEFAULT = 2**30
# Within this, no temporary array has more elements than a 32-bit index can count.
LARGEST = 4 * INDEX_LIMIT
_LOOP_STATE_BYTES = 4096
# A gather holds up to four int32 coordinates for each position, and XLA may copy them.
_INDEX_BYTES = 32


def budget(limit: int | None, default: int, reserved: int = 0) -> int:
    """Returns the bytes that tiles may use, after `reserved` is taken from the caller's limit."""
    return default if limit is None else min(limit - reserved, LARGEST)


def tile_bytes(geometry: Geometry, tile: Sequence[int], method: Method) -> int:
    """Returns an upper bound on XLA's temporary memory for (N, *S, C) tiles of the output.

    It assumes the costliest layout and epilogue, so that neither changes the tiles, or the bits.
    """
    part = windows.tile_geometry(geometry, tile[:-1]).replace(out_channels=tile[-1])
    # An axis that is cropped, and not cut into tiles, is first read whole.
    positions = part.batch * math.prod(
        max(inner.padded, outer.size if outputs == outer.out else 0)
        for inner, outer, outputs in zip(part.axes, geometry.axes, tile[1:-1], strict=True)
    )
    elements = (
        3 * positions * part.in_channels
        + 2 * math.prod(part.w_shape)
        + 3 * math.prod(part.y_shape)
        + method.lowering.scratch(part)
    )
    if method.arithmetic.split is not None:  # Three terms of an operand, and three results.
        sizes = positions * part.in_channels, math.prod(part.w_shape), math.prod(part.y_shape)
        elements += 3 * sum(sizes)
    width = formats.itemsize(method.accumulator)
    return elements * width + positions * _INDEX_BYTES + _LOOP_STATE_BYTES


def is_untiled(spec: ConvSpec, method: Method, reserved: int = 0) -> bool:
    """Returns whether a library call can be given the whole arrays."""
    geometry = spec.geometry
    if not method.is_library_call or geometry.is_symbolic:
        return method.is_library_call
    if spec.workspace_limit is None and (method.arithmetic.rounded_to or spec.numerics.precision):
        shapes = geometry.padded_shape, geometry.y_shape
        # It then needs no more memory than `lax` does, unless it builds patches.
        if method.lowering.scratch(geometry) <= 5 * max(map(math.prod, shapes)) <= 5 * INDEX_LIMIT:
            return True
    needed = tile_bytes(geometry, geometry.y_shape, method)
    return needed <= budget(spec.workspace_limit, LARGEST, reserved)


def smallest_tile(geometry: Geometry, *, split_channels: bool) -> tuple[int, ...]:
    splits = split_channels and geometry.groups == 1
    return (1,) * (geometry.rank + 1) + (1 if splits else geometry.out_channels,)


def choose_tile(
    geometry: Geometry, method: Method, limit: int, *, split_channels: bool
) -> tuple[int, ...]:
    """Returns a tile within `limit`, or else the smallest. It grows from the last axis out."""
    extents = geometry.y_shape
    if geometry.is_symbolic:
        return extents
    most_positions = method.tile_positions or geometry.positions
    tile = list(smallest_tile(geometry, split_channels=split_channels))

    def grow(dimension: int, budget: int) -> None:
        def fits(size: int) -> bool:
            trial = [*tile[:dimension], size, *tile[dimension + 1 :]]
            return (
                math.prod(trial[:-1]) <= most_positions
                and tile_bytes(geometry, trial, method) <= budget
            )

        tile[dimension] = tile_size(extents[dimension], fits)

    if geometry.positions <= most_positions and tile_bytes(geometry, extents, method) <= limit:
        return extents
    if tile[-1] < extents[-1]:
        grow(len(tile) - 1, limit // 2)  # Weights get half, so that tiles are not left tiny.
    for dimension in range(geometry.rank, -1, -1):
        grow(dimension, limit)
        if tile[dimension] < extents[dimension]:
            break
    return tuple(tile)


def tile_size(extent: int, fits: Callable[[int], bool]) -> int:
    """Returns a size for an axis's tiles that `fits`, or else 1."""
    if fits(extent):
        return extent
    largest = max(bisect.bisect_left(range(1, extent), True, key=lambda size: not fits(size)), 1)
    # Equal tiles compile one loop, not two: worth up to a third more tiles.
    fewest = -(-extent // largest)
    counts = range(fewest, fewest + min(fewest // 3, 64) + 1)
    count = next((count for count in counts if extent % count == 0), fewest)
    return -(-extent // count)
