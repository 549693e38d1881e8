"""Reducing arrays block by block, on the device where they are, in bounded memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.check import elements
from jaxconv.spec import formats
from jaxconv.xla.tiles import Box

_HOST_BLOCK, _DEVICE_BLOCK = 2**16, 2**22


def as_array(name: str, value: object) -> Any:
    """Returns a NumPy array, or a JAX array if that is best compared on its devices."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is being traced; compare arrays outside jit, grad and vmap.")
    # XLA cannot compute with the narrowest types, or show their bits as bytes.
    is_readable = isinstance(value, jax.Array) and value.dtype.name not in formats.READ_AS
    if is_readable and _stays_in_jax(value):
        return value
    array = np.asarray(value)
    if not (elements.is_float(array.dtype) or array.dtype.name.startswith(("int", "uint", "bool"))):
        raise TypeError(f"{name} has dtype {array.dtype}; pass an array of numbers.")
    return array


def _stays_in_jax(array: Any) -> bool:
    devices = array.devices()
    return len(devices) > 1 or next(iter(devices)).platform != "cpu"


def _boxes(shape: tuple[int, ...], limit: int) -> Iterator[Box]:
    """Yields consecutive runs of the row-major order."""
    if math.prod(shape) <= limit:
        if 0 not in shape:
            yield Box((0,) * len(shape), shape)
        return
    cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    inner = shape[cut + 1 :]
    step = limit // math.prod(inner)
    for outer in np.ndindex(shape[:cut]):
        for start in range(0, shape[cut], step):
            sizes = (*(1,) * cut, min(step, shape[cut] - start), *inner)
            yield Box((*outer, start, *(0,) * len(inner)), sizes)


def _host_block(array: np.ndarray, shape: tuple[int, ...], box: Box) -> np.ndarray:
    where: Any = (
        slice(start, start + size) for start, size in zip(box.starts, box.sizes, strict=True)
    )
    block = np.broadcast_to(array, shape)[*where, ...]
    return block.astype(block.dtype.newbyteorder("="), copy=False).reshape(-1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_device(
    function: Callable[..., Any],
    sizes: tuple[int, ...],
    starts: tuple[jax.Array, ...],
    *arrays: jax.Array,
) -> Any:
    def block(array: jax.Array) -> jax.Array:
        if array.ndim != len(sizes) + 1:
            array = array[(None,) * (len(sizes) - array.ndim)]
            # An axis of size 1 broadcasts. Its slice starts at 0, because starts are clamped.
            box = Box(tuple(starts), tuple(map(min, sizes, array.shape)))
            array = jnp.broadcast_to(box.of(array), sizes)
        return array.reshape(-1)

    return function(*map(block, arrays))


def scan(function: Callable[..., Any], arrays: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Yields `function` of each flattened block, with the block's first flat index.

    The arrays broadcast to the shape of the first. Only what `function` returns leaves the device.
    """
    shape, first = arrays[0].shape, 0
    on_device = any(isinstance(array, jax.Array) for array in arrays)
    for box in _boxes(shape, _DEVICE_BLOCK if on_device else _HOST_BLOCK):
        if on_device:
            # The host's blocks get an extra axis, which marks them as already cut.
            parts = [
                array
                if isinstance(array, jax.Array) or array.ndim == 0
                else _host_block(array, shape, box).reshape(1, *box.sizes)
                for array in arrays
            ]
            with jax.enable_x64():
                result = jax.device_get(_on_device(function, box.sizes, box.starts, *parts))
        else:
            with np.errstate(all="ignore"):
                result = function(*(_host_block(array, shape, box) for array in arrays))
        yield first, result
        first += math.prod(box.sizes)
