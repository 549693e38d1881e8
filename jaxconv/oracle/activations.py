"""The oracle's table of activations, in float64."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxconv.oracle.elementary import logistic, special
from jaxconv.oracle.rounding import round_to
from jaxconv.oracle.sums import multiply
from jaxconv.spec import checks
from jaxconv.spec.activation import Activation

type Function = Callable[[np.ndarray, np.ndarray, str], np.ndarray]
type Limit = Callable[[Any], Any]  # Of the parameter, which may be one for each channel.


@dataclasses.dataclass(frozen=True)
class Formula:
    """An activation and its derivative, as functions of z, its parameter and the epilogue's type.

    Attributes:
      steepest: At least the largest size of the derivative.
      curvature: Likewise for the second derivative, on each side of zero.
      kink: At least the jump in the derivative at zero.
      masks_cotangent: Whether a derivative of zero gives a gradient of zero even for inf and NaN.
      follows_input: Whether, for positive z, it rises and lies between z / 2 and z.
    """

    value: Function
    derivative: Function
    steepest: Limit = lambda _: 1.13
    curvature: Limit = lambda _: 0.8
    kink: Limit = lambda _: 0
    masks_cotangent: bool = False
    follows_input: bool = True


def _gated(z: np.ndarray, gate: np.ndarray) -> np.ndarray:
    """Returns z * gate, where a closed gate also closes on inf."""
    return np.where(gate == 0, np.copysign(0, z), z * gate)


def _normal_cdf(z: np.ndarray) -> np.ndarray:
    return special("erfc")(z * -math.sqrt(0.5)) / 2


def _cubic(z: np.ndarray) -> np.ndarray:
    """Returns twice the argument of GELU's tanh, for (1 + tanh(u)) / 2 is logistic(2u)."""
    return 2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)


def _gelu_tanh_derivative(z: np.ndarray, *_: object) -> np.ndarray:
    gate, growth = logistic(_cubic(z)), 2 * math.sqrt(2 / math.pi) * (z + 0.134145 * z**3)
    return gate + _gated(growth, gate * logistic(-_cubic(z)))


def _over_alpha(values: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return values / np.where(alpha == 0, 1, alpha)


def _snake_derivative(z: np.ndarray, alpha: np.ndarray, dtype: str) -> np.ndarray:
    """Returns 1 + sin(2 * angle), in a form that cancels less."""
    angle = round_to(alpha * z, dtype)
    return np.square(np.sin(angle) + np.cos(angle))


FORMULAS = {
    "relu": Formula(
        lambda z, *_: np.where(z <= 0, 0, z),
        lambda z, *_: np.where(z <= 0, 0.0, 1.0),
        curvature=lambda _: 0,
        kink=lambda _: 1,
        masks_cotangent=True,
    ),
    "leaky_relu": Formula(
        lambda z, slope, _: np.where(z > 0, z, z * slope),
        lambda z, slope, _: np.where(z > 0, 1.0, slope),
        steepest=lambda slope: max(1.13, abs(slope)),
        curvature=lambda _: 0,
        kink=lambda slope: 1 + abs(slope),
    ),
    "elu": Formula(
        lambda z, alpha, _: np.where(z > 0, z, alpha * np.expm1(z)),
        lambda z, alpha, _: np.where(z > 0, 1.0, alpha * np.exp(z)),
        steepest=lambda alpha: max(1, abs(alpha)),
        curvature=abs,
        kink=lambda alpha: abs(1 - alpha),
    ),
    "silu": Formula(
        lambda z, *_: _gated(z, logistic(z)),
        lambda z, *_: logistic(z) + _gated(z, logistic(z) * logistic(-z)),
    ),
    "gelu": Formula(
        lambda z, *_: _gated(z, _normal_cdf(z)),
        lambda z, *_: _normal_cdf(z) + _gated(z, np.exp(-z * z / 2)) / math.sqrt(2 * math.pi),
    ),
    "gelu_tanh": Formula(lambda z, *_: _gated(z, logistic(_cubic(z))), _gelu_tanh_derivative),
    "tanh": Formula(lambda z, *_: np.tanh(z), lambda z, *_: np.cosh(z) ** -2, follows_input=False),
    "sigmoid": Formula(
        lambda z, *_: logistic(z), lambda z, *_: logistic(z) * logistic(-z), follows_input=False
    ),
    "snake": Formula(
        lambda z, alpha, dtype: z + _over_alpha(np.sin(round_to(alpha * z, dtype)) ** 2, alpha),
        _snake_derivative,
        steepest=lambda _: 2,
        curvature=lambda alpha: 2 * abs(alpha),
        follows_input=False,
    ),
}


def formula(activation: Activation) -> Formula:
    return FORMULAS[checks.choice("activation", activation.name, FORMULAS)]


@np.errstate(all="ignore")
def activate(z: np.ndarray, activation: Activation | None, dtype: str) -> np.ndarray:
    """Returns the activation of z, with its parameter rounded to `dtype`."""
    if activation is None:
        return z
    return formula(activation).value(z, round_to(activation.parameter, dtype), dtype)


@np.errstate(all="ignore")
def activation_slope(
    z: np.ndarray, activation: Activation | None, dtype: str = "float64"
) -> np.ndarray:
    """Returns the activation's derivative at z."""
    if activation is None:
        return np.ones_like(z)
    return formula(activation).derivative(z, round_to(activation.parameter, dtype), dtype)


@np.errstate(all="ignore")
def snake_alpha_slope(z: np.ndarray, alpha: np.ndarray, dtype: str) -> np.ndarray:
    """Returns Snake's derivative by its alpha."""
    angle = round_to(alpha * z, dtype)
    share = _over_alpha(np.sin(angle), alpha)
    return share * (2 * z * np.cos(angle) - share)


def cotangent_of_input(
    cotangent: np.ndarray, z: np.ndarray, activation: Activation | None, dtype: str, rounds: bool
) -> np.ndarray:
    """Returns the cotangent times the slope. If it `rounds`, that and the slope are `dtype`."""
    if activation is None:
        return cotangent
    slope = activation_slope(z, activation, dtype)
    if formula(activation).masks_cotangent:
        return np.where(slope == 0, 0, cotangent)
    return multiply(cotangent, round_to(slope, dtype), dtype) if rounds else cotangent * slope
