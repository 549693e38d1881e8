"""Reads the data of one tile of a convolution, and arranges its results, in either layout."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.spec import symbolic
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import Layout, inverse
from jaxconv.xla import padding, storage
from jaxconv.xla.tiles import Box


def read(array: jax.Array, box: Box, layout: Layout) -> jax.Array:
    """Returns the channels-last contents of a box of (N, *S, C)."""
    return box.stored(layout).of(array).transpose(layout.data_axes(array.ndim))


def in_stored_order(part: jax.Array, shape: tuple[int, ...], layout: Layout) -> jax.Array:
    """Returns a channels-last tile in the layout of the result, which has this shape."""
    part = part.transpose(inverse(layout.data_axes(part.ndim)))
    if layout is Layout.CHANNELS_FIRST and part.shape == shape:
        return storage.written_out(part)
    return part


def tile_geometry(geometry: Geometry, sizes: Sequence[int]) -> Geometry:
    """Returns the convolution that makes a tile of (N, *S) outputs from `read_window`'s result."""

    def window(axis: Axis, outputs: int) -> Axis:
        if outputs != axis.out:
            return axis.window(outputs)
        return axis if _pads_itself(axis) else axis.prepadded()

    return geometry.replace(batch=sizes[0], axes=tuple(map(window, geometry.axes, sizes[1:])))


def _pads_itself(axis: Axis) -> bool:
    """Returns whether a lowering can pad this axis itself, which saves a copy of x."""
    if symbolic.is_any(axis.low, axis.high):
        return False
    return axis.mode == "zeros" and min(axis.low, axis.high) >= 0


def read_window(x: jax.Array, box: Box, geometry: Geometry, layout: Layout) -> jax.Array:
    """Returns the channels-last input of a box of (N, *S) outputs, as `tile_geometry` expects."""
    axes = (Axis(geometry.batch), *geometry.axes)
    cut = [size != axis.out for axis, size in zip(axes, box.sizes, strict=True)]
    indices = {
        dimension: start * axis.stride - axis.low + lax.iota(np.int32, axis.window(size).size)
        for dimension, (axis, start, size) in enumerate(
            zip(axes, box.starts, box.sizes, strict=True)
        )
        if cut[dimension]
    }
    if indices:
        window = storage.read(functools.partial(_gather, axes=axes, layout=layout), x, indices)
    else:
        window = x.transpose(layout.data_axes(x.ndim))
    unpadded = [
        Axis() if is_cut or _pads_itself(axis) else axis
        for axis, is_cut in zip(axes, cut, strict=True)
    ]
    return padding.pad(window, unpadded[1:])


def _gather(
    x: jax.Array, indices: dict[int, jax.Array], axes: Sequence[Axis], layout: Layout
) -> jax.Array:
    """Takes `indices` along some of (N, *S) in one gather, so no larger copy of x is made."""
    stored = layout.data_axes(x.ndim)
    indexed = tuple(stored[dimension] for dimension in indices)
    sources = [padding.source_index(index, axes[dimension]) for dimension, index in indices.items()]
    window = lax.gather(
        x,
        jnp.stack(jnp.meshgrid(*sources, indexing="ij"), axis=-1),
        lax.GatherDimensionNumbers(
            offset_dims=tuple(axis for axis in range(x.ndim) if axis not in indexed),
            collapsed_slice_dims=indexed,
            start_index_map=indexed,
        ),
        slice_sizes=[1 if axis in indexed else size for axis, size in enumerate(x.shape)],
        mode="promise_in_bounds",
    ).transpose(stored)
    for (dimension, index), source in zip(indices.items(), sources, strict=True):
        axis = axes[dimension]
        if axis.mode == "zeros" and axis.is_padded:
            inside = lax.broadcast_in_dim(index == source, window.shape, (dimension,))
            window = jnp.where(inside, window, 0)
    return window
