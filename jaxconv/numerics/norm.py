"""RMS and group normalisation of float32 or float64 values, in the backend's own arithmetic."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import placement
from jaxconv.spec.norm import NormSpec

# Where a sum of squares overflows, the values are first multiplied by this.
SHRINK = {"float32": 2.0**-80, "float64": 2.0**-540}


def normalise(
    z: jax.Array,
    gamma: jax.Array,
    norm: NormSpec,
    channel_axes: tuple[int, ...],
    beta: jax.Array | None = None,
) -> jax.Array:
    """Returns the norm of z. gamma and beta have its `channel_axes`."""
    if norm.groups is None:
        unit = _over_rms(z, norm, channel_axes)
    else:
        shape, axes = norm.grouped(z.shape, channel_axes)
        unit = _over_rms(_centred(z.reshape(shape), axes), norm, axes).reshape(z.shape)
    value = unit * placement.broadcast_like(gamma, jax.typeof(z), channel_axes)
    if beta is None:
        return value
    return value + placement.broadcast_like(beta, jax.typeof(z), channel_axes)


def inverse_root(
    squares: jax.Array, norm: NormSpec, shrunk: jax.Array | None = None, count: int | None = None
) -> jax.Array:
    """Returns the factor that a row is multiplied by, before gamma.

    Args:
      squares: The sum of the row's squares.
      shrunk: The same, of the row times `SHRINK`. It is read only if `squares` has overflowed.
      count: The length of the row, if that is not the norm's channels.
    """
    share = 1 / (norm.channels if count is None else count)
    floored = _floored(squares * share, norm.floor, norm.clamp)
    if shrunk is None:
        return lax.rsqrt(floored)
    factor, overflows = SHRINK[squares.dtype.name], squares == math.inf
    small = _floored(shrunk * share, norm.floor * factor * factor, norm.clamp)
    scale = lax.rsqrt(jnp.where(overflows, small, floored))
    return jnp.where(overflows, scale * factor, scale)


def _floored(mean_square: jax.Array, floor: float, clamp: bool) -> jax.Array:
    return jnp.maximum(mean_square, floor) if clamp else mean_square + floor


def _count(z: jax.Array, axes: tuple[int, ...]) -> int:
    return math.prod(z.shape[axis] for axis in axes)


def _sum(z: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if axes[1:] and axes[-1] - axes[-2] > 1:  # XLA is slow across a gap in the axes.
        z, axes = jnp.sum(z, axes[:-1], keepdims=True), axes[-1:]
    return jnp.sum(z, axes, keepdims=True)


def _mean(z: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return _sum(z * (1 / _count(z, axes)), axes)  # In this order, it cannot overflow.


def _centred(z: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Returns z less its mean. A second mean removes the first's error, which grows with it."""
    near = z - lax.stop_gradient(_mean(z, axes))
    return near - _mean(near, axes)


def _inverse_rms(z: jax.Array, norm: NormSpec, axes: tuple[int, ...]) -> jax.Array:
    small = z * SHRINK[z.dtype.name]
    count = None if norm.groups is None else _count(z, axes)
    return inverse_root(_sum(z * z, axes), norm, _sum(small * small, axes), count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _over_rms(z: jax.Array, norm: NormSpec, axes: tuple[int, ...]) -> jax.Array:
    return z * _inverse_rms(z, norm, axes)


@_over_rms.defjvp
def _(
    norm: NormSpec, axes: tuple[int, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """No power of the scale appears here, as one could overflow or underflow."""
    (z,), (dz,) = primals, tangents
    scale = _inverse_rms(z, norm, axes)
    unit, share = z * scale, 1 / _count(z, axes)
    along = _sum(unit * dz, axes) * share
    if norm.clamp:
        along = jnp.where(_sum(z * z, axes) * share < norm.floor, 0, along)
    return unit, (dz - unit * along) * scale
