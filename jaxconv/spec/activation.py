"""The table of activations, with the formulas that every back end runs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.spec import checks

type ActivationName = Literal["relu", "leaky_relu", "silu", "gelu", "gelu_tanh"]
type ActivationLike = ActivationName | tuple[ActivationName, float] | None


class _Arithmetic(Protocol):
    """The part of `numerics.arithmetic.Arithmetic` that keeps a formula's subnormals."""

    def multiply(self, a: jax.Array, b: jax.Array, /) -> jax.Array: ...
    def comparable(self, x: jax.Array, /) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Definition:
    """An activation's formulas and properties. NaN propagates, and slopes at zero are PyTorch's.

    Attributes:
      forward: Maps (z, negative slope, arithmetic) to the activation of z.
      backward: Maps (dy, z, negative slope) to dz, for Pallas, which cannot lower every JVP.
      is_bitwise: Whether `forward` gives the same bits on every backend.
      takes_slope: Whether callers may pass (name, negative slope).
      only_masks: Whether it gives z or 0, so that it takes integers and rounds no cotangent.
      for_cudnn: Maps (z, negative slope) to the activation with no select, which cuDNN can't fuse.
    """

    forward: Callable[[jax.Array, float, _Arithmetic], jax.Array]
    backward: Callable[[jax.Array, jax.Array, float], jax.Array]
    is_bitwise: bool = False
    takes_slope: bool = False
    only_masks: bool = False
    for_cudnn: Callable[[jax.Array, float], jax.Array] | None = None


def _leaky_relu(z: jax.Array, slope: float, ops: _Arithmetic) -> jax.Array:
    # z appears once, or the transpose would add two cotangents with the backend's own add.
    return ops.multiply(z, jnp.where(ops.comparable(z) > 0, jnp.ones_like(z), slope))


def _silu_derivative(z: jax.Array) -> jax.Array:
    gate = lax.logistic(z)
    return gate + z * gate * (1 - gate)


def _normal_cdf(z: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * lax.erf(z * math.sqrt(0.5))


def _normal_pdf(z: jax.Array) -> jax.Array:
    return jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


# 1 + tanh(u) is twice logistic(2u), which does not cancel for negative u.
_GATE_LINEAR, _GATE_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


def _clipped(z: jax.Array) -> jax.Array:
    """Returns z, held where the gate is already 0 or 1, so that its cube cannot overflow."""
    return jnp.where(z > 30, 30, jnp.where(z < -30, -30, z))


def _tanh_gate(z: jax.Array) -> jax.Array:
    z = _clipped(z)
    return lax.logistic(z * (_GATE_LINEAR + _GATE_CUBIC * z * z))


def _gelu_tanh_derivative(z: jax.Array) -> jax.Array:
    gate, z = _tanh_gate(z), _clipped(z)
    return gate + z * gate * (1 - gate) * (_GATE_LINEAR + 3 * _GATE_CUBIC * z * z)


ACTIVATIONS = {
    "relu": Definition(
        lambda z, slope, ops: jnp.where(ops.comparable(z) <= 0, 0, z),
        lambda dy, z, slope: jnp.where(z <= 0, 0, dy),
        is_bitwise=True,
        only_masks=True,
        # XLA would turn `maximum` into cuDNN's own ReLU, which need not keep a NaN.
        for_cudnn=lambda z, slope: jnp.abs(jnp.minimum(-z, 0)),
    ),
    "leaky_relu": Definition(
        _leaky_relu,
        lambda dy, z, slope: jnp.where(z <= 0, dy * slope, dy),
        is_bitwise=True,
        takes_slope=True,
        for_cudnn=lambda z, slope: jnp.maximum(z, 0) + slope * jnp.minimum(z, 0),
    ),
    "silu": Definition(
        lambda z, slope, ops: z * lax.logistic(z),
        lambda dy, z, slope: dy * _silu_derivative(z),
        for_cudnn=lambda z, slope: z / (1 + jnp.exp(-z)),
    ),
    "gelu": Definition(
        lambda z, slope, ops: z * _normal_cdf(z),
        lambda dy, z, slope: dy * (_normal_cdf(z) + z * _normal_pdf(z)),
    ),
    "gelu_tanh": Definition(
        lambda z, slope, ops: z * _tanh_gate(z),
        lambda dy, z, slope: dy * _gelu_tanh_derivative(z),
        for_cudnn=lambda z, slope: z / (1 + jnp.exp(-z * (_GATE_LINEAR + _GATE_CUBIC * z * z))),
    ),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """The activation of one call. `negative_slope` is ignored unless it takes a slope."""

    name: str
    negative_slope: float = 0.01

    def __post_init__(self) -> None:
        checks.choice("activation", self.name, ACTIVATIONS)

    @property
    def definition(self) -> Definition:
        return ACTIVATIONS[self.name]


def parse_activation(value: object) -> Activation | None:
    """Returns the activation for None, a name, or (name, slope)."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        return Activation(checks.choice("activation", value, ACTIVATIONS))
    sloped = [name for name, row in ACTIVATIONS.items() if row.takes_slope]
    match value:
        case (str() as name, slope) if name in sloped and checks.is_finite(slope):
            return Activation(name, float(slope))
    pairs = " or ".join(f"({name!r}, slope)" for name in sloped)
    raise ValueError(
        f"activation={value!r:.60} is not understood; pass a name, or {pairs} with a finite number "
        "for the slope."
    )
