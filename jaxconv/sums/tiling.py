"""Chooses the tile of a `Sum`: how much of each label to take at once."""

import math
from collections.abc import Collection, Iterable

from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums.blocks import Access
from jaxconv.sums.summer import Summer

type Tile = dict[str, int]

_LOOP_STATE_BYTES = 16384
# Enough for any epilogue, so that the epilogue changes neither the tiles nor a fast sum's bits.
_EPILOGUE_BYTES = 64


def _count(labels: Iterable[str], tile: Tile) -> int:
    return math.prod(tile[label] for label in labels)


def tile_bytes(spec: ContractSpec, summer: Summer, tile: Tile) -> int:
    """Returns an upper bound on XLA's temporary memory."""
    problem = spec.sum
    total = _LOOP_STATE_BYTES + _count(problem.y, tile) * (summer.output_bytes + _EPILOGUE_BYTES)
    if summer.of_tile:
        return total + summer.fixed_bytes
    for axes, dtype, term_bytes in zip(
        (problem.x, problem.w), (spec.x_dtype, spec.w_dtype), summer.term_bytes, strict=True
    ):
        access = Access.of(problem, axes, tile)
        positions = math.prod(access.index_sizes(tile).values())
        width = max(formats.itemsize(dtype), formats.itemsize(spec.epilogue_dtype))
        total += positions * 8 * (len(axes) + 1)  # The gather's index, which XLA may copy.
        total += positions * _count(access.sliced, tile) * 5 * width
        total += _count({*problem.looped(axes), *problem.summed}, tile) * term_bytes
    return total


def choose_tile(spec: ContractSpec, summer: Summer, limit: float, whole: Collection[str]) -> Tile:
    """Returns a tile within `limit`, or else the smallest. No label in `whole` is split.

    Each step halves the label that adds least to the memory traffic of the whole sum. Summed labels
    are split from the outermost in, so that chunks keep the order of the terms.
    """
    extents, summed = dict(spec.sum.loops), spec.sum.summed

    def tiles(tile: Tile, label: str) -> int:
        return -(-extents[label] // tile[label])

    def traffic(tile: Tile) -> int:
        return tile_bytes(spec, summer, tile) * math.prod(tiles(tile, label) for label in tile)

    tile = dict(extents)
    while True:
        splittable = [label for label in summed if tile[label] > 1 and label not in whole]
        splittable = [] if summer.of_tile else splittable[:1]
        if _count(summed, tile) <= (summer.most_terms or math.inf):
            outputs = [label for label in spec.sum.y if tile[label] > 1 and label not in whole]
            splittable = outputs + splittable
            if not splittable or tile_bytes(spec, summer, tile) <= limit:
                return tile
        halves = (
            tile | {label: -(-extents[label] // (2 * tiles(tile, label)))} for label in splittable
        )
        tile = min(halves, key=traffic)
