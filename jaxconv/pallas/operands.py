"""What every kernel needs of its arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxconv.pallas.config import TMA_STRIDE_BYTES, round_up
from jaxconv.spec import formats


def why_not_types(*dtypes: str | None) -> str | None:
    for dtype in dtypes:
        if dtype not in (None, "float32", *formats.HALF_DTYPES):
            return f"the kernel has no {dtype} arithmetic"
    return None


def addressable(channels: int, *dtypes: str | None) -> int:
    """The fewest channels, from this many, that the copy engine can step over in all the types."""
    narrowest = min(map(formats.itemsize, filter(None, dtypes)))
    return round_up(channels, TMA_STRIDE_BYTES // narrowest)


def padded_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape == tuple(shape):
        return array
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
