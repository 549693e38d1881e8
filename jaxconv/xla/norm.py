"""`rms_norm` in pure JAX."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import arithmetic, epilogue, norm
from jaxconv.spec.norm import RmsNormSpec

# A row this short cannot fill a vector, so the sum is vectorised across rows.
_MOST_UNROLLED_CHANNELS = 32


def unrounded(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    """From arrays of the type that it computes in, to a result of that type."""
    value = norm.normalise(x, gamma, spec.norm, (spec.channel_axis,))
    return epilogue.activate(value, spec.activation)


def plain(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    wide = spec.epilogue_dtype
    value = unrounded(x.astype(wide), gamma.astype(wide), spec)
    return arithmetic.NATIVE.convert(value, spec.out_dtype)


def tuned(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec, platform: str) -> jax.Array:
    """On a CPU, two vectorised passes over x as it is stored. XLA's own plan writes wide copies."""
    if platform != "cpu":
        return plain(x, gamma, spec)
    wide, axis = spec.epilogue_dtype, spec.channel_axis
    if spec.norm.channels <= _MOST_UNROLLED_CHANNELS:
        channels = jnp.split(x, spec.norm.channels, axis)
        squares = functools.reduce(operator.add, (c.astype(wide) ** 2 for c in channels))
    else:
        squares = jnp.sum(x.astype(wide) ** 2, axis, keepdims=True)
    x, scale = lax.optimization_barrier((x, norm.inverse_root(squares, spec.norm)))
    value = x.astype(wide) * scale * lax.broadcast_in_dim(gamma.astype(wide), x.shape, (axis,))
    return arithmetic.NATIVE.convert(epilogue.activate(value, spec.activation), spec.out_dtype)
