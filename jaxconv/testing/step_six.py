"""The oracle's norm and activations, with their derivatives, on float64 rows of channels."""

import dataclasses
import math

import numpy as np

from jaxconv.spec.activation import Activation
from jaxconv.spec.norm import NormSpec
from jaxconv.testing.rounding import round_to

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def activate(z: np.ndarray, activation: Activation | None, dtype: str) -> np.ndarray:
    if activation is None:
        return z
    with np.errstate(all="ignore"):
        if activation.name == "silu":
            return z / (1 + np.exp(-z))
        if activation.name == "gelu":
            return z * _erfc(-z / math.sqrt(2)) / 2
        if activation.name == "relu":
            return np.where(z <= 0, 0, z)
        return np.where(z > 0, z, z * round_to(activation.negative_slope, dtype))


def activation_slope(z: np.ndarray, activation: Activation | None) -> np.ndarray:
    if activation is None:
        return np.ones_like(z)
    with np.errstate(all="ignore"):
        if activation.name == "silu":
            return (1 + z / (1 + np.exp(z))) / (1 + np.exp(-z))
        if activation.name == "gelu":
            return _erfc(-z / math.sqrt(2)) / 2 + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        if activation.name == "relu":
            return np.where(z <= 0, 0.0, 1.0)
        return np.where(z > 0, 1.0, activation.negative_slope)


@dataclasses.dataclass(frozen=True)
class Normalisation:
    spec: NormSpec
    gamma: np.ndarray

    @property
    def least_divisor(self) -> float:
        eps = self.spec.eps
        return eps / math.sqrt(self.spec.channels) if self.spec.clamp else math.sqrt(eps)

    def divisor(self, z: np.ndarray) -> np.ndarray:
        combine = np.maximum if self.spec.clamp else np.hypot
        return combine(root_mean_square(z), self.least_divisor)

    def follows_z(self, z: np.ndarray) -> np.ndarray:
        """Whether each row's divisor changes with the row."""
        return (root_mean_square(z) >= self.least_divisor) | (not self.spec.clamp)

    @np.errstate(all="ignore")
    def __call__(self, z: np.ndarray) -> np.ndarray:
        return z / self.divisor(z) * self.gamma

    @np.errstate(all="ignore")
    def gradients(self, cotangent: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of z and of gamma."""
        unit, scaled = z / self.divisor(z), cotangent * self.gamma
        along = (scaled * unit).mean(-1, keepdims=True) * self.follows_z(z)
        return (scaled - unit * along) / self.divisor(z), (cotangent * unit).sum(0)


def root_mean_square(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=-1, keepdims=True) / math.sqrt(rows.shape[-1])
