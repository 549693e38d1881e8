"""Halo exchange: each device gets the rows that a table lists, and only missing ones are sent."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.sharding.rows import ZERO
from jaxconv.sharding.split import Split
from jaxconv.xla import storage


def _shifted(
    array: jax.Array, axis: int, starts: np.ndarray, length: int, split: Split, label: str
) -> jax.Array:
    low, high = max(-starts.min(), 0), max(starts.max() + length - array.shape[axis], 0)
    widths = [(int(low), int(high), 0) if i == axis else (0, 0, 0) for i in range(array.ndim)]
    padded = lax.pad(array, jnp.zeros((), array.dtype), widths)
    start = split.own_entry(label, starts + low)
    return lax.dynamic_slice_in_dim(padded, start, length, axis, allow_negative_indices=False)


def shifted(
    array: jax.Array, axis: int, starts: np.ndarray, length: int, split: Split, label: str
) -> jax.Array:
    """Returns `length` rows of a shard from its entry of `starts`, with zeros past its ends."""
    return storage.rearranged(lambda a: _shifted(a, axis, starts, length, split, label), array)


def _commonest_starts(table: np.ndarray, own: int) -> np.ndarray:
    """Returns the shift of each shard that puts most of its rows where the table wants them."""
    starts = np.zeros(len(table), int)
    for shard, line in enumerate(table):
        if (places := np.flatnonzero(line // own == shard)).size:
            shifts, counts = np.unique(line[places] % own - places, return_counts=True)
            starts[shard] = shifts[counts.argmax()]
    return starts


def fetch(array: jax.Array, axis: int, table: np.ndarray, split: Split, label: str) -> jax.Array:
    """Returns the rows in this device's line of the table, by one `ppermute` for each distance."""
    (count, length), own = table.shape, array.shape[axis]
    shards, starts = np.arange(count)[:, None], _commonest_starts(table, own)
    local = starts[:, None] + np.arange(length)
    is_wrong = table != np.where((local >= 0) & (local < own), shards * own + local, ZERO)
    distances = np.where(table == ZERO, ZERO, (table // own - shards) % count)

    def take(array: jax.Array, places: np.ndarray) -> jax.Array:
        return jnp.take(array, split.own_entry(label, places), axis, mode="clip")

    def copy(array: jax.Array) -> jax.Array:
        result = _shifted(array, axis, starts, length, split, label)
        for distance in np.unique(distances[is_wrong]).tolist():
            wanted, patch = is_wrong & (distances == distance), jnp.zeros((), array.dtype)
            # Every shard writes as many rows. One that wants fewer writes some back unchanged.
            places = np.argsort(~wanted, 1, kind="stable")[:, : wanted.sum(1).max()]
            if distance != ZERO:
                patch = take(array, np.roll(table[shards, places] % own, distance, 0))
            if distance > 0:
                receivers = np.flatnonzero(wanted.any(1)).tolist()
                patch = split.send(patch, label, [((r + distance) % count, r) for r in receivers])
            is_new = split.own_entry(label, wanted[shards, places]) > 0
            is_new = is_new.reshape(-1, *[1] * (array.ndim - 1 - axis))
            result = result.at[*[slice(None)] * axis, split.own_entry(label, places)].set(
                jnp.where(is_new, patch, take(result, places)),
                mode="promise_in_bounds",
                unique_indices=True,
            )
        return result

    return storage.rearranged(copy, array)
