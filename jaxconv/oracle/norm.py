"""The oracle's RMS norm, on float64 rows of channels."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle.activations import activate, activation_slope
from jaxconv.oracle.rounding import store, widen
from jaxconv.spec.norm import NormSpec, RmsNormSpec, build_rms_norm_spec


def root_mean_square(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=-1, keepdims=True) / math.sqrt(rows.shape[-1])


@dataclasses.dataclass(frozen=True)
class Normalization:
    """Divides each row by its root mean square, and scales it by gamma."""

    spec: NormSpec
    gamma: np.ndarray

    @property
    def least_divisor(self) -> float:
        eps = self.spec.eps
        return eps / math.sqrt(self.spec.channels) if self.spec.clamp else math.sqrt(eps)

    def divisor(self, z: np.ndarray) -> np.ndarray:
        combine = np.maximum if self.spec.clamp else np.hypot
        return combine(root_mean_square(z), self.least_divisor)

    def is_unclamped(self, z: np.ndarray) -> np.ndarray:
        """Returns whether each row's divisor depends on the row."""
        return (root_mean_square(z) >= self.least_divisor) | (not self.spec.clamp)

    @np.errstate(all="ignore")
    def __call__(self, z: np.ndarray) -> np.ndarray:
        return z / self.divisor(z) * self.gamma

    @np.errstate(all="ignore")
    def gradients(self, cotangent: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the gradients of z and of gamma."""
        unit, scaled = z / self.divisor(z), cotangent * self.gamma
        along = (scaled * unit).mean(-1, keepdims=True) * self.is_unclamped(z)
        return (scaled - unit * along) / self.divisor(z), (cotangent * unit).sum(0)


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    """One call of `rms_norm`. `x` holds the chosen rows; gradients need them all."""

    spec: RmsNormSpec
    x: np.ndarray
    norm: Normalization

    @classmethod
    def build(
        cls, x: ArrayLike, gamma: ArrayLike, rows: np.ndarray | slice = np.s_[:], **options: Any
    ) -> Self:
        options.pop("implementation", None)
        spec = build_rms_norm_spec(np.asarray(x), np.asarray(gamma), **options)
        return cls(spec, widen(_rows(x, spec)[rows]), Normalization(spec.norm, widen(gamma)))

    def as_rows(self, cotangent: ArrayLike) -> np.ndarray:
        if (shape := np.shape(cotangent)) != self.spec.out_shape:
            raise ValueError(f"cotangent has shape {shape}; pass x's, {self.spec.out_shape}.")
        return widen(_rows(cotangent, self.spec))

    def as_output(self, rows: np.ndarray) -> np.ndarray:
        axis = self.spec.channel_axis
        others = np.delete(self.spec.out_shape, axis)
        return np.moveaxis(rows.reshape(*others, rows.shape[-1]), -1, axis)

    def result(self) -> np.ndarray:
        rows = activate(self.norm(self.x), self.spec.activation, self.spec.epilogue_dtype)
        return store(rows, self.spec.out_dtype)

    def gradients(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        slope = activation_slope(self.norm(self.x), self.spec.activation)
        dx, dgamma = self.norm.gradients(rows * slope, self.x)
        return {
            "x": self.as_output(store(dx, self.spec.x_dtype)),
            "gamma": store(dgamma, self.spec.norm.gamma_dtype),
        }


def _rows(array: ArrayLike, spec: RmsNormSpec) -> np.ndarray:
    return np.moveaxis(np.asarray(array), spec.channel_axis, -1).reshape(-1, spec.norm.channels)
