"""The graph of a streamed function: signals, which have a time axis, and values, which have none.

Places on a time axis count from the current chunk. So index 0 of a signal is as far into it as the
chunk's first step is into the input, and a negative index is in the past.
"""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.xla import storage

_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Reach:
    """Which inputs an output reads: `span` places from `output * stride - low`.

    Input i is at place `i * spacing`, as it is under `lax`'s `lhs_dilation`.
    """

    span: int = 1
    low: int = 0
    stride: int = 1
    spacing: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # An equation's may be NumPy's integers.
            object.__setattr__(self, name, int(value))

    def first(self, start: Any) -> Any:
        """Returns the first input that the outputs from `start` on read."""
        return -((self.low - start * self.stride) // self.spacing)

    def stop(self, stop: Any) -> Any:
        """Returns the index after the last input that the outputs before `stop` read."""
        return self._last_place(stop) // self.spacing + 1

    def _last_place(self, stop: Any) -> Any:
        return (stop - 1) * self.stride + self.span - 1 - self.low

    def padding(self, first: int, count: int, start: int, stop: int) -> tuple[int, int]:
        """Returns the padding with which `count` inputs from `first` give just these outputs."""
        before = first * self.spacing - (start * self.stride - self.low)
        return before, self._last_place(stop) - (first + count - 1) * self.spacing

    def delay(self, input_delay: int) -> int:
        """Returns how late the outputs must be, if the inputs are this late."""
        return (input_delay * self.spacing + self.span - 1 - self.low) // self.stride


class Kind(enum.Enum):
    INPUT = "a chunk that the caller gives"
    POINTWISE = "each step is computed from the same step of other signals"
    WINDOW = "each step is computed from several"
    VIEW = "another signal shifted, padded or renumbered, which is cheaper to redo than to keep"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """One array of the function.

    Attributes:
      type: Its type in a trace of the whole function.
      compute: Takes the `Run`, and for a signal a start and a stop. Returns a list of arrays.
      output: Which of those it is.
      reads, values: The nodes that it is computed from.
      later: More of them, which are read only once the signal has ended.
      number: Greater than that of any of those.
    """

    type: ShapedArray
    compute: Callable[..., Arrays] = lambda *_: []
    output: int = 0
    reads: tuple[tuple["Signal", Reach], ...] = ()
    values: tuple["Value", ...] = ()
    later: tuple["Value", ...] = ()
    number: int = dataclasses.field(default_factory=_numbers.__next__)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Signal(Node):
    """An array with a time axis. For an input of n example chunks, it has `rate * n + extra` steps.

    Attributes:
      folds: How many times the axis runs through all of time, as a merged batch and time axis does.
      is_uniform: Whether every step holds the same values.
    """

    kind: Kind
    axis: int
    rate: int
    extra: int
    folds: int = 1
    is_uniform: bool = False

    def shape(self, steps: int) -> tuple[int, ...]:
        whole = self.type.shape
        return (*whole[: self.axis], self.folds * steps, *whole[self.axis + 1 :])

    def zeros(self, steps: int) -> jax.Array:
        sharding = placement.explicit_sharding(self.type)
        return jnp.zeros(self.shape(steps), self.type.dtype, out_sharding=sharding)

    def steps(self, array: jax.Array) -> int:
        return array.shape[self.axis] // self.folds

    def _moved(self, move: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """Returns `move(axis, *arrays)`, which sees an axis that holds nothing but time."""
        axis = self.axis

        def copy(*arrays: jax.Array) -> jax.Array:
            if self.folds == 1:
                return move(axis, *arrays)
            shapes = (
                (*a.shape[:axis], self.folds, self.steps(a), *a.shape[axis + 1 :]) for a in arrays
            )
            return lax.collapse(move(axis + 1, *map(lax.reshape, arrays, shapes)), axis, axis + 2)

        return storage.rearranged_if_needed(copy, *arrays)

    def cut(self, array: jax.Array, start: int, stop: int) -> jax.Array:
        if (start, stop) == (0, self.steps(array)):
            return array
        return self._moved(lambda axis, a: lax.slice_in_dim(a, start, stop, axis=axis), array)

    def join(self, *arrays: jax.Array) -> jax.Array:
        parts = [each for each in arrays if self.steps(each)] or [arrays[0]]
        if len(parts) == 1:
            return parts[0]
        return self._moved(lambda axis, *each: lax.concatenate(each, axis), *parts)

    def select(self, condition: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
        """Returns `chosen` at the steps where a vector is true, and `other` at the rest."""
        others = [axis for axis in range(self.type.ndim) if axis != self.axis]
        return jnp.where(lax.expand_dims(jnp.tile(condition, self.folds), others), chosen, other)

    def where(self, condition: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
        """Returns what `select` does, with every bit kept."""
        return storage.rearranged_by(self.select, condition, chosen, other)

    def take(self, array: jax.Array, indices: jax.Array) -> jax.Array:
        """Returns these steps of an array. An index outside it gives the nearest."""
        return storage.rearranged_by(lambda i, a: a.take(i, self.axis, mode="clip"), indices, array)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Value(Node):
    """An array whose size does not depend on the signal's length, such as weights.

    Attributes:
      needs_end: Whether it is computed from a signal's last steps.
    """

    needs_end: bool = False


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Value):
    """An array that the function closed over."""

    array: Any


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Edge(Value):
    """The steps of a signal from `start` to `stop`. With `needs_end`, those count from its end."""

    start: int
    stop: int

    @property
    def source(self) -> Signal:
        return self.reads[0][0]


def upstream(results: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """Returns the nodes that `results` need, back to `known` ones, each after those it reads."""
    known, pending = set(known), list(results)
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in found and node not in known:
            found.add(node)
            pending += [*(source for source, _ in node.reads), *node.values, *node.later]
    return sorted(found, key=lambda node: node.number)
