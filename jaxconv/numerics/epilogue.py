"""Steps 4 to 8 of the numerics contract, elementwise, on a whole output or one tile of it."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import rounding
from jaxconv.spec.activation import Activation
from jaxconv.spec.conv import ConvSpec


def apply(
    total: jax.Array, bias: jax.Array | None, residual: jax.Array | None, spec: ConvSpec
) -> jax.Array:
    """Turns sums into outputs. `bias` and `residual` must broadcast against `total`."""
    value = rounding.round_nearest(total, spec.numerics.round_sum).astype(spec.epilogue_dtype)
    for addend in (bias, residual):
        if addend is not None:
            value = value + addend.astype(value.dtype)
    return store(activate(value, spec.activation), spec)


def activate(z: jax.Array, activation: Activation | None) -> jax.Array:
    """Step 6. NaN passes through, and the slopes at zero are PyTorch's."""
    match activation:
        case None:
            return z
        case Activation("relu"):
            return jnp.where(z <= 0, 0, z)
        case Activation("leaky_relu", slope):
            return jnp.where(z > 0, z, z * slope)
        case Activation("silu"):
            return z * lax.logistic(z)
        case Activation("gelu"):
            return z * (0.5 + 0.5 * lax.erf(z * math.sqrt(0.5)))
    raise AssertionError(activation)


def store(value: jax.Array, spec: ConvSpec) -> jax.Array:
    """Steps 7 and 8."""
    value = rounding.round_nearest(value, spec.numerics.round_result)
    return rounding.cast(value, spec.numerics.out_dtype)
