"""The table of activations, with the formulas that every back end runs."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxconv.spec import checks

type ActivationName = Literal[
    "relu", "leaky_relu", "elu", "silu", "gelu", "gelu_tanh", "tanh", "sigmoid", "snake"
]
type ActivationLike = ActivationName | tuple[ActivationName, ArrayLike] | None
type Value = Any  # An array, or in the portable modes a `Double`, which has the same operators.
type Formula = Callable[[Value, Value, Operations], Value]


def _expm1_of_negative(z: jax.Array) -> jax.Array:
    half = lax.tanh(0.5 * z)  # Pallas has no expm1.
    return 2 * half / (1 - half)


@dataclasses.dataclass(frozen=True)
class Operations:
    """The functions that a formula calls. By default they are the backend's own.

    Attributes:
      multiply, comparable: As in `numerics.arithmetic.Arithmetic`.
      rounded: Rounds to the epilogue's type.
    """

    multiply: Callable[[Value, Value], Value] = operator.mul
    comparable: Callable[[Value], Value] = lambda z: z
    rounded: Callable[[Value], Value] = lambda z: z
    where: Callable[[Any, Value, Value], Value] = jnp.where
    exp: Callable[[Value], Value] = lax.exp
    expm1_of_negative: Callable[[Value], Value] = _expm1_of_negative
    logistic: Callable[[Value], Value] = lax.logistic
    tanh: Callable[[Value], Value] = lax.tanh
    sin: Callable[[Value], Value] = lax.sin
    cos: Callable[[Value], Value] = lax.cos
    normal_cdf: Callable[[Value], Value] = lambda z: 0.5 + 0.5 * lax.erf(z * math.sqrt(0.5))


@dataclasses.dataclass(frozen=True)
class Definition:
    """An activation's formulas and properties. NaN propagates, and slopes at zero are PyTorch's.

    Attributes:
      value, slope: Map (z, parameter, operations) to the activation and to its derivative.
      default_parameter: If not None, callers may pass (name, number).
      parameter_slope: The derivative by the parameter, if each channel may have its own.
      is_piecewise_linear: Whether it only compares and multiplies, so that its bits are fixed.
      only_masks: Whether it gives z or 0, so that it takes integers and rounds no cotangent.
      for_cudnn: Maps (z, parameter) to the activation with no select, which cuDNN can't fuse.
    """

    value: Formula
    slope: Formula
    default_parameter: float | None = None
    parameter_slope: Formula | None = None
    is_piecewise_linear: bool = False
    only_masks: bool = False
    for_cudnn: Callable[[jax.Array, float], jax.Array] | None = None


# Beyond this every gate is 0 or 1, even in float64. Holding z there keeps inf from meeting 0.
_FAR = 1000.0
# 1 + tanh(u) is twice logistic(2u), which does not cancel for negative u.
_GATE_LINEAR, _GATE_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


def _floored(z: Value, ops: Operations) -> Value:
    return ops.where(z < -_FAR, -_FAR, z)


def _clipped(z: Value, ops: Operations) -> Value:
    return ops.where(z > _FAR, _FAR, _floored(z, ops))


def _leaky_relu(z: Value, slope: Value, ops: Operations) -> Value:
    # z appears once, or the transpose would add two cotangents with the backend's own add.
    return ops.multiply(z, jnp.where(ops.comparable(z) > 0, jnp.ones_like(z), slope))


def _elu(z: Value, alpha: Value, ops: Operations) -> Value:
    return ops.where(z > 0, z, alpha * ops.expm1_of_negative(ops.where(z > 0, 0, z)))


def _silu_slope(z: Value, _: Value, ops: Operations) -> Value:
    gate = ops.logistic(z)
    return gate + _clipped(z, ops) * gate * (1 - gate)


def _gelu_slope(z: Value, _: Value, ops: Operations) -> Value:
    z = _clipped(z, ops)
    return ops.normal_cdf(z) + z * ops.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))


def _tanh_gate(z: Value, ops: Operations) -> Value:
    z = _clipped(z, ops)
    return ops.logistic(z * (_GATE_LINEAR + _GATE_CUBIC * z * z))


def _gelu_tanh_slope(z: Value, _: Value, ops: Operations) -> Value:
    gate, z = _tanh_gate(z, ops), _clipped(z, ops)
    return gate + z * gate * (1 - gate) * (_GATE_LINEAR + 3 * _GATE_CUBIC * z * z)


def _sigmoid_slope(z: Value, _: Value, ops: Operations) -> Value:
    lesser = ops.logistic(-abs(z))
    return lesser * (1 - lesser)


def _divisor(alpha: Value, ops: Operations) -> Value:
    """Returns Snake's alpha, or 1 in place of 0, where the sine above it is 0 too."""
    return (alpha or 1.0) if isinstance(alpha, float) else ops.where(abs(alpha) > 0, alpha, 1)


def _snake(z: Value, alpha: Value, ops: Operations) -> Value:
    sine = ops.sin(ops.rounded(alpha * z))
    return z + sine * sine / _divisor(alpha, ops)


def _snake_slope(z: Value, alpha: Value, ops: Operations) -> Value:
    angle = ops.rounded(alpha * z)
    root = ops.sin(angle) + ops.cos(angle)
    return root * root


def _snake_alpha_slope(z: Value, alpha: Value, ops: Operations) -> Value:
    angle = ops.rounded(alpha * z)
    share = ops.sin(angle) / _divisor(alpha, ops)
    return share * (2 * z * ops.cos(angle) - share)


ACTIVATIONS = {
    "relu": Definition(
        lambda z, _, ops: jnp.where(ops.comparable(z) <= 0, 0, z),
        lambda z, _, ops: jnp.where(z <= 0, 0, jnp.ones_like(z)),
        is_piecewise_linear=True,
        only_masks=True,
        # XLA would turn `maximum` into cuDNN's own ReLU, which need not keep a NaN.
        for_cudnn=lambda z, _: jnp.abs(jnp.minimum(-z, 0)),
    ),
    "leaky_relu": Definition(
        _leaky_relu,
        lambda z, slope, ops: jnp.where(z <= 0, slope, jnp.ones_like(z)),
        default_parameter=0.01,
        is_piecewise_linear=True,
        for_cudnn=lambda z, slope: jnp.maximum(z, 0) + slope * jnp.minimum(z, 0),
    ),
    "elu": Definition(
        _elu, lambda z, alpha, ops: ops.where(z > 0, 1, alpha * ops.exp(z)), default_parameter=1.0
    ),
    "silu": Definition(
        lambda z, _, ops: _floored(z, ops) * ops.logistic(z),
        _silu_slope,
        for_cudnn=lambda z, _: jnp.maximum(z, -_FAR) / (1 + jnp.exp(-z)),
    ),
    "gelu": Definition(lambda z, _, ops: _floored(z, ops) * ops.normal_cdf(z), _gelu_slope),
    "gelu_tanh": Definition(
        lambda z, _, ops: _floored(z, ops) * _tanh_gate(z, ops),
        _gelu_tanh_slope,
        for_cudnn=lambda z, _: (
            jnp.maximum(z, -_FAR) / (1 + jnp.exp(-z * (_GATE_LINEAR + _GATE_CUBIC * z * z)))
        ),
    ),
    "tanh": Definition(
        lambda z, _, ops: ops.tanh(z), lambda z, _, ops: 4 * _sigmoid_slope(2 * z, _, ops)
    ),
    "sigmoid": Definition(
        lambda z, _, ops: ops.logistic(z),
        _sigmoid_slope,
        for_cudnn=lambda z, _: 1 / (1 + jnp.exp(-z)),
    ),
    "snake": Definition(
        _snake, _snake_slope, default_parameter=1.0, parameter_slope=_snake_alpha_slope
    ),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """The activation of one call, with its negative slope or alpha if it has one."""

    name: str
    parameter: Value = 0.0

    def __post_init__(self) -> None:
        checks.choice("activation", self.name, ACTIVATIONS)

    @property
    def definition(self) -> Definition:
        return ACTIVATIONS[self.name]

    def is_bitwise(self, is_portable: bool, dtype: str) -> bool:
        """Returns whether its result in this type has the same bits on every backend."""
        return self.definition.is_piecewise_linear or (is_portable and dtype == "float32")


def split_per_channel(value: object) -> tuple[object, Any]:
    """Returns a name and an array for ("snake", array), and otherwise the value and None."""
    match value:
        case (str() as name, array) if name in ACTIVATIONS and not checks.is_finite(array):
            is_array = hasattr(array, "shape") or isinstance(array, list | tuple)
            if is_array and ACTIVATIONS[name].parameter_slope:
                return name, array
    return value, None


def parse_activation(value: object) -> Activation | None:
    """Returns the activation for None, a name, or (name, number)."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        name = checks.choice("activation", value, ACTIVATIONS)
        return Activation(name, ACTIVATIONS[name].default_parameter or 0.0)
    names = [name for name, row in ACTIVATIONS.items() if row.default_parameter is not None]
    match value:
        case (str() as name, number) if name in names and checks.is_finite(number):
            return Activation(name, float(number))
    if split_per_channel(value)[1] is not None:
        raise ValueError(
            f"activation=({value[0]!r}, array) is only for the convolution functions "
            "with no norm; pass one number for all channels, or apply it afterwards."
        )
    raise ValueError(
        f"activation={value!r:.60} is not understood; pass a name, or a pair such as "
        f"('leaky_relu', slope), with a finite number for one of {', '.join(map(repr, names))}."
    )
