"""How an error grows through a rounding, a sum, a norm and an activation, in both passes."""

import dataclasses
import math

import numpy as np

from jaxconv.oracle.activations import activate, activation_slope, formula, snake_alpha_slope
from jaxconv.oracle.norm import Normalization
from jaxconv.oracle.rounding import format_limits, least_normal, round_to
from jaxconv.spec.activation import Activation

# The error of an activation, in ULPs of its input plus its value at zero.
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


def _centred(z: Bounded, norm: Normalization) -> Bounded:
    return z if norm.spec.groups is None else z - _mean(z, norm)


def _mean(z: Bounded, norm: Normalization) -> Bounded:
    own = sum_error(norm.total(z.magnitude), norm.count + 1, z.dtype) / norm.count
    return Bounded(norm.mean(z.value), norm.mean(z.error) + own, z.dtype)


def _divisor_error(z: Bounded, norm: Normalization) -> np.ndarray:
    """Returns the error of a norm's divisor, which moves by at most the RMS of z's errors."""
    divisor, inherited = norm.divisor(z.value), norm.root_mean_square(z.error)
    ulps = norm.count / 2 + _DIVISOR_ULPS
    own = math.expm1(ulps * math.log1p(ulp(z.dtype))) * (divisor + inherited)
    return inherited + own + 2 * least_normal(z.dtype) / divisor


def _scale_and_unit(z: Bounded, norm: Normalization) -> tuple[Bounded, Bounded]:
    divisor, error = norm.divisor(z.value), _divisor_error(z, norm)
    least = np.maximum(divisor - error, norm.least_divisor * (1 - _DIVISOR_ULPS * ulp(z.dtype)))
    scale = Bounded(1 / divisor, np.maximum(1 / least - 1 / divisor, error / divisor**2), z.dtype)
    unit = z * scale
    widest = 2.01 * math.sqrt(norm.count)  # Whatever z is, no quotient is past half this.
    return scale, dataclasses.replace(unit, error=np.fmin(unit.error, widest))


def _normalized(z: Bounded, norm: Normalization | None) -> Bounded:
    if norm is None:
        return z
    value = _scale_and_unit(_centred(z, norm), norm)[1] * z.exactly(norm.gamma)
    return value if norm.beta is None else value - z.exactly(-norm.beta)


def norm_and_activation(
    z: Bounded, norm: Normalization | None, activation: Activation | None
) -> Bounded:
    z = _normalized(z, norm)
    if activation is None:
        return z
    size = z.magnitude + np.abs(activate(np.zeros(()), activation, z.dtype))
    own = ACTIVATION_ULPS * ulp(z.dtype) * size
    error = formula(activation).steepest(activation.parameter) * (z.error + own)
    return Bounded(activate(z.value, activation, z.dtype), error, z.dtype)


def _slope(z: Bounded, activation: Activation | None) -> Bounded:
    slope = activation_slope(z.value, activation, z.dtype)
    if activation is None:
        return z.exactly(slope)
    row, parameter = formula(activation), activation.parameter
    curvature, is_near_zero = row.curvature(parameter), np.abs(z.value) <= z.error
    inherited = curvature * z.error + is_near_zero * row.kink(
        parameter
    )  # Either side may be taken.
    own = ACTIVATION_ULPS * ulp(z.dtype) * (1 + np.abs(z.value)) * np.maximum(curvature, 1)
    return Bounded(slope, inherited + own, z.dtype)


def _snake_alpha_slope(z: Bounded, alpha: np.ndarray) -> Bounded:
    """Its size is at most 3z², and that of its derivative by z is at most 2|z|."""
    error = z.magnitude * (2 * z.error + 3 * ACTIVATION_ULPS * ulp(z.dtype) * z.magnitude)
    return Bounded(snake_alpha_slope(z.value, alpha, z.dtype), error, z.dtype)


def norm_and_activation_gradients(
    cotangent: np.ndarray, z: Bounded, norm: Normalization | None, activation: Activation | None
) -> tuple[Bounded, dict[str, Bounded]]:
    """Returns the gradient of z, and each row's share of those of gamma, beta or Snake's alpha."""
    slope, shares = _slope(_normalized(z, norm), activation), {}
    if activation and np.ndim(activation.parameter):
        shares["frequency"] = z.exactly(cotangent) * _snake_alpha_slope(z, activation.parameter)
    if norm is None:
        return Bounded(cotangent * slope.value, np.abs(cotangent) * slope.error, z.dtype), shares
    inner, z = z.exactly(cotangent) * slope, _centred(z, norm)
    (scale, unit), scaled = _scale_and_unit(z, norm), inner * z.exactly(norm.gamma)
    # Near the clamp, either side of it may be taken.
    distance = np.abs(norm.root_mean_square(z.value) - norm.least_divisor)
    doubt = norm.spec.clamp & (distance <= _divisor_error(z, norm))
    share = Bounded(norm.is_unclamped(z.value), doubt + 4 * ulp(z.dtype), z.dtype)
    along = _mean(scaled * unit, norm) * share
    shares = {"gamma": inner * unit} | ({} if norm.beta is None else {"bias": inner})
    return _centred(scaled, norm) * scale - unit * along * scale, shares
