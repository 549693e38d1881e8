"""Faults that read the wrong elements of x or w."""

from typing import ClassVar

import numpy as np

from benchmarks.verdicts.kernel import Tile
from benchmarks.verdicts.planted.fault import Fault


class ColumnUnchecked(Fault):
    """Columns are not checked, so the left and right halos read the neighbouring rows."""

    CAUSES = ("halo from the next row",)

    def is_inside(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return super().is_inside(row, np.zeros_like(column))


class RowUnchecked(Fault):
    """Rows are not checked, so the top and bottom halos read the neighbouring images."""

    CAUSES = ("halo from the next batch item",)
    NEEDS: ClassVar = {"layout": "channels_last"}

    def is_inside(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return super().is_inside(np.zeros_like(row), column)


class CoordinatesClamped(Fault):
    """A coordinate outside the image is clamped, where it should give zero."""

    CAUSES = ("wrong padding mode",)

    def address(self, item: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        height, width = self.layer.size
        return super().address(item, row.clip(0, height - 1), column.clip(0, width - 1))


class PaddingBeforeNotAfter(Fault):
    """The odd element of a strided layer's "same" padding goes before the image."""

    CAUSES = ("wrong padding side",)
    NEEDS: ClassVar = {"stride": 2, "padding": (0, 1)}

    def coordinate(self, output: np.ndarray, tap: np.ndarray) -> np.ndarray:
        return super().coordinate(output, tap) - 1


class DilationIgnored(Fault):
    CAUSES = ("dilation ignored",)
    NEEDS: ClassVar = {"dilation": 2, "padding": (2, 2)}

    def coordinate(self, output: np.ndarray, tap: np.ndarray) -> np.ndarray:
        return output * self.layer.stride + tap - self.layer.padding[0]


class StrideIgnored(Fault):
    CAUSES = ("stride ignored",)
    NEEDS: ClassVar = {"stride": 2}

    def coordinate(self, output: np.ndarray, tap: np.ndarray) -> np.ndarray:
        return output + tap * self.layer.dilation - self.layer.padding[0]


class GroupOffsetIgnored(Fault):
    """Every group reads the first group's input channels."""

    CAUSES = ("group offset ignored",)
    NEEDS: ClassVar = {"groups": 2, "out_channels": 20}

    def first_channel(self, tile: Tile) -> int:
        return 0


class KernelFlipped(Fault):
    """It computes a true convolution, not a cross-correlation."""

    CAUSES = ("flipped kernel",)

    def weights(self) -> np.ndarray:
        return super().weights()[::-1, ::-1]


class WeightsReadAsOhwi(Fault):
    """It expects w in the order of CUTLASS and cuDNN."""

    CAUSES = ("wrong layout",)

    def weights(self) -> np.ndarray:
        w = super().weights()
        memory = w if self.layer.layout == "channels_last" else w.transpose(3, 2, 0, 1)
        return np.moveaxis(memory.reshape(w.shape[-1], *w.shape[:-1]), 0, -1)


FAULTS = (
    ColumnUnchecked,
    RowUnchecked,
    CoordinatesClamped,
    PaddingBeforeNotAfter,
    DilationIgnored,
    StrideIgnored,
    GroupOffsetIgnored,
    KernelFlipped,
    WeightsReadAsOhwi,
)
