"""Reads the block of one operand that part of a sum needs, with no arithmetic on its values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxconv.spec import symbolic
from jaxconv.spec.geometry import Axis
from jaxconv.spec.summation import Mirror, Reader, Sum, Window
from jaxconv.sums.sampling import Lookup
from jaxconv.sums.slots import BlockedSum, Slot
from jaxconv.xla import padding, patches, storage
from jaxconv.xla.tiles import Box


@dataclasses.dataclass(frozen=True)
class Region:
    """A range of each looped label. The starts may be traced.

    Attributes:
      limits: For some labels, the first and the end of the values that are terms.
    """

    starts: dict[str, Any]
    sizes: dict[str, int]
    limits: dict[str, tuple[ArrayLike, ArrayLike]] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Region") -> "Region":
        return Region(
            self.starts | other.starts, self.sizes | other.sizes, self.limits | other.limits
        )

    def is_term(self, label: str, place: jax.Array) -> jax.Array:
        first, end = self.limits[label]
        return (place >= first) & (place < end)


@dataclasses.dataclass(frozen=True)
class Block:
    """Part of an operand, before its overlapping windows are unfolded into patches.

    Attributes:
      present: A mask of the `values` that belong to a term. The others are zero.
      unfold: Turns an array like `values` into one with an axis for each of `labels`.
    """

    values: jax.Array
    present: jax.Array
    labels: tuple[str, ...]
    unfold: Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Access:
    """How an operand is read.

    Attributes:
      sliced: Labels that are axes of their own.
      stretches: Windows whose reads overlap, and so are read as one range of the padded axis.
      gathered: Every other looped label that it depends on.
    """

    sliced: tuple[str, ...]
    stretches: dict[Window, Axis]
    gathered: tuple[str, ...]

    @classmethod
    def of(cls, problem: Sum, axes: Sequence[str], sizes: Mapping[str, int]) -> "Access":
        uses = [label for axis in axes for label in problem.looped([axis])]
        alone = {label for label in uses if uses.count(label) == 1}
        stretches = {}
        for rule in map(problem.rule, axes):
            if isinstance(rule, Window) and alone.issuperset(rule.inputs):
                outputs, taps = (sizes[label] for label in rule.inputs)
                stretch = dataclasses.replace(rule.axis, kernel=taps).window(outputs)
                if symbolic.surely_at_least(outputs * taps, stretch.size):
                    stretches[rule] = stretch
        sliced = tuple(axis for axis in axes if axis in alone)
        taken = {*sliced, *(label for rule in stretches for label in rule.inputs)}
        return cls(
            sliced, stretches, tuple(label for label in problem.looped(axes) if label not in taken)
        )

    def index_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Returns the size of each axis of the gather's index."""
        stretched = {rule.name: axis.size for rule, axis in self.stretches.items()}
        return {label: sizes[label] for label in self.gathered} | stretched


def read(array: jax.Array, axes: Sequence[str], problem: Sum, region: Region) -> Block:
    access = Access.of(problem, axes, region.sizes)
    index_sizes = access.index_sizes(region.sizes)
    if not index_sizes:
        box = Box(*(tuple(each[axis] for axis in axes) for each in (region.starts, region.sizes)))
        values, present = _within_limits(box.of(array), jnp.ones(box.sizes, bool), axes, region)
        return Block(values, present, tuple(axes), lambda each: each)

    locator, is_sliced = _Locator(problem, region, access), [axis in access.sliced for axis in axes]
    sizes = [region.sizes[axis] if axis in access.sliced else 1 for axis in axes]
    indexed = [i for i in range(len(axes)) if not is_sliced[i] or sizes[i] != array.shape[i]]
    starts = [region.starts[axes[i]] if is_sliced[i] else locator.index(axes[i]) for i in indexed]
    index_shape = tuple(index_sizes.values())
    shape = (*index_shape, *(region.sizes[label] for label in access.sliced))

    def everywhere(masks: list[jax.Array]) -> jax.Array:
        mask = functools.reduce(jnp.logical_and, masks, jnp.ones(index_shape, bool))
        return lax.broadcast_in_dim(mask, shape, range(len(index_shape)))

    def gather(array: jax.Array, index: jax.Array) -> jax.Array:
        numbers = lax.GatherDimensionNumbers(
            offset_dims=tuple(range(len(index_shape), len(shape))),
            collapsed_slice_dims=tuple(i for i in range(len(axes)) if not is_sliced[i]),
            start_index_map=tuple(indexed),
        )
        # A gather needs an element to read, and a symbolic axis may have none.
        spare = [
            (0, 1 - symbolic.surely_at_least(*pair))
            for pair in zip(array.shape, sizes, strict=True)
        ]
        if any(high for _, high in spare):
            array = jnp.pad(array, spare)
        values = lax.gather(array, index, numbers, sizes, mode="promise_in_bounds")
        return jnp.where(everywhere(locator.has_term + locator.not_padding), values, 0)

    index = jnp.stack([jnp.broadcast_to(start, index_shape) for start in starts], axis=-1)
    values, present = storage.read(gather, array, index), everywhere(locator.has_term)
    names = (*index_sizes, *access.sliced)
    values, present = _within_limits(values, present, names, region)
    return _with_unfolding(values, present, names, access, problem, region)


def _within_limits(
    values: jax.Array, present: jax.Array, names: Sequence[str], region: Region
) -> tuple[jax.Array, jax.Array]:
    for axis, name in enumerate(names):
        if name in region.limits and name in region.starts:
            place = region.starts[name] + lax.broadcasted_iota(np.int32, values.shape, axis)
            present &= region.is_term(name, place)
            values = storage.read(lambda each, mask: jnp.where(mask, each, 0), values, present)
    return values, present


class _Locator:
    """Evaluates labels over the axes of a gather's index, and collects the masks that it needs."""

    def __init__(self, problem: Sum, region: Region, access: Access) -> None:
        self.problem, self.region, self.access = problem, region, access
        self.sizes = access.index_sizes(region.sizes)
        self.has_term: list[jax.Array] = []
        self.not_padding: list[jax.Array] = []

    def _iota(self, label: str) -> jax.Array:
        shape = [size if name == label else 1 for name, size in self.sizes.items()]
        return lax.iota(np.int32, self.sizes[label]).reshape(shape)

    def index(self, label: str) -> jax.Array:
        rule = self.problem.rule(label)
        if rule is None:
            return self.region.starts[label] + self._iota(label)
        is_stretch = rule in self.access.stretches
        inputs = [self.region.starts[i] if is_stretch else self.index(i) for i in rule.inputs]
        match rule:
            case Mirror():
                return rule.size - 1 - inputs[0]
            case Slot():
                assert isinstance(self.problem, BlockedSum)
                found, is_term = self.problem.slots.locate(*inputs)
                self.has_term.append(is_term)
                return found[label].astype(np.int32)
            case Lookup():
                return jnp.asarray(rule.table)[*inputs] // rule.stride % rule.size
            case Window(axis=axis):
                place = inputs[0] * axis.stride + inputs[1] * axis.dilation - axis.low
                place = place + self._iota(label) if is_stretch else place
                source = padding.source_index(place, axis)
                if label in self.region.limits:
                    self.has_term.append(self.region.is_term(label, place))
                if axis.mode == "zeros" and axis.is_padded:
                    masks = self.not_padding if rule.has_padding else self.has_term
                    masks.append(source == place)
                return source
            case Reader(axis=axis):
                element, tap, copy = inputs
                place, exists = padding.place_of_copy(element, copy, axis)
                output, rest = jnp.divmod(place + axis.low - tap * axis.dilation, axis.stride)
                self.has_term.append(exists & (rest == 0) & (output >= 0) & (output < rule.size))
                return jnp.clip(output, 0, rule.size - 1)
        raise AssertionError(rule)


def _with_unfolding(
    values: jax.Array,
    present: jax.Array,
    names: tuple[str, ...],
    access: Access,
    problem: Sum,
    region: Region,
) -> Block:
    if not access.stretches:
        return Block(values, present, names, lambda each: each)
    windows = [rule.name for rule in access.stretches]
    outputs, taps = zip(*(rule.inputs for rule in access.stretches), strict=True)
    # Labels on the taps' side of the matmul go last, so that patches are copied in long runs.
    others = [name for name in names if name not in windows]
    inner = [name for name in others if (name in problem.y) == (taps[0] in problem.y)]
    outer = [name for name in others if name not in inner]
    labels = (*outer, *outputs, *taps, *inner)
    axes = list(access.stretches.values())

    def unfold(array: jax.Array) -> jax.Array:
        stretches = (axis.size for axis in axes)
        array = array.transpose([names.index(name) for name in (*outer, *windows, *inner)])
        array = array.reshape(
            math.prod(array.shape[: len(outer)]),
            *stretches,
            math.prod(array.shape[len(outer) + len(windows) :]),
        )
        # The barrier keeps XLA from redoing the elementwise work for every tap.
        columns = patches.patches(lax.optimization_barrier(array), axes)
        return columns.reshape([region.sizes[label] for label in labels])

    return Block(values, present, labels, unfold)
