"""The oracle's table of activations, in float64."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from jaxconv.oracle.rounding import round_to
from jaxconv.spec import checks
from jaxconv.spec.activation import Activation

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


@dataclasses.dataclass(frozen=True)
class Formula:
    """An activation and its derivative, as functions of z and of the negative slope.

    Attributes:
      steepest: At least the largest size of the derivative, apart from a negative slope.
      curvature: Likewise for the second derivative, or None if it is linear on each side of zero.
      masks_cotangent: Whether a derivative of zero gives a gradient of zero even for inf and NaN.
    """

    value: Callable[[np.ndarray, np.ndarray], np.ndarray]
    derivative: Callable[[np.ndarray, float], np.ndarray]
    steepest: float = 1.13
    curvature: float | None = None
    masks_cotangent: bool = False


def _gelu_tanh(z: np.ndarray) -> np.ndarray:
    return z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2


def _gelu_tanh_derivative(z: np.ndarray) -> np.ndarray:
    tanh = np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
    return (1 + tanh + z * (1 - tanh**2) * math.sqrt(2 / math.pi) * (1 + 0.134145 * z**2)) / 2


FORMULAS = {
    "relu": Formula(
        lambda z, _: np.where(z <= 0, 0, z),
        lambda z, _: np.where(z <= 0, 0.0, 1.0),
        masks_cotangent=True,
    ),
    "leaky_relu": Formula(
        lambda z, slope: np.where(z > 0, z, z * slope),
        lambda z, slope: np.where(z > 0, 1.0, slope),
    ),
    "silu": Formula(
        lambda z, _: z / (1 + np.exp(-z)),
        lambda z, _: (1 + z / (1 + np.exp(z))) / (1 + np.exp(-z)),
        curvature=0.8,
    ),
    "gelu": Formula(
        lambda z, _: z * _erfc(-z / math.sqrt(2)) / 2,
        lambda z, _: _erfc(-z / math.sqrt(2)) / 2 + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi),
        curvature=0.8,
    ),
    "gelu_tanh": Formula(
        lambda z, _: _gelu_tanh(z), lambda z, _: _gelu_tanh_derivative(z), curvature=0.8
    ),
}


def formula(activation: Activation) -> Formula:
    return FORMULAS[checks.choice("activation", activation.name, FORMULAS)]


@np.errstate(all="ignore")
def activate(z: np.ndarray, activation: Activation | None, dtype: str) -> np.ndarray:
    """Returns the activation of z, with its negative slope rounded to `dtype`."""
    if activation is None:
        return z
    return formula(activation).value(z, round_to(activation.negative_slope, dtype))


@np.errstate(all="ignore")
def activation_slope(z: np.ndarray, activation: Activation | None) -> np.ndarray:
    """Returns the activation's derivative at z."""
    if activation is None:
        return np.ones_like(z)
    return formula(activation).derivative(z, activation.negative_slope)
