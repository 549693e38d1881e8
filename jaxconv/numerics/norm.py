"""RMS normalisation of float32 or float64 values."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import unfusable
from jaxconv.spec.norm import NormSpec


def normalise(
    z: jax.Array, gamma: jax.Array, norm: NormSpec, axes: tuple[int, ...], in_order: bool = False
) -> jax.Array:
    """Returns z over its root mean square along `axes`, times `gamma`, which has those axes.

    With `in_order`, a row's bits do not depend on the shape of the array that it is in.
    """
    scale = _inverse_rms(z, norm, axes, in_order)
    return z * scale * placement.broadcast_like(gamma, jax.typeof(z), axes)


def inverse_root(sum_of_squares: jax.Array, norm: NormSpec) -> jax.Array:
    """Returns the factor that a row is multiplied by, before gamma."""
    return lax.rsqrt(_floored(sum_of_squares * (1 / norm.channels), norm))


def _floored(mean_square: jax.Array, norm: NormSpec) -> jax.Array:
    return jnp.maximum(mean_square, norm.floor) if norm.clamp else mean_square + norm.floor


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _inverse_rms(z: jax.Array, norm: NormSpec, axes: tuple[int, ...], in_order: bool) -> jax.Array:
    if not in_order:
        return inverse_root(jnp.sum(z * z, axes, keepdims=True), norm)
    mean_square = unfusable(_pairwise_sum(unfusable(z * z), axes) * (1 / norm.channels))
    # A CPU's rsqrt may differ between the vector and scalar parts of one loop.
    return 1 / unfusable(lax.sqrt(_floored(mean_square, norm)))


@_inverse_rms.defjvp
def _(
    norm: NormSpec,
    axes: tuple[int, ...],
    in_order: bool,
    primals: tuple[jax.Array],
    tangents: tuple[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    (z,), (dz,) = primals, tangents
    scale = slope = _inverse_rms(z, norm, axes, in_order)
    if norm.clamp:
        slope = jnp.where(jnp.mean(z * z, axes, keepdims=True) < norm.floor, 0, scale)
    # This is -scale**3 * mean(z * dz), in an order that does not overflow on a row of zeros.
    return scale, -slope * (scale * jnp.mean(z * scale * dz, axes, keepdims=True))


def _pairwise_sum(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Returns the sum over adjacent `axes`, in a fixed order, with those axes kept."""
    kept = [1 if axis in axes else size for axis, size in enumerate(terms.shape)]
    count, axis = math.prod(terms.shape[axis] for axis in axes), axes[0]
    terms = lax.collapse(terms, axis, axes[-1] + 1)
    widths = [(0, 0)] * terms.ndim
    widths[axis] = (0, (1 << (count - 1).bit_length()) - count)
    terms = jnp.pad(terms, widths)
    while terms.shape[axis] > 1:
        first, second = jnp.split(terms, 2, axis)
        terms = first + second
    return terms.reshape(kept)
