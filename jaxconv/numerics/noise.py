"""Random bits for stochastic rounding, which depend only on a key and an element's index."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxconv.spec import symbolic

MOST_ELEMENTS = 2**32
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def at(key: jax.Array | Sequence[jax.Array], index: jax.Array) -> jax.Array:
    """Returns Threefry-2x32 of (0, index) under the two words of `key`, with its halves XORed.

    JAX's own primitive is a loop on CPUs, which holds several arrays the size of `index`.
    """
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left, right = keys[0], index.astype(np.uint32) + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[1 - group % 2]:
            left = left + right
            right = left ^ ((right << rotation) | (right >> (32 - rotation)))
        left, right = left + keys[group % 3], right + keys[(group + 1) % 3] + group
    return left ^ right


def flat_index(
    shape: Sequence[int],
    starts: Sequence[ArrayLike],
    sizes: Sequence[int],
    sharding: jax.NamedSharding | None = None,
) -> jax.Array:
    """Returns the row-major index of each element in one box of an array."""
    index = jnp.zeros(sizes, np.uint32, out_sharding=sharding)
    for axis, (extent, start) in enumerate(zip(shape, starts, strict=True)):
        position = lax.broadcasted_iota(np.uint32, sizes, axis, out_sharding=sharding)
        index = (
            index * jnp.uint32(extent if symbolic.is_any(extent) else extent % MOST_ELEMENTS)
            + position
            + jnp.uint32(start)
        )
    return index


def for_array(
    key: jax.Array | None, shape: Sequence[int], sharding: jax.NamedSharding | None = None
) -> jax.Array | None:
    """Returns the random bits for a whole array, or None without a key."""
    return None if key is None else at(key, flat_index(shape, [0] * len(shape), shape, sharding))
