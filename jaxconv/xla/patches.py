"""Patch matrices, made by moving data only, so that inf and NaN stay where they are."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.spec.geometry import Axis

# Past this many taps, one gather compiles much faster than a slice for each.
_MOST_SLICES = 16


def tap_slice(x: jax.Array, dimension: int, axis: Axis, tap: int) -> jax.Array:
    """What one tap reads along one padded axis."""
    start = tap * axis.dilation
    stop = start + (axis.out - 1) * axis.stride + 1
    return lax.slice_in_dim(x, start, stop, axis.stride, dimension)


def patches(padded: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """Turns (N, *padded, C) into (N, *out, taps * C), with columns in the order (*K, C).

    `axes` may leave out trailing spatial axes, which then stay as they are.
    """
    # Going from the last axis to the first copies ever longer contiguous runs.
    for dimension, axis in reversed(list(enumerate(axes, start=1))):
        if axis.kernel <= _MOST_SLICES:
            taps = [tap_slice(padded, dimension, axis, tap) for tap in range(axis.kernel)]
            padded = jnp.concatenate(taps, axis=-1)
        else:
            index = lax.iota(np.int32, axis.out)[:, None] * axis.stride
            index = index + lax.iota(np.int32, axis.kernel) * axis.dilation
            taken = jnp.take(padded, index, axis=dimension, mode="clip")
            padded = lax.collapse(jnp.moveaxis(taken, dimension + 1, -2), -2)
    return padded


def patch_elements(shape: Sequence[int], axes: Sequence[Axis]) -> int:
    """The elements in all the arrays that `patches` makes from an input of this shape."""
    size, total = int(np.prod(shape, dtype=object)), 0
    for axis in reversed(axes):
        size = size // axis.padded * axis.out * axis.kernel
        total += size if axis.kernel <= _MOST_SLICES else 3 * size
    return total
