"""`im2col`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxconv.numerics import placement, rounding
from jaxconv.ops import arrays
from jaxconv.ops.conv import Padding
from jaxconv.spec import checks, formats
from jaxconv.spec.conv_arguments import spatial_rank
from jaxconv.spec.geometry import INDEX_LIMIT, Geometry, build_axes
from jaxconv.spec.layout import Layout, parse_layout
from jaxconv.xla import padding as pads
from jaxconv.xla import patches


def im2col(
    x: ArrayLike,
    kernel_shape: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "valid",
    padding_mode: str | Sequence[str] = "zeros",
    dilation: int | Sequence[int] = 1,
    layout: str = "channels_last",
    out_dtype: Any = None,
) -> jax.Array:
    """Gathers the input of each output position into a row. The other arguments are `conv`'s.

    Values are moved and never multiplied, so inf and NaN stay where they are.

    Args:
      kernel_shape: The number of taps: one value, or one for each spatial axis.
      out_dtype: A floating-point type to round to, to nearest. By default x's.

    Returns:
      (N, *out, columns). Columns are in the order of that layout's flattened weights: (*K, C) for
      channels-last and (C, *K) for channels-first.
    """
    x, order = arrays.as_array("x", x), parse_layout(layout)
    dtype = formats.array_dtype("x", x)
    if out_dtype is not None:
        dtype = formats.dtype_name("out_dtype", out_dtype)
        arrays.require_x64_for(out_dtype=dtype)
    kernel = [
        checks.integer("kernel_shape", taps, least=1)
        for taps in checks.per_axis("kernel_shape", kernel_shape, spatial_rank("x", x, order))
    ]
    batch, *sizes, channels = (x.shape[axis] for axis in order.data_axes(x.ndim))
    axes = build_axes(
        sizes, kernel, stride=stride, padding=padding, padding_mode=padding_mode, dilation=dilation
    )
    geometry = Geometry(batch, axes, channels, 1)
    if geometry.positions * geometry.terms > INDEX_LIMIT:
        raise ValueError(
            f"The patch matrix of x with shape {x.shape} and kernel_shape={kernel_shape} would "
            f"have {geometry.positions * geometry.terms:,} elements, over 2**31 - 1; split x, or "
            "call conv(..., implementation='im2col'), which works in tiles."
        )
    return _compiled(x, geometry, order, dtype)


def _gather(x: jax.Array, geometry: Geometry, layout: Layout) -> jax.Array:
    padded = pads.pad(x.transpose(layout.data_axes(x.ndim)), geometry.axes)
    columns = patches.patches(padded, geometry.axes)
    if layout is Layout.CHANNELS_LAST:
        return columns
    by_tap = columns.reshape(*columns.shape[:-1], geometry.taps, geometry.in_channels)
    return by_tap.swapaxes(-1, -2).reshape(columns.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _im2col(x: jax.Array, geometry: Geometry, layout: Layout, dtype: str) -> jax.Array:
    return jax.lax.optimization_barrier(_gather(rounding.convert(x, dtype), geometry, layout))


@_im2col.defjvp
def _(geometry: Geometry, layout: Layout, dtype: str, primals: Any, tangents: Any) -> Any:
    # The transpose adds up overlapping patches, which must not happen in half precision.
    wide = formats.promote(tangents[0].dtype.name, dtype, "float32")
    tangent = _gather(rounding.cast_tangent(tangents[0], wide), geometry, layout)
    return _im2col(*primals, geometry, layout, dtype), rounding.cast_tangent(tangent, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _compiled(x: jax.Array, geometry: Geometry, layout: Layout, dtype: str) -> jax.Array:
    own = jax.typeof(x)
    positions = [placement.entries(own)[axis] for axis in layout.data_axes(x.ndim)[:-1]]
    return placement.left_to_xla(
        lambda x: _im2col(x, geometry, layout, dtype), [*positions, None], x
    )
