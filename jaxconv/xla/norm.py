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


def _unrounded(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    value = norm.normalise(x, gamma, spec.norm, (spec.channel_axis,))
    return epilogue.activate(value, spec.activation)


def straight_through(*operands: jax.Array, spec: RmsNormSpec) -> jax.Array:
    """Returns the norm of (x, gamma) in the form that JAX differentiates."""
    convert = arithmetic.NATIVE.convert_tangent
    x, gamma = (convert(each, spec.epilogue_dtype) for each in operands)
    return convert(_unrounded(x, gamma, spec), spec.out_dtype)


def derivative(*arrays: jax.Array, backward: bool, spec: RmsNormSpec) -> list[jax.Array]:
    """Returns the JVP from (x, gamma, dx, dgamma), or the VJP from (x, gamma, dy)."""
    value = functools.partial(straight_through, spec=spec)
    if backward:
        return list(jax.vjp(value, *arrays[:2])[1](arrays[2]))
    return [jax.jvp(value, arrays[:2], arrays[2:])[1]]


def plain(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    wide = spec.epilogue_dtype
    value = _unrounded(x.astype(wide), gamma.astype(wide), spec)
    return arithmetic.NATIVE.convert(value, spec.out_dtype)


def tuned(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec, platform: str) -> jax.Array:
    """Returns the norm. On a CPU it makes two passes over x, which avoids XLA's wide copies."""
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
