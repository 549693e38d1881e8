"""A right 2-D convolution, written as a GPU kernel is: a tiled implicit GEMM with split-K.

The GEMM has a row for each output position, a column for each output channel, and a term for each
tap and input channel. Each step is a method, so that a fault can replace just that step.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from benchmarks.verdicts import reference
from benchmarks.verdicts.layers import Layer

TILE_POSITIONS, TILE_CHANNELS = 16, 8
PADDING = -1  # The address of a pixel of zeros.


class Tile(NamedTuple):
    """The rows and columns of the output that one thread block computes."""

    positions: slice
    channels: slice


def _slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


class Kernel:
    """Sums in float32, and rounds once to x's type."""

    def __init__(self, layer: Layer, arrays: dict[str, np.ndarray]) -> None:
        self.layer, self.dtype = layer, arrays["x"].dtype.name
        self.arrays = reference.channels_last(layer, arrays)
        self.shape = layer.batch * math.prod(layer.out_size), layer.out_channels
        self.blocks = math.ceil(layer.terms / layer.block)
        self.group_width = layer.out_channels // layer.groups
        self.tiles = [
            Tile(positions, channels)
            for group in _slices(0, layer.out_channels, self.group_width)
            for channels in _slices(group.start, group.stop, TILE_CHANNELS)
            for positions in _slices(0, self.shape[0], TILE_POSITIONS)
        ]

    def run(self) -> np.ndarray:
        """Returns the output, in the layer's layout."""
        x = self.load(self.arrays["x"])
        self.pixels = np.pad(x.reshape(-1, x.shape[-1]), [(0, 1), (0, 0)])  # The last is `PADDING`.
        self.filters = self.in_blocks(np.moveaxis(self.load(self.weights()), -1, 0))
        y = self.allocate()
        for tile in self.tiles:
            sums = self.reduce(self.partial_sums(tile))
            self.store(y, tile, self.round(self.epilogue(tile, sums)))
        return self.in_layout(y.reshape(self.layer.batch, *self.layer.out_size, -1))

    # Reading the operands.

    def weights(self) -> np.ndarray:
        """Returns w as HWIO."""
        return self.arrays["w"]

    def load(self, operand: np.ndarray) -> np.ndarray:
        return operand.astype(np.float32)

    def coordinate(self, output: np.ndarray, tap: np.ndarray) -> np.ndarray:
        """Returns the input row or column that an output's tap reads."""
        return output * self.layer.stride + tap * self.layer.dilation - self.layer.padding[0]

    def is_inside(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        height, width = self.layer.size
        return (row >= 0) & (row < height) & (column >= 0) & (column < width)

    def address(self, item: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Returns a pixel's index in `pixels`. A read beyond x gives zeros."""
        height, width = self.layer.size
        address = (item * height + row) * width + column
        is_in_x = (address >= 0) & (address < self.layer.batch * height * width)
        return np.where(self.is_inside(row, column) & is_in_x, address, PADDING)

    def addresses(self, positions: slice) -> np.ndarray:
        """Returns the address that each position reads for each tap."""
        layer, indices = self.layer, np.arange(positions.start, positions.stop)[:, None]
        item, row, column = np.unravel_index(indices, (layer.batch, *layer.out_size))
        tap_row, tap_column = np.divmod(np.arange(layer.kernel**2), layer.kernel)
        row, column = self.coordinate(row, tap_row), self.coordinate(column, tap_column)
        return self.address(item, row, column)

    def first_channel(self, tile: Tile) -> int:
        """Returns the first input channel of the tile's group."""
        return tile.channels.start // self.group_width * self.layer.group_channels

    def in_order(self, values: np.ndarray) -> np.ndarray:
        """Flattens (rows, taps, channels) to (rows, terms), in the order that w has in memory."""
        values = values.reshape(len(values), self.layer.kernel**2, -1)
        if self.layer.layout == "channels_first":
            values = values.swapaxes(1, 2)
        return values.reshape(len(values), -1)

    def in_blocks(self, values: np.ndarray) -> np.ndarray:
        """Returns (rows, taps, channels) as (blocks, rows, terms). Zeros fill the last block."""
        terms = self.in_order(values)
        if spare := -self.layer.terms % self.layer.block:
            terms = np.pad(terms, [(0, 0), (0, spare)])
        return terms.reshape(len(terms), self.blocks, -1).swapaxes(0, 1)

    def operands(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """Returns the blocks of the tile's patches of x, and of its filters."""
        first = self.first_channel(tile)
        pixels = self.pixels[:, first : first + self.layer.group_channels]
        patches = pixels[self.addresses(tile.positions)]
        return self.in_blocks(patches), self.filters[:, tile.channels]

    # The main loop.

    def multiply(self, patches: np.ndarray, filters: np.ndarray) -> np.ndarray:
        return patches @ filters.swapaxes(1, 2)

    def block_sums(self, tile: Tile) -> np.ndarray:
        """Returns each block's sums of products: (blocks, positions, channels)."""
        return self.multiply(*self.operands(tile))

    def splits(self) -> list[slice]:
        """Returns the blocks that each split takes."""
        count = self.layer.splits
        ends = [self.blocks * split // count for split in range(count + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def accumulate(self, addends: np.ndarray) -> np.ndarray:
        """Adds along the first axis, one after another."""
        return np.add.accumulate(addends)[-1]

    def partial_sums(self, tile: Tile) -> np.ndarray:
        """Returns each split's sums: (splits, positions, channels)."""
        blocks = self.block_sums(tile)
        return np.stack([self.accumulate(blocks[split]) for split in self.splits()])

    def reduce(self, partial_sums: np.ndarray) -> np.ndarray:
        """Adds the splits, as atomic additions to a float32 workspace would."""
        return self.accumulate(partial_sums)

    # The epilogue.

    def bias(self) -> np.ndarray:
        return self.arrays.get("bias", np.zeros(self.shape[1])).astype(np.float32)

    def residual(self) -> np.ndarray:
        residual = self.arrays.get("residual", np.zeros(self.shape))
        return residual.astype(np.float32).reshape(self.shape)

    def activate(self, values: np.ndarray) -> np.ndarray:
        return reference.ACTIVATIONS[self.layer.activation](values)

    def epilogue(self, tile: Tile, sums: np.ndarray) -> np.ndarray:
        return self.activate(sums + self.bias()[tile.channels] + self.residual()[tile])

    def round(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype)

    # Writing the output.

    def allocate(self) -> np.ndarray:
        return np.zeros(self.shape, self.dtype)

    def store(self, y: np.ndarray, tile: Tile, values: np.ndarray) -> None:
        y[tile] = values

    def in_layout(self, y: np.ndarray) -> np.ndarray:
        """Returns an NHWC output in the layer's layout."""
        return y if self.layer.layout == "channels_last" else y.transpose(0, 3, 1, 2).copy()
