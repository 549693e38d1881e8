"""`Run`: computes a graph for one chunk, or for the end of the signal."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.spec.geometry import INDEX_LIMIT
from jaxconv.transforms.streams.graph import Edge, Kind, Node, Signal, Value
from jaxconv.transforms.streams.schedule import Schedule
from jaxconv.xla import storage


class State(TypedDict):
    """What a stream keeps between chunks.

    Attributes:
      position: How many of the shortest chunks have passed. It stops at the largest int32.
      histories: The last steps of each signal that a later chunk reads.
      starts: The first steps of each signal whose padding, for one, is made of them.
    """

    position: jax.Array
    histories: list[jax.Array]
    starts: list[jax.Array]


def blank_state(schedule: Schedule) -> State:
    return State(
        position=jnp.asarray(-schedule.warm_up, np.int32),
        histories=[signal.zeros(steps) for signal, steps in schedule.past.items()],
        starts=[head.source.zeros(head.stop - head.start) for head in schedule.heads],
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _safe_to_differentiate(signal: Signal, is_early: jax.Array, array: jax.Array) -> jax.Array:
    """Returns the array. For a derivative, its steps before the signal's beginning become ones.

    No result reads those, but they are often zeros, where a norm or a logarithm has no slope, and
    a zero cotangent times that would be NaN.
    """
    return array


@_safe_to_differentiate.defjvp
def _(signal: Signal, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    (is_early, array), tangent = primals, tangents[1]
    ones, zeros = jnp.ones((), array.dtype), jnp.zeros((), array.dtype)
    select = functools.partial(signal.select, is_early)
    return signal.where(is_early, ones, array), storage.rearranged_tangent(select, zeros, tangent)


class Run:
    """Computes the new steps of every stored signal, and then any others on request.

    Args:
      units: How far this chunk moves the position.
      is_last: Whether the signal ends with this chunk.
      is_warm_up: Whether the position is negative.
    """

    def __init__(
        self,
        schedule: Schedule,
        constants: Arrays,
        state: State,
        chunks: Arrays,
        units: int,
        *,
        is_last: bool = False,
        is_warm_up: bool = False,
    ) -> None:
        self.schedule, self.position, self._units = schedule, state["position"], units
        self.is_last, self._is_warm_up = is_last, is_warm_up
        self._histories = dict(zip(schedule.past, state["histories"], strict=True))
        self._new: dict[Node, jax.Array] = dict(zip(schedule.inputs, chunks, strict=True))
        self._values: dict[Node, jax.Array] = dict(zip(schedule.constants, constants, strict=True))
        self._values.update(zip(schedule.heads, state["starts"], strict=True))
        self._computed: dict[tuple[Callable[..., Arrays], tuple[int, ...]], Arrays] = {}
        for node, (delay, is_stored) in schedule.timings.items():
            if isinstance(node, Edge):
                self._values[node] = self._with_new_steps(node, delay)
            elif isinstance(node, Signal) and is_stored and node.kind is not Kind.INPUT:
                self._new[node] = self._new_steps(node, -delay, self._stop(node, delay))

    def _new_steps(self, signal: Signal, start: int, stop: int) -> jax.Array:
        array = self._compute(signal, start, stop)
        if not (self.count_before(0, start, stop) and jnp.issubdtype(array.dtype, jnp.inexact)):
            return array
        return _safe_to_differentiate(
            signal, self.indices(signal, range(start, stop), 0) < 0, array
        )

    def outputs(self) -> list[jax.Array]:
        pairs = zip(self.schedule.outputs, self.schedule.delays, strict=True)
        return [self.window(signal, -delay, self._stop(signal, delay)) for signal, delay in pairs]

    def next_state(self) -> State:
        histories = []
        for signal, steps in self.schedule.past.items():
            stop = self._stop(signal, self.delay(signal))
            histories.append(self.window(signal, stop - steps, stop))
        return State(
            position=jnp.minimum(self.position, INDEX_LIMIT - self._units) + self._units,
            histories=histories,
            starts=[self._values[head] for head in self.schedule.heads],
        )

    def delay(self, signal: Signal) -> int:
        return self.schedule.timings[signal].delay

    def end(self, signal: Signal) -> int:
        """Returns the index where the signal ends, if this chunk is the last."""
        return self.schedule.rate(signal) * self._units + signal.extra

    def _stop(self, signal: Signal, delay: int) -> int:
        return self.end(signal) - (0 if self.is_last else signal.extra + delay)

    def window(self, signal: Signal, start: int, stop: int) -> jax.Array:
        """Returns these steps of a signal. Any that are before its beginning hold no meaning."""
        if stop <= start or signal not in self._new:
            return self._compute(signal, start, stop)
        parts, first = [], -self.delay(signal)
        if start < first:
            history = self._histories[signal]
            oldest = first - signal.steps(history)
            parts.append(signal.cut(history, start - oldest, min(stop, first) - oldest))
        if stop > first:
            parts.append(signal.cut(self._new[signal], max(start - first, 0), stop - first))
        return signal.join(*parts)

    def _compute(self, signal: Signal, start: int, stop: int) -> jax.Array:
        return self._result(signal, start, stop) if start < stop else signal.zeros(0)

    def _result(self, node: Node, *steps: int) -> jax.Array:
        if (key := (node.compute, steps)) not in self._computed:
            self._computed[key] = node.compute(self, *steps)
        return self._computed[key][node.output]

    def value(self, node: Value) -> Any:
        if node in self._values:
            return self._values[node]
        if isinstance(node, Edge):
            end = self.end(node.source)
            return self.window(node.source, end + node.start, end + node.stop)
        return self._result(node)

    def indices(self, signal: Signal, steps: Sequence[int], limit: int) -> jax.Array:
        """Returns these steps counted from the signal's beginning, wherever that is under `limit`.

        The others are `limit` or more, and so never overflow.
        """
        rate = self.schedule.rate(signal)
        position = jnp.minimum(self.position, max(-((steps[0] - limit) // rate), 0))
        return rate * position + steps[0] + jnp.arange(len(steps), dtype=np.int32)

    def count_before(self, limit: int, start: int, stop: int) -> int:
        """Returns how many of these steps may come before step `limit` of the whole signal."""
        return stop - start if self._is_warm_up else max(min(stop, limit) - start, 0)

    def starts_with_zeros(self, signal: Signal) -> bool:
        """Returns whether its steps before the beginning are all from the blank state."""
        return self.schedule.timings[signal] == (0, True) and not self.schedule.warm_up

    def _with_new_steps(self, head: Edge, delay: int) -> jax.Array:
        """Returns a signal's first steps, with any that this chunk brings filled in."""
        source, known = head.source, self._values[head]
        steps = range(-delay, self._stop(source, delay))
        if not steps:
            return known
        first = self.indices(source, steps[:1], head.stop)
        places = jnp.arange(head.start, head.stop, dtype=np.int32) - first
        new = source.take(self.window(source, steps.start, steps.stop), places)
        return source.where((places >= 0) & (places < len(steps)), new, known)
