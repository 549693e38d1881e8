"""The types, axis order and padding that the kernels need their arrays to have."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxconv.pallas.hopper import TMA_STRIDE_BYTES, round_up
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis
from jaxconv.xla import padding

type AxisTest = Callable[[Axis, int], bool]  # Takes an axis and its index in (D, H, W).


def why_not_types(*dtypes: str | None) -> str | None:
    for dtype in dtypes:
        if dtype not in (None, "float32", *formats.HALF_DTYPES):
            return f"the kernel has no {dtype} arithmetic"
    return None


def volume_axes(spec: ConvSpec) -> tuple[Axis, ...]:
    """Returns the (D, H, W) axes. A 1-D or 2-D problem has leading axes of size 1."""
    return (Axis(),) * (3 - spec.geometry.rank) + spec.geometry.axes


def kernel_pads(axis: Axis, dimension: int) -> bool:
    """Returns whether the kernels can pad this axis as they read it, with no extra pass."""
    return axis.mode == "zeros" or (axis.mode == "replicate" and dimension == 0)


def with_padding_written(spec: ConvSpec, is_written: AxisTest) -> tuple[Axis, ...]:
    axes = enumerate(volume_axes(spec))
    return tuple(axis.prepadded() if is_written(axis, place) else axis for place, axis in axes)


def as_volume(array: jax.Array, spec: ConvSpec, is_written: AxisTest | None = None) -> jax.Array:
    """Returns the array as (N, D, H, W, C), padded on the axes that pass `is_written`."""
    array = array.transpose(spec.layout.data_axes(array.ndim))
    array = jnp.expand_dims(array, range(1, 4 - spec.geometry.rank))
    if is_written is None:
        return array
    axes = enumerate(volume_axes(spec))
    return padding.pad(array, [axis if is_written(axis, place) else Axis() for place, axis in axes])


def sum_in_order(partials: jax.Array) -> jax.Array:
    """Returns a pairwise sum over the first axis. XLA's own reductions promise no order."""
    while (count := len(partials)) > 1:
        first, second = jnp.split(padded_to(partials, (count + count % 2, *partials.shape[1:])), 2)
        partials = first + second
    return partials[0]


def addressable(channels: int, *dtypes: str | None) -> int:
    """Returns `channels` rounded up to a stride that the copy engine takes in all the types."""
    narrowest = min(map(formats.itemsize, filter(None, dtypes)))
    return round_up(channels, TMA_STRIDE_BYTES // narrowest)


def padded_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape == tuple(shape):
        return array
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
