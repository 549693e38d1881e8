"""The whole patch matrix that `im2col` returns, with its derivative."""

import functools

import jax

from jaxconv.numerics import placement, rounding
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.spec import formats
from jaxconv.spec.geometry import Geometry
from jaxconv.spec.layout import Layout
from jaxconv.xla import padding, patches


def _gather(x: jax.Array, geometry: Geometry, layout: Layout) -> jax.Array:
    padded = padding.pad(x.transpose(layout.data_axes(x.ndim)), geometry.axes)
    columns = patches.patches(padded, geometry.axes)
    if layout is Layout.CHANNELS_LAST:
        return columns
    by_tap = columns.reshape(*columns.shape[:-1], geometry.taps, geometry.in_channels)
    return by_tap.swapaxes(-1, -2).reshape(columns.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _im2col(x: jax.Array, geometry: Geometry, layout: Layout, dtype: str) -> jax.Array:
    return jax.lax.optimization_barrier(_gather(rounding.convert(x, dtype), geometry, layout))


@_im2col.defjvp
def _(
    geometry: Geometry, layout: Layout, dtype: str, primals: Arrays, tangents: Arrays
) -> tuple[jax.Array, jax.Array]:
    # The transpose adds up overlapping patches, which must not happen in half precision.
    wide = formats.promote(tangents[0].dtype.name, dtype, "float32")
    tangent = _gather(rounding.cast_tangent(tangents[0], wide), geometry, layout)
    return _im2col(primals[0], geometry, layout, dtype), rounding.cast_tangent(tangent, dtype)


def patch_matrix(x: jax.Array, geometry: Geometry, layout: Layout, dtype: str) -> jax.Array:
    own = jax.typeof(x)
    positions = [placement.entries(own)[axis] for axis in layout.data_axes(x.ndim)[:-1]]
    return placement.left_to_xla(
        lambda x: _im2col(x, geometry, layout, dtype), [*positions, None], x
    )
