"""Looping over tiles of an output, and reading and writing the data of one tile."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import Layout, inverse
from jaxconv.xla import padding, storage


@dataclasses.dataclass(frozen=True)
class Box:
    """Part of an array. The starts may be traced."""

    starts: tuple[Any, ...]
    sizes: tuple[int, ...]

    def __add__(self, inner: "Box") -> "Box":
        return Box(self.starts + inner.starts, self.sizes + inner.sizes)

    def of(self, array: jax.Array) -> jax.Array:
        def copy(array: jax.Array, starts: tuple[Any, ...]) -> jax.Array:
            return lax.dynamic_slice(array, starts, self.sizes, allow_negative_indices=False)

        return storage.read(copy, array, self.starts)

    def stored(self, layout: Layout) -> "Box":
        """This box of (N, *S, C), with its axes in the layout's order."""
        return Box(layout.stored(self.starts), layout.stored(self.sizes))


def for_each_box[T](
    extents: Sequence[int],
    sizes: Sequence[int],
    body: Callable[[Box, T], T],
    carry: T,
) -> T:
    """Covers `extents` with boxes of `sizes`. Partial boxes at the ends get a loop of their own."""
    runs = [
        [(0, extent // size, size), (extent - extent % size, 1, extent % size)]
        for extent, size in zip(extents, sizes, strict=True)
    ]
    for run in itertools.product(*runs):
        firsts, counts, shape = zip(*run, strict=True)
        if 0 not in shape:
            carry = _loop(firsts, counts, shape, body, carry)
    return carry


def for_each_overlapping_box[T](
    extents: Sequence[int], sizes: Sequence[int], body: Callable[[Box, T], T], carry: T
) -> T:
    """Covers `extents` with one loop, by moving the last box of each axis back to fit."""
    lasts = [np.int32(extent - size) for extent, size in zip(extents, sizes, strict=True)]

    def moved(box: Box, carry: T) -> T:
        return body(Box(tuple(map(jnp.minimum, box.starts, lasts)), box.sizes), carry)

    counts = tuple(-(-extent // size) for extent, size in zip(extents, sizes, strict=True))
    return _loop((0,) * len(counts), counts, tuple(sizes), moved, carry)


def _loop[T](
    firsts: tuple[int, ...],
    counts: tuple[int, ...],
    sizes: tuple[int, ...],
    body: Callable[[Box, T], T],
    carry: T,
) -> T:
    def step(index: Any, carry: T) -> T:
        starts = []
        for first, count, size in reversed(list(zip(firsts, counts, sizes, strict=True))):
            starts.append(np.int32(first) + (index % count * size if count > 1 else 0))
            index = index // count
        return body(Box(tuple(reversed(starts)), sizes), carry)

    total = math.prod(counts)
    return (
        step(0, carry) if total == 1 else lax.fori_loop(np.int32(0), np.int32(total), step, carry)
    )


def read(array: jax.Array, box: Box, layout: Layout) -> jax.Array:
    """The channels-last contents of a box of (N, *S, C)."""
    return box.stored(layout).of(array).transpose(layout.data_axes(array.ndim))


def write(array: jax.Array, part: jax.Array, box: Box, layout: Layout) -> jax.Array:
    part = part.transpose(inverse(layout.data_axes(array.ndim)))
    if layout is Layout.CHANNELS_FIRST and part.shape == array.shape:
        part = storage.written_out(part)
    return storage.write(array, part, layout.stored(box.starts))


def tile_geometry(geometry: Geometry, sizes: Sequence[int]) -> Geometry:
    """The convolution that makes a tile of (N, *S) outputs from what `read_window` returns."""

    def window(axis: Axis, outputs: int) -> Axis:
        if outputs < axis.out:
            return axis.window(outputs)
        return axis if _pads_itself(axis) else axis.prepadded()

    return geometry.replace(batch=sizes[0], axes=tuple(map(window, geometry.axes, sizes[1:])))


def _pads_itself(axis: Axis) -> bool:
    """Whether a lowering can be left to pad this axis, which saves a copy of x."""
    return axis.mode == "zeros" and min(axis.low, axis.high) >= 0


def read_window(x: jax.Array, box: Box, geometry: Geometry, layout: Layout) -> jax.Array:
    """The channels-last input of a box of (N, *S) outputs, padded as `tile_geometry` expects."""
    axes = (Axis(geometry.batch), *geometry.axes)
    cut = [size < axis.out for axis, size in zip(axes, box.sizes, strict=True)]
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
        if axis.mode == "zeros" and max(axis.low, axis.high) > 0:
            inside = lax.broadcast_in_dim(index == source, window.shape, (dimension,))
            window = jnp.where(inside, window, 0)
    return window
