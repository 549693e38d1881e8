"""The oracle's form of a call to `rms_norm`."""

import dataclasses
from typing import Any

import numpy as np

from jaxconv.spec.norm import RmsNormSpec, build_rms_norm_spec
from jaxconv.testing.rounding import store, widen
from jaxconv.testing.step_six import Normalisation, activate, activation_slope


@dataclasses.dataclass(frozen=True)
class NormProblem:
    """x is float64 rows of channels."""

    spec: RmsNormSpec
    x: np.ndarray
    norm: Normalisation

    @classmethod
    def build(cls, x: Any, gamma: Any, **options: Any) -> "NormProblem":
        options.pop("implementation", None)
        spec = build_rms_norm_spec(np.asarray(x), np.asarray(gamma), **options)
        return cls(spec, _rows(x, spec), Normalisation(spec.norm, widen(gamma)))

    def as_rows(self, cotangent: Any) -> np.ndarray:
        if (shape := np.shape(cotangent)) != self.spec.out_shape:
            raise ValueError(f"cotangent has shape {shape}; pass x's, {self.spec.out_shape}.")
        return _rows(cotangent, self.spec)

    def as_output(self, rows: np.ndarray) -> np.ndarray:
        axis = self.spec.channel_axis
        others = np.delete(self.spec.out_shape, axis)
        return np.moveaxis(rows.reshape(*others, rows.shape[-1]), -1, axis)

    def result(self) -> np.ndarray:
        spec = self.spec
        rows = activate(self.norm(self.x), spec.activation, spec.epilogue_dtype)
        return self.as_output(store(rows, spec.out_dtype))

    def gradients(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        slope = activation_slope(self.norm(self.x), self.spec.activation)
        dx, dgamma = self.norm.gradients(rows * slope, self.x)
        return {
            "x": self.as_output(store(dx, self.spec.x_dtype)),
            "gamma": store(dgamma, self.spec.norm.gamma_dtype),
        }


def _rows(array: Any, spec: RmsNormSpec) -> np.ndarray:
    return np.moveaxis(widen(array), spec.channel_axis, -1).reshape(-1, spec.norm.channels)
