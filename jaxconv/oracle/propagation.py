"""How an error grows through a rounding, a sum, a norm and an activation, in both passes."""

import dataclasses
import math

import numpy as np

from jaxconv.oracle.activations import activate, activation_slope, formula
from jaxconv.oracle.norm import Normalization, root_mean_square
from jaxconv.oracle.rounding import format_limits, least_normal, round_to
from jaxconv.spec.activation import Activation

# The error of an activation, in ULPs of its input.
ACTIVATION_ULPS = 8
# A norm's divisor has half the ULPs of its sum, and these for squares, mean, eps and rsqrt.
_DIVISOR_ULPS = 5


def ulp(name: str) -> float:
    return 2.0 ** -format_limits(name)[0]


def sum_error(magnitude: np.ndarray, terms: int, accumulator: str) -> np.ndarray:
    if accumulator.startswith("complex"):  # Each of its two parts has twice the terms.
        return 2 * sum_error(magnitude, 2 * terms, np.finfo(accumulator).dtype.name)
    # CPUs flush each subnormal product and partial sum to zero.
    flushed = 2 * terms * least_normal(accumulator)
    return magnitude * math.expm1((terms + 1) * math.log1p(ulp(accumulator))) + flushed


def after_rounding(error: np.ndarray, value: np.ndarray, name: str | None) -> np.ndarray:
    if name is None:
        return error
    return error + ulp(name) * np.maximum(np.abs(value) + error, least_normal(name))


@dataclasses.dataclass(frozen=True)
class Bounded:
    """True values, and how far from them the ones computed in `dtype` may be."""

    value: np.ndarray
    error: np.ndarray
    dtype: str

    @property
    def magnitude(self) -> np.ndarray:
        return np.abs(self.value) + self.error

    def exactly(self, value: np.ndarray) -> "Bounded":
        return Bounded(value, np.zeros(np.shape(value)), self.dtype)

    def rounded_to(self, name: str | None) -> "Bounded":
        """Returns the values in a format. Only one near a tie can then differ."""
        if name is None:
            return self
        low, high = (round_to(self.value + side * self.error, name) for side in (-1, 1))
        return Bounded(round_to(self.value, name), high - low, self.dtype)

    def _rounded(self, value: np.ndarray, error: np.ndarray) -> "Bounded":
        error = after_rounding(error, value, self.dtype) + least_normal(self.dtype)
        return Bounded(value, error, self.dtype)

    def __mul__(self, other: "Bounded") -> "Bounded":
        error = self.error * other.magnitude + np.abs(self.value) * other.error
        return self._rounded(self.value * other.value, error)

    def __sub__(self, other: "Bounded") -> "Bounded":
        return self._rounded(self.value - other.value, self.error + other.error)

    def sum(self, axis: int) -> "Bounded":
        value, error, magnitude = (
            each.sum(axis, keepdims=True) for each in (self.value, self.error, self.magnitude)
        )
        own = sum_error(magnitude, self.value.shape[axis], self.dtype)
        return Bounded(value, error + own, self.dtype)


def _divisor_error(z: Bounded, norm: Normalization) -> np.ndarray:
    """Returns the error of a norm's divisor, which moves by at most the RMS of z's errors."""
    divisor, inherited = norm.divisor(z.value), root_mean_square(z.error)
    ulps = norm.spec.channels / 2 + _DIVISOR_ULPS
    own = math.expm1(ulps * math.log1p(ulp(z.dtype))) * (divisor + inherited)
    return inherited + own + 2 * least_normal(z.dtype) / divisor


def _scale_and_unit(z: Bounded, norm: Normalization) -> tuple[Bounded, Bounded]:
    divisor, error = norm.divisor(z.value), _divisor_error(z, norm)
    least = np.maximum(divisor - error, norm.least_divisor * (1 - _DIVISOR_ULPS * ulp(z.dtype)))
    scale = Bounded(1 / divisor, np.maximum(1 / least - 1 / divisor, error / divisor**2), z.dtype)
    unit = z * scale
    widest = 2.01 * math.sqrt(norm.spec.channels)  # Whatever z is, no quotient is past half this.
    return scale, dataclasses.replace(unit, error=np.fmin(unit.error, widest))


def _normalized(z: Bounded, norm: Normalization | None) -> Bounded:
    return z if norm is None else _scale_and_unit(z, norm)[1] * z.exactly(norm.gamma)


def norm_and_activation(
    z: Bounded, norm: Normalization | None, activation: Activation | None
) -> Bounded:
    z = _normalized(z, norm)
    if activation is None:
        return z
    steepest = max(formula(activation).steepest, abs(activation.negative_slope))
    error = steepest * (z.error + ACTIVATION_ULPS * ulp(z.dtype) * z.magnitude)
    return Bounded(activate(z.value, activation, z.dtype), error, z.dtype)


def _slope(z: Bounded, activation: Activation | None) -> Bounded:
    slope = activation_slope(z.value, activation)
    if activation is None:
        return z.exactly(slope)
    if (curvature := formula(activation).curvature) is not None:
        error = curvature * z.error
    else:  # Either side of the kink may be taken.
        error = (np.abs(z.value) <= z.error) * (1 + abs(activation.negative_slope))
    return Bounded(slope, error + ACTIVATION_ULPS * ulp(z.dtype) * (1 + np.abs(z.value)), z.dtype)


def norm_and_activation_gradients(
    cotangent: np.ndarray, z: Bounded, norm: Normalization | None, activation: Activation | None
) -> tuple[Bounded, Bounded | None]:
    """Returns the gradient of z and, with a norm, each row's share of the gradient of gamma."""
    slope = _slope(_normalized(z, norm), activation)
    if norm is None:
        return Bounded(cotangent * slope.value, np.abs(cotangent) * slope.error, z.dtype), None
    inner = z.exactly(cotangent) * slope
    (scale, unit), scaled = _scale_and_unit(z, norm), inner * z.exactly(norm.gamma)
    # Near the clamp, either side of it may be taken.
    distance = np.abs(root_mean_square(z.value) - norm.least_divisor)
    doubt = norm.spec.clamp & (distance <= _divisor_error(z, norm))
    share = Bounded(norm.is_unclamped(z.value), doubt + 4 * ulp(z.dtype), z.dtype)
    along = (scaled * unit).sum(1) * share * z.exactly(np.array(1 / norm.spec.channels))
    return scaled * scale - unit * along * scale, inner * unit
