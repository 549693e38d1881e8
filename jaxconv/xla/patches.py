"""Patch matrices, made by moving data only, so that inf and NaN stay where they are."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.spec import symbolic
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.xla import padding

# Past this many taps, a gather compiles much faster than a slice for each.
_MOST_SLICES = 32


def count_taps(axes: Sequence[Axis]) -> int:
    return math.prod(axis.kernel for axis in axes)


def each_tap(axes: Sequence[Axis]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(axis.kernel) for axis in axes))


def tap_windows(padded: jax.Array, axes: Sequence[Axis]) -> list[jax.Array]:
    """Returns the slice of (N, *padded, C) that each tap reads, in row-major order."""
    return [tap_window(padded, axes, taps) for taps in each_tap(axes)]


def tap_window(padded: jax.Array, axes: Sequence[Axis], taps: Sequence[int]) -> jax.Array:
    for dimension, (axis, tap) in enumerate(zip(axes, taps, strict=True), start=1):
        start = tap * axis.dilation
        if symbolic.is_any(axis.out):
            padded = _symbolic_window(padded, dimension, start, axis)
            continue
        stop = start + (axis.out - 1) * axis.stride + 1
        padded = lax.slice_in_dim(padded, start, stop, axis.stride, dimension)
    return padded


def _symbolic_window(padded: jax.Array, dimension: int, start: int, axis: Axis) -> jax.Array:
    starts, sizes = [0] * padded.ndim, list(padded.shape)
    starts[dimension], sizes[dimension] = start, axis.out * axis.stride
    window = padding.cropped(padded, starts, sizes)
    return lax.slice_in_dim(window, 0, None, axis.stride, dimension)


def patches(padded: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """Turns (N, *padded, C) into (N, *out, taps * C), with columns in the order (*K, C).

    `axes` may leave out trailing spatial axes, which then stay as they are.
    """
    if count_taps(axes) <= _MOST_SLICES:
        return jnp.concatenate(tap_windows(padded, axes), axis=-1)
    for dimension, axis in reversed(list(enumerate(axes, start=1))):
        index = lax.iota(np.int32, axis.out)[:, None] * axis.stride
        index = index + lax.iota(np.int32, axis.kernel) * axis.dilation
        taken = jnp.take(padded, index, axis=dimension, mode="clip")
        padded = lax.collapse(jnp.moveaxis(taken, dimension + 1, -2), -2)
    return padded


def patch_elements(shape: Sequence[int], axes: Sequence[Axis]) -> int:
    """Returns the total size of the arrays that `patches` makes from an input of this shape."""
    sizes = [math.prod(shape)]
    for axis in reversed(axes):
        sizes.append(sizes[-1] // axis.padded * axis.out * axis.kernel)
    # XLA writes each piece out before it joins or transposes them.
    return 2 * sizes[-1] if count_taps(axes) <= _MOST_SLICES else 3 * sum(sizes[1:])


def row_bytes(geometry: Geometry, split: int, x_width: int, y_width: int) -> int:
    """Returns both matrices' bytes per position, if the first `split` axes make patches of x."""
    x_columns = count_taps(geometry.axes[:split]) * geometry.in_channels
    return x_columns * x_width + count_taps(geometry.axes[split:]) * geometry.out_channels * y_width


def best_split(geometry: Geometry, x_width: int, y_width: int) -> int:
    """Returns how many leading axes should make patches of x. The rest shift the product.

    A tap of stride 1 can shift either side of a matmul. Sharing the taps out keeps both matrices
    narrow: 9 and 3 copies for a 3x3x3 kernel, not 27 and 1. The widths are in bytes.
    """

    def allowed(split: int) -> bool:
        # A shifted axis is multiplied over its whole padded length, which must waste little.
        shifted = geometry.axes[split:]
        return count_taps(shifted) <= _MOST_SLICES and all(
            axis.stride == 1 and 8 * (axis.span - 1) <= axis.out for axis in shifted
        )

    if geometry.groups > 1:
        return geometry.rank
    splits = filter(allowed, range(geometry.rank, -1, -1))
    return min(splits, key=lambda split: row_bytes(geometry, split, x_width, y_width))
