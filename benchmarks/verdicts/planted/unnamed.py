"""Faults for which `verify` has no name. It should catch them and give no cause."""

from typing import ClassVar

import numpy as np

from benchmarks.verdicts.formats import FRACTION_BITS
from benchmarks.verdicts.kernel import Tile
from benchmarks.verdicts.planted.fault import Fault


class Noise(Fault):
    """The sums are random numbers of about the right size."""

    def reduce(self, partial_sums: np.ndarray) -> np.ndarray:
        sums = super().reduce(partial_sums)
        return self.rng.standard_normal(sums.shape, np.float32) * sums.std()


class StaleOperandsInOneTile(Fault):
    """A barrier is missing, so one block of x meets the filters of the block before."""

    def operands(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        patches, filters = super().operands(tile)
        if tile == self.tile:
            block, filters = self.rng.integers(1, self.blocks), filters.copy()
            filters[block] = filters[block - 1]
        return patches, filters


class AccumulatorNotCleared(Fault):
    """One tile starts from the sums of the tile before."""

    def partial_sums(self, tile: Tile) -> np.ndarray:
        sums = super().partial_sums(tile)
        return sums + super().partial_sums(self.other_tile) if tile == self.tile else sums


class OneBitFlipped(Fault):
    """The top bit of the fraction flips in one element of y."""

    def in_layout(self, y: np.ndarray) -> np.ndarray:
        codes = y.reshape(self.shape).view(f"uint{8 * y.itemsize}")
        codes[self.element] ^= 1 << (FRACTION_BITS[self.dtype] - 1)
        return super().in_layout(y)


class ResidualAfterActivation(Fault):
    NEEDS: ClassVar = {"residual": True, "activation": "relu"}

    def epilogue(self, tile: Tile, sums: np.ndarray) -> np.ndarray:
        return self.activate(sums + self.bias()[tile.channels]) + self.residual()[tile]


FAULTS = (
    Noise,
    StaleOperandsInOneTile,
    AccumulatorNotCleared,
    OneBitFlipped,
    ResidualAfterActivation,
)
