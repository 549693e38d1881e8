"""The base class of the faults."""

import dataclasses
import re
import zlib
from typing import ClassVar

import numpy as np

from benchmarks.verdicts.kernel import TILE_CHANNELS, TILE_POSITIONS, Kernel, Tile
from benchmarks.verdicts.layers import Layer


class Fault(Kernel):
    """A kernel with one fault.

    Attributes:
      CAUSES: The names of `verify`'s causes that are true of it. If there is none, any is wrong.
      NEEDS: The fields of `Layer` that must change for the fault to matter.
      tile, other_tile: Two neighbouring whole tiles, for a fault that is confined to a tile.
      element: A position and channel, for one that is confined to an element.
    """

    CAUSES: ClassVar[tuple[str, ...]] = ()
    NEEDS: ClassVar[dict[str, object]] = {}

    def __init__(self, layer: Layer, arrays: dict[str, np.ndarray], seed: int) -> None:
        super().__init__(layer, arrays)
        case = f"{self.name()} {self.dtype} {layer.terms}"
        self.rng = np.random.default_rng([seed, zlib.crc32(case.encode())])
        whole = [i for i, tile in enumerate(self.tiles) if self.is_whole(tile)]
        index = self.rng.choice([i for i in whole if i - 1 in whole])
        self.other_tile, self.tile = self.tiles[index - 1 : index + 1]
        self.element = tuple(int(i) for i in self.rng.integers(self.shape))

    @classmethod
    def name(cls) -> str:
        """Returns the class's name in snake case."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    @classmethod
    def adapted(cls, layer: Layer) -> Layer:
        """Returns the layer with what this fault needs."""
        return dataclasses.replace(layer, **cls.NEEDS)

    def causes(self) -> set[str]:
        """Returns the causes that are true of it on this layer and data."""
        return set(self.CAUSES)

    def is_whole(self, tile: Tile) -> bool:
        return [axis.stop - axis.start for axis in tile] == [TILE_POSITIONS, TILE_CHANNELS]

    def mask(self, index: tuple[int | slice, ...]) -> np.ndarray:
        """Returns an array of the output's shape that is true at this index."""
        mask = np.zeros(self.shape, bool)
        mask[index] = True
        return mask
