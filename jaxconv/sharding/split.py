"""`Split`: how a call's axes are divided between the devices of a mesh."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.sharding.signature import Labels, Signature
from jaxconv.spec.summation import Across
from jaxconv.xla import storage

type Arrays = Sequence[jax.Array]
type MeshAxes = tuple[str, ...]
type SpecEntry = str | MeshAxes | None  # One axis's part of a `PartitionSpec`.
type OnShard = Callable[[Arrays, Split], Arrays]

_CHANNELS = ("in", "out", "group")


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that split each labelled axis of a `Signature`.

    Shards have one size. If that does not divide an axis, the last ones end in filler values.

    Attributes:
      axes: For each label that is split, its mesh axes, outermost first.
      mesh_shape: The size of each axis of the mesh, in its order.
    """

    axes: Mapping[str, MeshAxes]
    mesh_shape: Mapping[str, int]

    def count(self, label: str | None) -> int:
        return math.prod(self.mesh_shape[axis] for axis in self.axes.get(label or "", ()))

    def size(self, label: str | None, whole: int) -> int:
        return -(-whole // self.count(label))

    def shape(self, labels: Labels, whole: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.size, labels, whole))

    def check_even(self, labels: Labels, whole: Sequence[int]) -> None:
        """Raises if a result's shards would be uneven, which only automatic mesh axes allow."""
        for axis, (label, size) in enumerate(zip(labels, whole, strict=True)):
            if label and size % (count := self.count(label)) != 0:
                raise ValueError(
                    f"The whole result has shape {tuple(whole)}, and the {count} devices of the "
                    f"mesh axes {self.axes[label]} cannot share its axis {axis} evenly. Pass a "
                    f"padding that leaves a multiple of {count}, or do not split that axis, or use "
                    "jit with automatic mesh axes."
                )

    def spec(self, labels: Labels) -> jax.P:
        return jax.P(*(self.axes.get(label or "") for label in labels))

    def index(self, label: str | None) -> jax.Array | np.int32:
        """Returns the index of this device's shard."""
        return lax.axis_index(self.axes[label]) if label and label in self.axes else np.int32(0)

    def own_entry(self, label: str, table: np.ndarray) -> jax.Array:
        """Returns this device's entry of a table that has one for each shard."""
        return lax.dynamic_index_in_dim(table.astype(np.int32), self.index(label), keepdims=False)

    def send(self, array: jax.Array, label: str, pairs: Iterable[tuple[int, int]]) -> jax.Array:
        """Moves an array from the first shard of each pair to the second."""
        names = self.axes[label]
        in_order = tuple(name for name in self.mesh_shape if name in names)  # As ppermute needs.
        places = np.arange(self.count(label)).reshape([self.mesh_shape[a] for a in in_order])
        place = places.transpose([in_order.index(name) for name in names]).ravel().tolist()
        return lax.ppermute(array, in_order, [(place[a], place[b]) for a, b in pairs])

    def across(self, sizes: Mapping[str, int]) -> Across:
        """Returns which devices add up a sum over these labels, given their unsplit sizes."""
        split = {label: size for label, size in sizes.items() if label in self.axes}
        return Across(
            tuple(axis for label in split for axis in self.axes[label]),
            math.prod(map(self.count, split)),
            tuple(
                (a, self.axes[a], size) for a, size in split.items() if size % self.count(a) != 0
            ),
        )

    def without_filler(self, array: jax.Array, labels: Labels, whole: Sequence[int]) -> jax.Array:
        """Returns the shard with its filler values set to zero."""
        for axis, (label, size) in enumerate(zip(labels, whole, strict=True)):
            if size % self.count(label) != 0:
                place = lax.broadcasted_iota(np.int32, array.shape, axis)
                is_real = place < size - self.index(label) * array.shape[axis]
                array = storage.read(lambda a, mask: jnp.where(mask, a, 0), array, is_real)
        return array


def choose(
    signature: Signature,
    placed: Iterable[tuple[Labels, Sequence[SpecEntry]]],
    mesh_shape: Mapping[str, int],
) -> Split:
    """Returns the split that suits arrays with these labels and `PartitionSpec` entries.

    A mesh axis can split only one label. Batch and spatial axes have priority, so that weights are
    gathered rather than activations. The weights' channels come next.
    """
    claims = [
        ((label in _CHANNELS, label in _CHANNELS and "item" in labels), label, entry)
        for labels, entries in placed
        for label, entry in zip(labels, entries, strict=True)
        if label and entry
    ]
    axes: dict[str, MeshAxes] = {}
    for _, label, entry in sorted(claims, key=lambda claim: claim[0]):
        taken = set().union(*axes.values())
        free = tuple(a for a in (entry if isinstance(entry, tuple) else (entry,)) if a not in taken)
        fits = label != "group" or signature.groups % math.prod(mesh_shape[a] for a in free) == 0
        if free and fits and label not in axes:
            axes[label] = free
    return Split(axes, mesh_shape)
