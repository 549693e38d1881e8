"""Ways to compute the forward sums of one tile."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.xla import padding, patches
from jaxconv.xla.method import Lowering, Method


def padded_input(x: jax.Array, geometry: Geometry) -> jax.Array:
    """The barrier makes XLA write the padding once, and keeps it from folding it into a conv."""
    return lax.optimization_barrier(padding.pad(x, geometry.axes))


def tap_windows(padded: jax.Array, geometry: Geometry) -> Iterator[jax.Array]:
    """What each tap reads, in row-major order."""
    for taps in itertools.product(*(range(axis.kernel) for axis in geometry.axes)):
        window = padded
        for dimension, (axis, tap) in enumerate(zip(geometry.axes, taps, strict=True), start=1):
            window = patches.tap_slice(window, dimension, axis, tap)
        yield window


def lax_conv(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    spatial = "DHW"[-geometry.rank :]
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in geometry.axes],
        padding=[(axis.low, axis.high) for axis in geometry.axes],
        rhs_dilation=[axis.dilation for axis in geometry.axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=geometry.groups,
        **method.arithmetic,
    )


def _padded_conv(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    valid = geometry.replace(axes=tuple(axis.prepadded() for axis in geometry.axes))
    return lax_conv(padded_input(x, geometry), w, valid, method)


def _planes(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    """One 2-D convolution for each depth tap: XLA's fast CPU kernels are 2-D only."""
    missing = 3 - geometry.rank
    depth, *plane = (Axis(),) * missing + geometry.axes
    x = padding.pad(jnp.expand_dims(x, range(1, 1 + missing)), [depth])
    w = jnp.expand_dims(w, range(missing))
    flat = geometry.replace(axes=tuple(plane))
    sums = (
        lax_conv(lax.collapse(patches.tap_slice(x, 1, depth, tap), 0, 2), w[tap], flat, method)
        for tap in range(depth.kernel)
    )
    return functools.reduce(operator.add, sums).reshape(geometry.y_shape)


def _planes_scratch(geometry: Geometry) -> int:
    depth_taps = geometry.axes[0].kernel if geometry.rank == 3 else 1
    per_tap = math.prod(geometry.padded_shape) + math.prod(geometry.y_shape)
    return depth_taps * per_tap + math.prod(geometry.w_shape)


def _patch_matmul(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    columns = patches.patches(padded_input(x, geometry), geometry.axes)
    if geometry.groups == 1:
        rows = columns.reshape(geometry.positions, -1)
        total = jnp.dot(rows, w.reshape(geometry.terms, -1), **method.arithmetic)
    else:
        total = jnp.einsum(
            "ptgc,tcgo->pgo",
            columns.reshape(geometry.positions, geometry.taps, geometry.groups, -1),
            w.reshape(geometry.taps, w.shape[-2], geometry.groups, -1),
            **method.arithmetic,
        )
    return total.reshape(geometry.y_shape)


def _patch_scratch(geometry: Geometry) -> int:
    columns = patches.patch_elements(geometry.padded_shape, geometry.axes)
    if geometry.groups == 1:
        return columns
    return 2 * columns + math.prod(geometry.w_shape) + math.prod(geometry.y_shape)


def _depthwise(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    """A multiply and an add for each tap, which XLA fuses into one vectorised loop."""
    del method  # The operands are already in the accumulator's type.
    x = jnp.repeat(x, geometry.out_channels // geometry.groups, axis=-1)
    windows = tap_windows(padded_input(x, geometry), geometry)
    return functools.reduce(operator.add, map(operator.mul, windows, w.reshape(geometry.taps, -1)))


def _depthwise_scratch(geometry: Geometry) -> int:
    repeated = math.prod(geometry.padded_shape[:-1]) * geometry.out_channels
    return 2 * repeated + 2 * math.prod(geometry.y_shape)


def conv_scratch(geometry: Geometry) -> int:
    """XLA may copy each array of a convolution into another layout."""
    return sum(map(math.prod, (geometry.padded_shape, geometry.w_shape, geometry.y_shape)))


CONV = Lowering("one convolution", lax_conv, conv_scratch)
PADDED_CONV = Lowering("one convolution on padded input", _padded_conv, conv_scratch)
PLANES = Lowering("a 2-D convolution for each depth tap", _planes, _planes_scratch)
PATCH_MATMUL = Lowering("a patch matrix times the weights", _patch_matmul, _patch_scratch)
DEPTHWISE = Lowering("a multiply and add for each tap", _depthwise, _depthwise_scratch)
