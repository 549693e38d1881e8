"""Faults that round where they should not, or in the wrong direction."""

import functools
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from benchmarks.verdicts import formats
from benchmarks.verdicts.kernel import Tile
from benchmarks.verdicts.planted.fault import Fault

_OPERAND_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "TF32 operands": formats.rounded_to_tf32,
    "float16 operands": functools.partial(formats.rounded, dtype="float16"),
    "bfloat16 operands": functools.partial(formats.rounded, dtype="bfloat16"),
}


class RoundsOperands(Fault):
    """Rounds x and w to the format that its cause names."""

    def load(self, operand: np.ndarray) -> np.ndarray:
        return _OPERAND_ROUNDINGS[self.CAUSES[0]](super().load(operand))

    def causes(self) -> set[str]:
        """Adds any format that gives the same operands, as TF32 and float16 can."""
        operands = [self.arrays[name].astype(np.float32) for name in ("x", "w")]
        return {
            cause
            for cause, rounded in _OPERAND_ROUNDINGS.items()
            if all(np.array_equal(rounded(each), self.load(each)) for each in operands)
        }


class Tf32Operands(RoundsOperands):
    CAUSES = ("TF32 operands",)


class Float16Operands(RoundsOperands):
    CAUSES = ("float16 operands",)


class Bfloat16Operands(RoundsOperands):
    CAUSES = ("bfloat16 operands",)


class TruncatedTf32Operands(Fault):
    """It gives float32 bits to a TF32 instruction without rounding them."""

    CAUSES = ("TF32 operands", "truncation")

    def load(self, operand: np.ndarray) -> np.ndarray:
        return formats.truncated_to_tf32(super().load(operand))


class HalfAccumulator(Fault):
    """Each block is added to an accumulator of x's type, or of float16 if x is float32."""

    CAUSES = ("half-precision accumulator",)
    NEEDS: ClassVar = {"splits": 1}

    def accumulate(self, addends: np.ndarray) -> np.ndarray:
        half = "float16" if self.dtype == "float32" else self.dtype
        total = np.zeros_like(addends[0])
        for addend in addends:
            total = formats.rounded(total + addend, half)
        return total


class HalfWorkspace(Fault):
    """Each split's sums pass through a workspace of x's type, or of bfloat16 if x is float32."""

    CAUSES = ("narrow split-K sums",)

    def partial_sums(self, tile: Tile) -> np.ndarray:
        half = "bfloat16" if self.dtype == "float32" else self.dtype
        return formats.rounded(super().partial_sums(tile), half)


class ResultTruncated(Fault):
    CAUSES = ("truncation",)

    def round(self, values: np.ndarray) -> np.ndarray:
        return formats.truncated(values, self.dtype)


class BiasInSecondKernel(Fault):
    """The sums are stored in y's type, and a second kernel adds the bias."""

    CAUSES = ("bias added after a rounding", "extra rounding")
    NEEDS: ClassVar = {"bias": True}

    def reduce(self, partial_sums: np.ndarray) -> np.ndarray:
        return formats.rounded(super().reduce(partial_sums), self.dtype)


class ResultRoundedTwice(Fault):
    """The result passes through float16, or through bfloat16 if y is float16."""

    CAUSES = ("extra rounding",)

    def round(self, values: np.ndarray) -> np.ndarray:
        other = "bfloat16" if self.dtype == "float16" else "float16"
        return super().round(formats.rounded(values, other))


FAULTS = (
    Tf32Operands,
    TruncatedTf32Operands,
    Float16Operands,
    Bfloat16Operands,
    HalfAccumulator,
    HalfWorkspace,
    ResultTruncated,
    BiasInSecondKernel,
    ResultRoundedTwice,
)
