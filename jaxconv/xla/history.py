"""Joins a stream's history to its chunk, and makes the first history and the next one."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import placement
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.plan import ALLOCATION_SLACK
from jaxconv.xla import storage


def _joiner(spec: ConvSpec) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return lambda history, x: jnp.concatenate([history, x], spec.time_axis)


def joined_spec(spec: ConvSpec) -> ConvSpec:
    """Returns the spec of the joined input, with workspace reserved for that copy."""
    joined = spec.joined()
    size = math.prod(joined.geometry.x_shape) * formats.itemsize(spec.x_dtype)
    return joined.replace(reserved_bytes=size + ALLOCATION_SLACK)


def join(operands: Operands, spec: ConvSpec) -> Operands:
    """Returns the operands with the history and x concatenated."""
    assert operands.history is not None
    x = storage.rearranged(_joiner(spec), operands.history, operands.x)
    return operands._replace(x=x, history=None)


def join_tangents(
    primals: dict[str, jax.Array], tangents: dict[str, jax.Array], spec: ConvSpec
) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """Returns the primals and the nonzero tangents, with the history and x concatenated."""
    concatenate, names = _joiner(spec), ("history", "x")
    others = {name: each for name, each in tangents.items() if name not in names}
    if len(others) < len(tangents):
        parts = (tangents.get(name, jnp.zeros_like(primals[name])) for name in names)
        others = {"x": storage.rearranged_tangent(concatenate, *parts)} | others
    x = storage.rearranged(concatenate, primals["history"], primals["x"])
    return primals | {"x": x}, others


def _along_time(
    move: Callable[..., jax.Array], spec: ConvSpec, x: jax.Array, *others: jax.Array
) -> jax.Array:
    """Returns `move`'s result, sharded as x is except along time, which is not split."""
    entries = placement.entries(jax.typeof(x))
    entries[spec.time_axis] = None
    return placement.left_to_xla(functools.partial(storage.rearranged, move), entries, x, *others)


def first(x: jax.Array, spec: ConvSpec) -> jax.Array:
    """Returns the history of a stream that starts with the chunk x."""
    time, axis = spec.geometry.axes[0], spec.time_axis

    def start(x: jax.Array) -> jax.Array:
        frame = lax.slice_in_dim(x, 0, 1, axis=axis)
        shape = (*x.shape[:axis], time.low, *x.shape[axis + 1 :])
        return jnp.broadcast_to(jnp.zeros_like(frame) if time.mode == "zeros" else frame, shape)

    return _along_time(start, spec, x)


def after(history: jax.Array | None, x: jax.Array, spec: ConvSpec) -> jax.Array:
    """Returns the history for the chunk that follows x."""
    time, axis = spec.geometry.axes[0], spec.time_axis
    tail = functools.partial(lax.slice_in_dim, limit_index=None, axis=axis)
    if time.size >= time.low:
        return _along_time(lambda x: tail(x, time.size - time.low), spec, x)
    return _along_time(
        lambda x, history: _joiner(spec)(tail(history, time.size), x),
        spec,
        x,
        first(x, spec) if history is None else history,
    )
