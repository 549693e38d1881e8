"""Ways to apply `vmap` to a primitive: merging the mapped axis into another, or looping."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxconv.dispatch.request import Request
from jaxconv.numerics import arithmetic, placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.layout import Layout
from jaxconv.xla import storage

# For each set of mapped arrays, the axis of a convolution that holds the mapped one. The result
# is always mapped.
_AXES = {
    frozenset("xy"): "batch",
    frozenset("wy"): "out",
    frozenset("xw"): "in",
    frozenset("xwy"): "group",
}
_LIKE = {"history": "x", "residual": "y"}


@dataclasses.dataclass(frozen=True)
class Merge:
    """A convolution whose batch, channels or groups hold `size` items of a `vmap`.

    Items are outermost, except that "in" and "out" channels stay inside their groups.
    """

    spec: ConvSpec
    axis: str
    size: int

    @classmethod
    def of(cls, spec: ConvSpec, mapped: set[str], size: int) -> "Merge":
        """Returns the merge for a call in which these of "x", "w" and "y" are mapped."""
        return cls(spec, _AXES[frozenset(mapped)], size)

    @property
    def merged(self) -> ConvSpec:
        geometry = self.spec.geometry
        fields = {
            "batch": ["batch"],
            "in": ["in_channels"],
            "out": ["out_channels"],
            "group": ["in_channels", "out_channels", "groups"],
        }[self.axis]
        larger = {field: self.size * getattr(geometry, field) for field in fields}
        return self.spec.replace(geometry=geometry.replace(**larger))

    def _place(self, name: str) -> tuple[int, int] | None:
        """Returns the array's axis that holds the items, and how many groups come before them."""
        spec, name = self.spec, _LIKE.get(name, name)
        if self.axis == "batch":
            return (0, 1) if name in ("x", "y") else None
        groups = 1 if self.axis == "group" else spec.geometry.groups
        if name == "w":
            *_, per_group, whole = spec.weight_layout.weight_axes(spec.geometry.rank + 2)
            is_swapped = spec.is_transposed and spec.weight_layout is Layout.CHANNELS_FIRST
            return (
                (per_group, 1) if self.axis == ("out" if is_swapped else "in") else (whole, groups)
            )
        if self.axis == ("out" if name == "x" else "in"):
            return None
        return 0 if name in ("bias", "frequency") else spec.channel_axis, groups

    def join(self, name: str, array: jax.Array, dim: int | None) -> jax.Array:
        """Returns an operand of the merged call. It copies a shared one that needs items."""
        if (place := self._place(name)) is None:
            return array
        axis, groups = place

        def move(array: jax.Array) -> jax.Array:
            array = batching.bdim_at_front(array, dim, self.size)
            if axis == 0 and groups == 1:
                return lax.collapse(array, 0, 2)
            _, *shape = array.shape
            split = array.reshape(self.size, *_by_group(shape, axis, groups))
            return lax.collapse(jnp.moveaxis(split, 0, axis + 1), axis, axis + 3)

        return storage.moved(move, array, self.spec.numerics)

    def split(self, name: str, array: jax.Array) -> jax.Array:
        """Returns a result of the merged call, with its items along a new first axis."""
        place, shape = self._place(name), self.spec.type_of(name)[0]
        assert place is not None
        axis, groups = place

        def move(array: jax.Array) -> jax.Array:
            if axis or groups > 1:
                split = _by_group(list(shape), axis, groups)
                split.insert(axis + 1, self.size)
                array = jnp.moveaxis(array.reshape(split), axis + 1, 0)
            return array.reshape(self.size, *shape)

        return storage.moved(move, array, self.spec.numerics)


def _by_group(shape: list[int], axis: int, groups: int) -> list[int]:
    return [*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]]


def can_merge(
    merge: Merge, request: Request, names: tuple[str, ...], arrays: Arrays, dims: BatchDims
) -> bool:
    """Returns whether the implementation takes a merge, and no split axis would be interleaved."""
    if merge.axis == "group" and not request.takes_groups:
        return False
    entries = [placement.entries(jax.typeof(array)) for array in arrays]
    if merge.axis != "batch":
        return merge.size != 0 and not any(map(any, entries))
    return not any(
        _LIKE.get(name, name) in ("x", "y") and split[dim == 0]
        for name, split, dim in zip(names, entries, dims, strict=True)
    )


def by_loop(primitive: Primitive, arrays: Arrays, dims: BatchDims, params: dict[str, Any]) -> Any:
    """Returns the primitive's results for each item in turn, along a new first axis."""
    # Widened outside the loop, a shared array has its items' gradients added in float32.
    shared = {
        i: arithmetic.convert(array, "float32")
        for i, (array, dim) in enumerate(zip(arrays, dims, strict=True))
        if dim is None and array.dtype.name in formats.HALF_DTYPES
    }

    def one(slices: dict[int, jax.Array]) -> jax.Array:
        own = slices | {
            i: arithmetic.convert(wide, arrays[i].dtype.name) for i, wide in shared.items()
        }
        return primitive.bind(*(own.get(i, array) for i, array in enumerate(arrays)), **params)

    stacked = {i: jnp.moveaxis(arrays[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    types = list(map(jax.typeof, stacked.values()))
    mesh, entry = placement.mesh_of(*types), placement.entries(types[0])[0]

    def split_first(entry: placement.Entry, array: jax.Array) -> jax.Array:
        return placement.resharded(array, [entry, *placement.entries(jax.typeof(array))[1:]], mesh)

    results = lax.map(one, jax.tree.map(functools.partial(split_first, None), stacked))
    return jax.tree.map(functools.partial(split_first, entry), results)


def mapped_first(results: Any) -> tuple[Any, Any]:
    """Returns what a batching rule does, for results whose first axis is mapped."""
    return results, jax.tree.map(lambda _: 0, results)
