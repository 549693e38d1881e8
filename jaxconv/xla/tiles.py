"""The tile loops and output buffers that `xla/` and `sums/` share."""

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
from jax.typing import ArrayLike

from jaxconv.numerics import noise
from jaxconv.spec import symbolic
from jaxconv.spec.formats import FP8_DTYPES
from jaxconv.spec.layout import Layout
from jaxconv.xla import storage


@dataclasses.dataclass(frozen=True)
class Box:
    """A rectangular part of an array. The starts may be traced."""

    starts: tuple[Any, ...]
    sizes: tuple[int, ...]

    def __add__(self, inner: "Box") -> "Box":
        return Box(self.starts + inner.starts, self.sizes + inner.sizes)

    def of(self, array: jax.Array) -> jax.Array:
        """Returns the elements of an array that lie in this box."""

        def copy(array: jax.Array, starts: tuple[ArrayLike, ...]) -> jax.Array:
            return lax.dynamic_slice(array, starts, self.sizes, allow_negative_indices=False)

        return storage.read(copy, array, self.starts)

    def of_broadcast(self, array: jax.Array) -> jax.Array:
        """As `of`, for an array whose axes of size 1 stand for any size, and stay as they are."""
        pairs = zip(self.starts, self.sizes, array.shape, strict=True)
        parts = [(np.int32(0), 1) if whole == 1 else (start, size) for start, size, whole in pairs]
        return Box(*zip(*parts, strict=True)).of(array)

    def stored(self, layout: Layout) -> "Box":
        """Returns this box of (N, *S, C), with its axes in the layout's order."""
        return Box(layout.stored(self.starts), layout.stored(self.sizes))

    def flat_index(self, shape: Sequence[int]) -> jax.Array:
        """Returns the row-major index of each of its elements in an array of this shape."""
        return noise.flat_index(shape, self.starts, self.sizes)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The results that a tile loop fills. fp8 is filled as int8, for the reason in `storage`."""

    shape: tuple[int, ...]
    dtype: str
    count: int = 1

    @property
    def workspace_bytes(self) -> int:
        """The memory that the buffers take in addition to the results."""
        return self.count * math.prod(self.shape) if self.dtype in FP8_DTYPES else 0

    def allocate(self) -> list[jax.Array]:
        dtype = "int8" if self.dtype in FP8_DTYPES else self.dtype
        return [jnp.zeros(self.shape, dtype)] * self.count

    def write(
        self, buffers: Sequence[jax.Array], parts: Sequence[jax.Array], box: Box
    ) -> list[jax.Array]:
        """Returns the buffers, with one tile of each result written at `box`."""
        update = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)
        pairs = zip(buffers, parts, strict=True)
        return [update(buffer, part.view(buffer.dtype), box.starts) for buffer, part in pairs]

    def results(self, buffers: Sequence[jax.Array]) -> list[jax.Array]:
        return [buffer.view(self.dtype) for buffer in buffers]


def for_each_box[T](
    extents: Sequence[int],
    sizes: Sequence[int],
    body: Callable[[Box, T], T],
    carry: T,
) -> T:
    """Covers `extents` with boxes of `sizes`. Partial boxes at the ends get a loop of their own."""
    if tuple(extents) == tuple(sizes) and 0 not in sizes:
        return body(Box((np.int32(0),) * len(sizes), tuple(sizes)), carry)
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
    if tuple(extents) == tuple(sizes):
        return for_each_box(extents, sizes, body, carry)
    lasts = [_index(extent - size) for extent, size in zip(extents, sizes, strict=True)]

    def moved(box: Box, carry: T) -> T:
        return body(Box(tuple(map(jnp.minimum, box.starts, lasts)), box.sizes), carry)

    counts = tuple(map(count_boxes, extents, sizes))
    return _loop((0,) * len(counts), counts, tuple(sizes), moved, carry)


def count_boxes(extent: int, size: int) -> Any:
    """Returns how many boxes cover an axis: an int, or an array if the axis is symbolic."""
    if not symbolic.is_any(extent):
        return -(-extent // size)
    return -(-jnp.int32(extent) // jnp.maximum(_index(size), 1))


def _index(size: int) -> ArrayLike:
    return jnp.int32(size) if symbolic.is_any(size) else np.int32(size)


def _loop[T](
    firsts: tuple[int, ...],
    counts: tuple[int, ...],
    sizes: tuple[int, ...],
    body: Callable[[Box, T], T],
    carry: T,
) -> T:
    def step(index: jax.Array | int, carry: T) -> T:
        starts = []
        for first, count, size in reversed(list(zip(firsts, counts, sizes, strict=True))):
            is_single = isinstance(count, int) and count == 1
            starts.append(np.int32(first) + (0 if is_single else index % count * _index(size)))
            index = index // count
        return body(Box(tuple(reversed(starts)), sizes), carry)

    total = math.prod(counts)
    if isinstance(total, jax.Array):
        return lax.fori_loop(np.int32(0), total, step, carry)
    return (
        step(0, carry) if total == 1 else lax.fori_loop(np.int32(0), np.int32(total), step, carry)
    )
