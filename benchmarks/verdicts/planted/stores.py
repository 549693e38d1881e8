"""Faults that write right values to the wrong place, or not at all."""

from typing import ClassVar

import numpy as np

from benchmarks.verdicts.kernel import TILE_CHANNELS, TILE_POSITIONS, Tile
from benchmarks.verdicts.planted.fault import Fault


class TileStale(Fault):
    """One tile is copied out of shared memory while that still holds the tile before."""

    CAUSES = ("stale tile",)

    def store(self, y: np.ndarray, tile: Tile, values: np.ndarray) -> None:
        y[tile] = y[self.other_tile] if tile == self.tile else values


class TilesSwapped(Fault):
    CAUSES = ("swapped tiles",)

    def store(self, y: np.ndarray, tile: Tile, values: np.ndarray) -> None:
        y[{self.tile: self.other_tile, self.other_tile: self.tile}.get(tile, tile)] = values


class TileUnwritten(Fault):
    """The scheduler skips one tile."""

    CAUSES = ("unwritten tile",)

    def store(self, y: np.ndarray, tile: Tile, values: np.ndarray) -> None:
        if tile != self.tile:
            y[tile] = values


class LastPositionsUnwritten(Fault):
    """The count of tiles along the positions is rounded down."""

    CAUSES = ("unwritten tail tile", "unwritten tile")

    def store(self, y: np.ndarray, tile: Tile, values: np.ndarray) -> None:
        if len(values) == TILE_POSITIONS:
            y[tile] = values


class LastChannelsUnwritten(Fault):
    """The count of tiles along the channels is rounded down, and the test filled y with NaN."""

    CAUSES = ("unwritten tail tile", "unwritten tile")

    def allocate(self) -> np.ndarray:
        return np.full(self.shape, np.nan, self.dtype)

    def store(self, y: np.ndarray, tile: Tile, values: np.ndarray) -> None:
        if values.shape[1] == TILE_CHANNELS:
            y[tile] = values


class LaunchFailed(Fault):
    CAUSES = ("nothing written",)

    def store(self, y: np.ndarray, tile: Tile, values: np.ndarray) -> None:
        pass


class OutputInOtherLayout(Fault):
    """y is written as NCHW where it should be NHWC, or the reverse."""

    CAUSES = ("wrong layout",)

    def in_layout(self, y: np.ndarray) -> np.ndarray:
        memory = y.transpose(0, 3, 1, 2) if self.layer.layout == "channels_last" else y
        return memory.reshape(super().in_layout(y).shape)


class OutputAsCnhw(Fault):
    """The GEMM's (channels, positions) result is taken for NCHW, which it is for a batch of one."""

    CAUSES = ("batch and channel swapped", "wrong layout")
    NEEDS: ClassVar = {"layout": "channels_first"}

    def in_layout(self, y: np.ndarray) -> np.ndarray:
        return y.transpose(3, 0, 1, 2).reshape(super().in_layout(y).shape)


FAULTS = (
    TileStale,
    TilesSwapped,
    TileUnwritten,
    LastPositionsUnwritten,
    LastChannelsUnwritten,
    LaunchFailed,
    OutputInOtherLayout,
    OutputAsCnhw,
)
