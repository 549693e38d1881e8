"""Faults in what follows the sum: its scale, the bias, the residual and the activation."""

import math
from typing import ClassVar

import numpy as np

from benchmarks.verdicts.planted.fault import Fault


class SplitsAveraged(Fault):
    """The reduction takes the mean of the splits, not their sum."""

    CAUSES = ("wrong scale",)

    def reduce(self, partial_sums: np.ndarray) -> np.ndarray:
        return super().reduce(partial_sums) / len(partial_sums)


class BiasMissing(Fault):
    CAUSES = ("bias missing",)
    NEEDS: ClassVar = {"bias": True}

    def bias(self) -> np.ndarray:
        return np.zeros_like(super().bias())


class BiasAddedBySplit(Fault):
    """Every split adds the bias."""

    CAUSES = ("bias added twice",)
    NEEDS: ClassVar = {"bias": True}

    def bias(self) -> np.ndarray:
        return super().bias() * self.layer.splits


class BiasOffByOne(Fault):
    """Each channel gets the next one's bias, and the last gets the zero that follows."""

    CAUSES = ("bias shifted",)
    NEEDS: ClassVar = {"bias": True}

    def bias(self) -> np.ndarray:
        return np.pad(super().bias()[1:], (0, 1))


class ResidualMissing(Fault):
    CAUSES = ("residual missing",)
    NEEDS: ClassVar = {"residual": True, "activation": "relu"}

    def residual(self) -> np.ndarray:
        return np.zeros_like(super().residual())


class ActivationMissing(Fault):
    CAUSES = ("activation missing",)
    NEEDS: ClassVar = {"residual": True, "activation": "relu"}

    def activate(self, values: np.ndarray) -> np.ndarray:
        return values


class ReluForSilu(Fault):
    CAUSES = ("wrong activation",)
    NEEDS: ClassVar = {"activation": "silu"}

    def activate(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(values, 0)


class GeluByTanh(Fault):
    """It uses the tanh approximation of GELU, which is off by up to 0.0005."""

    CAUSES = ("wrong activation",)
    NEEDS: ClassVar = {"activation": "gelu"}

    def activate(self, values: np.ndarray) -> np.ndarray:
        return values * (1 + np.tanh(math.sqrt(2 / math.pi) * (values + 0.044715 * values**3))) / 2


FAULTS = (
    SplitsAveraged,
    BiasMissing,
    BiasAddedBySplit,
    BiasOffByOne,
    ResidualMissing,
    ActivationMissing,
    ReluForSilu,
    GeluByTanh,
)
