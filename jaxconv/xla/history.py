"""Joins a stream's history to its chunk, and makes the first history and the next one."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import bits, placement
from jaxconv.spec import formats, symbolic
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.plan import ALLOCATION_SLACK
from jaxconv.spec.stream import next_history_length
from jaxconv.xla import storage

PASS = "x: join the history"


def _joiner(spec: ConvSpec) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return lambda history, x: jnp.concatenate([history, x], spec.time_axis)


def joined_spec(spec: ConvSpec) -> ConvSpec:
    """Returns the spec of the joined input, with workspace reserved for that copy."""
    whole = spec.joined()
    size = math.prod(whole.geometry.x_shape) * formats.itemsize(spec.x_dtype)
    return whole.replace(reserved_bytes=size + ALLOCATION_SLACK)


def joined(history: jax.Array, x: jax.Array, spec: ConvSpec) -> jax.Array:
    return storage.rearranged(_joiner(spec), history, x)


def join(operands: Operands, spec: ConvSpec) -> Operands:
    """Returns the operands with the history and x concatenated."""
    return operands._replace(x=joined(operands.history, operands.x, spec), history=None)


def joined_tangent(
    primals: dict[str, jax.Array], tangents: dict[str, jax.Array], spec: ConvSpec
) -> jax.Array:
    """Returns the tangent of `joined`. One that is missing from `tangents` is zero."""
    parts = (tangents.get(name, jnp.zeros_like(primals[name])) for name in ("history", "x"))
    return storage.rearranged_tangent(_joiner(spec), *parts)


def _along_time(
    move: Callable[..., jax.Array], spec: ConvSpec, x: jax.Array, *others: jax.Array
) -> jax.Array:
    """Returns `move`'s result, sharded as x is except along time, which is not split."""
    entries = placement.entries(jax.typeof(x))
    entries[spec.time_axis] = None
    return placement.left_to_xla(functools.partial(storage.rearranged, move), entries, x, *others)


def first(x: jax.Array, stream: ConvSpec) -> jax.Array:
    """Returns the history of a stream that starts with the chunk x."""
    axis = stream.time_axis

    def start(x: jax.Array) -> jax.Array:
        shape = (*x.shape[:axis], stream.history_length, *x.shape[axis + 1 :])
        if stream.geometry.axes[0].mode == "zeros":
            return jnp.zeros_like(x, shape=shape)
        return jnp.broadcast_to(lax.slice_in_dim(x, 0, 1, axis=axis), shape)

    return _along_time(start, stream, x)


def after(x: jax.Array, history: jax.Array | None = None, *, stream: ConvSpec) -> jax.Array:
    """Returns the history for the chunk that follows x."""
    x, length, axis = bits.unfolded(x), next_history_length(stream), stream.time_axis

    def tail(array: jax.Array) -> jax.Array:
        size = array.shape[axis]
        return lax.slice_in_dim(array, size - length, size, axis=axis)

    if symbolic.surely_at_least(x.shape[axis], length):
        return _along_time(tail, stream, x)
    history = first(x, stream) if history is None else history
    return _along_time(lambda x, history: tail(_joiner(stream)(history, x)), stream, x, history)
