"""Packed sequences: a copy of each window, with padding in place of an earlier segment's frames."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.ops import primitive
from jaxconv.spec import stream
from jaxconv.spec.conv import ConvSpec
from jaxconv.xla import history as histories
from jaxconv.xla import storage


def _segment_starts(ids: jax.Array, length: int, before: int) -> jax.Array:
    """Returns where each frame's segment starts, in a chunk after `before` frames of history."""
    if ids.shape[1] == length:
        ids = jnp.concatenate([ids[:, :1], ids], 1)
    places = before + jnp.arange(length, dtype="int32")
    return lax.cummax(jnp.where(ids[:, 1:] != ids[:, :-1], places, 0), 1)


@functools.partial(jax.jit, static_argnames=("spec", "mode"))
@primitive.with_standard_promotion
def windows_and_history(
    x: jax.Array, history: jax.Array | None, ids: jax.Array, *, spec: ConvSpec, mode: str
) -> tuple[jax.Array, jax.Array]:
    """Returns the x of `stream.with_windows_apart(spec)`, and the next history.

    A window belongs to the segment of its last frame, and a history to that of the chunk's.
    """
    time, axis, before = spec.geometry.axes[0], spec.time_axis, spec.history_length
    others = [each for each in range(1, x.ndim) if each != axis]

    def inside(
        starts: jax.Array, joined: jax.Array, first: int, step: int, count: int
    ) -> jax.Array:
        """Returns evenly spaced frames, with padding for those before their segment's start."""
        stop = first + (count - 1) * step + 1
        frames = lax.slice_in_dim(joined, first, stop, step, axis)
        is_inside = first + step * jnp.arange(count, dtype="int32") >= starts
        padding = jnp.zeros_like(frames)
        if mode == "replicate":
            padding = jnp.take_along_axis(joined, lax.expand_dims(starts, others), axis, "clip")
        return jnp.where(lax.expand_dims(is_inside, others), frames, padding)

    def windows(starts: jax.Array, joined: jax.Array) -> jax.Array:
        starts = starts[:, time.span - 1 - time.low :: time.stride]
        firsts = range(before - time.low, before - time.low + time.span, time.dilation)
        taps = [inside(starts, joined, first, time.stride, time.out) for first in firsts]
        return lax.collapse(jnp.stack(taps, axis + 1), axis, axis + 2)

    def last_frames(starts: jax.Array, joined: jax.Array) -> jax.Array:
        return inside(starts[:, -1:], joined, before + time.size - kept, 1, kept)

    def unless_empty(copy: Callable[..., jax.Array], count: int) -> jax.Array:
        if count == 0:
            return jnp.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype)
        return storage.rearranged_by(copy, starts, joined)

    kept, starts = stream.next_history_length(spec), _segment_starts(ids, time.size, before)
    joined = histories.joined(histories.first(x, spec) if history is None else history, x, spec)
    return unless_empty(windows, time.out), unless_empty(last_frames, kept)
