"""The lowerings that compute the forward sums of one tile."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.xla import padding, patches, storage
from jaxconv.xla.method import Lowering, Method


def padded_input(x: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns x with its padding, behind a barrier so that XLA cannot fold it into a conv."""
    return storage.written_out(padding.pad(x, geometry.axes))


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
        **method.keywords,
    )


def _padded_conv(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    valid = geometry.replace(axes=tuple(axis.prepadded() for axis in geometry.axes))
    return lax_conv(padded_input(x, geometry), w, valid, method)


def _conv(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    return lax_conv(storage.written_out(x), w, geometry, method)


def _weight_planes(w: jax.Array) -> list[jax.Array]:
    return list(jnp.expand_dims(w, range(5 - w.ndim)))


def _planes(x: jax.Array, w: list[jax.Array], geometry: Geometry, method: Method) -> jax.Array:
    """Sums one 2-D convolution for each depth tap, as XLA's fast CPU kernels are 2-D only."""
    missing = 3 - geometry.rank
    depth, *plane = (Axis(),) * missing + geometry.axes
    x = padding.pad(jnp.expand_dims(x, range(1, 1 + missing)), [depth])
    flat = geometry.replace(axes=tuple(plane))
    sums = (
        _conv(lax.collapse(frames, 0, 2), weights, flat, method)
        for frames, weights in zip(patches.tap_windows(x, [depth]), w, strict=True)
    )
    return functools.reduce(operator.add, sums).reshape(geometry.y_shape)


def _planes_scratch(geometry: Geometry) -> int:
    depth_taps = geometry.axes[0].kernel if geometry.rank == 3 else 1
    per_tap = math.prod(geometry.padded_shape) + math.prod(geometry.y_shape)
    return depth_taps * per_tap + math.prod(geometry.w_shape)


def matmul(split: int) -> Lowering:
    """Returns a lowering that multiplies patches over the first `split` axes by the weights.

    The taps of the other axes shift the product and add it up.
    """

    def prepare(w: jax.Array) -> jax.Array:
        return jnp.moveaxis(w, -2, split).reshape(math.prod(w.shape[:split]) * w.shape[-2], -1)

    def run(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
        columns = patches.patches(padded_input(x, geometry), geometry.axes[:split])
        products = jnp.dot(lax.collapse(columns, 0, -1), w, **method.keywords)
        products = products.reshape(*columns.shape[:-1], -1, geometry.out_channels)
        shifted = [Axis(axis.out) for axis in geometry.axes[:split]] + [*geometry.axes[split:]]
        terms = (
            patches.tap_window(products[..., index, :], shifted, taps)
            for index, taps in enumerate(patches.each_tap(shifted))
        )
        return functools.reduce(operator.add, terms)

    def scratch(geometry: Geometry) -> int:
        shifted = geometry.axes[split:]
        rows = math.prod(geometry.y_shape[: 1 + split]) * math.prod(a.padded for a in shifted)
        products = rows * patches.count_taps(shifted) * geometry.out_channels
        return patches.patch_elements(geometry.padded_shape, geometry.axes[:split]) + products

    return Lowering(f"a matmul on patches of {split} of the axes", run, scratch, prepare)


def _grouped_matmul(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    return jnp.einsum(
        "ptgc,tcgo->pgo",
        grouped_patches(x, geometry),
        w.reshape(geometry.taps, w.shape[-2], geometry.groups, -1),
        **method.keywords,
    ).reshape(geometry.y_shape)


def grouped_patches(x: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the patches as (positions, taps, groups, channels of a group)."""
    columns = patches.patches(padded_input(x, geometry), geometry.axes)
    return columns.reshape(geometry.positions, geometry.taps, geometry.groups, -1)


def grouped_scratch(geometry: Geometry) -> int:
    columns = patches.patch_elements(geometry.padded_shape, geometry.axes)
    return 2 * columns + math.prod(geometry.w_shape) + math.prod(geometry.y_shape)


def _depthwise(x: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    """Multiplies and adds for each tap, which XLA fuses into one vectorised loop."""
    del method  # The operands are already in the accumulator's type.
    x = jnp.repeat(x, geometry.out_channels // geometry.groups, axis=-1)
    windows = patches.tap_windows(padded_input(x, geometry), geometry.axes)
    return functools.reduce(operator.add, map(operator.mul, windows, w.reshape(geometry.taps, -1)))


def _depthwise_scratch(geometry: Geometry) -> int:
    repeated = math.prod(geometry.padded_shape[:-1]) * geometry.out_channels
    return 2 * repeated + 2 * math.prod(geometry.y_shape)


def conv_scratch(geometry: Geometry) -> int:
    """Returns the elements of x, w and y, since XLA may copy each into another layout."""
    return sum(map(math.prod, (geometry.padded_shape, geometry.w_shape, geometry.y_shape)))


CONV = Lowering("one convolution", _conv, conv_scratch)
LIBRARY_CONV = Lowering("one convolution", lax_conv, conv_scratch)
PADDED_CONV = Lowering("one convolution on padded input", _padded_conv, conv_scratch)
PLANES = Lowering("a 2-D convolution for each depth tap", _planes, _planes_scratch, _weight_planes)
GROUPED_MATMUL = Lowering("a matmul on patches for each group", _grouped_matmul, grouped_scratch)
DEPTHWISE = Lowering("a multiply and add for each tap", _depthwise, _depthwise_scratch)
