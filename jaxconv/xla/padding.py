"""Padding in every mode, for whole axes and as maps between indices."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.spec import symbolic
from jaxconv.spec.geometry import Axis

NUMPY_MODES = {"replicate": "edge", "reflect": "reflect", "circular": "wrap"}


def pad(x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """Returns channels-last `x` with its padding. It is linear."""
    zeros = [(0, 0, 0)] * x.ndim
    for dimension, axis in enumerate(axes, start=1):
        if axis.mode == "zeros":
            zeros[dimension] = (axis.low, axis.high, 0)
            continue
        if symbolic.is_any(axis.size):  # jnp.pad must know how often the padding repeats.
            sources = source_index(lax.iota(np.int32, axis.padded) - axis.low, axis)
            x = jnp.take(x, sources, dimension, mode="clip")
            continue
        widths = [(0, 0)] * x.ndim
        widths[dimension] = (max(axis.low, 0), max(axis.high, 0))
        x = jnp.pad(x, widths, mode=NUMPY_MODES[axis.mode])
        zeros[dimension] = (min(axis.low, 0), min(axis.high, 0), 0)  # Negative amounts crop.
    if any(low != 0 or high != 0 for low, high, _ in zeros):
        x = lax.pad(x, jnp.zeros((), x.dtype), zeros)
    return x


def cropped(x: jax.Array, starts: Sequence[int], sizes: Sequence[int]) -> jax.Array:
    """Returns a box of x. Unlike a slice, it needs no proof that symbolic sizes are in range."""
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    if not symbolic.is_any(*x.shape, *ends):
        return lax.slice(x, starts, ends)
    amounts = [(-start, end - n, 0) for start, end, n in zip(starts, ends, x.shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), amounts)


def source_index(index: jax.Array, axis: Axis) -> jax.Array:
    """Returns the index of the element of x that is at `index`, which may be in the padding.

    Zero padding gets the nearest edge, for the caller to mask.
    """
    if axis.mode == "circular":
        return index % axis.size
    if axis.mode == "reflect":
        last = axis.size - 1
        return last - jnp.abs(index % symbolic.larger(2 * last, 1) - last)
    return jnp.clip(index, 0, axis.size - 1)


def place_of_copy(element: jax.Array, copy: jax.Array, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """Returns the padded index of an element's n-th copy, and whether that copy exists.

    This inverts `source_index`. Copies count from the start of the padding, and may pass its end.
    """
    if axis.mode == "zeros":
        return element, jnp.bool_(True)
    low, last = symbolic.larger(axis.low, 0), axis.size - 1
    if axis.mode == "replicate" or axis.size == 1:
        place = jnp.where(element == 0, -low, element) + copy
        return place, source_index(place, axis) == element
    if axis.mode == "circular":
        return (element + low) % axis.size - low + copy * axis.size, jnp.bool_(True)
    # Reflections lie at +-element, and repeat. At either end of the axis the two coincide.
    period = symbolic.larger(2 * last, 1)
    one, other = ((side + low) % period - low for side in (element, -element))
    first, second = jnp.minimum(one, other), jnp.maximum(one, other)
    place = jnp.where(copy % 2 == 0, first, second) + copy // 2 * period
    return jnp.where(one == other, one + copy * period, place), jnp.bool_(True)
