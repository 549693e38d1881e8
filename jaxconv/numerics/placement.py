"""Reads and matches the sharding in an array's type: its explicit and varying manual mesh axes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh

from jaxconv import jax_internals

type Entry = str | tuple[str, ...] | None  # One entry of a `PartitionSpec`.


def mesh_of(*types: Any) -> AbstractMesh:
    meshes = (each.sharding.mesh for each in types if not each.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def entries(array_type: ShapedArray) -> list[Entry]:
    """Returns the explicit mesh axes that split each axis, as in a `PartitionSpec`."""
    given = array_type.sharding.spec.partitions
    return [*given, *[None] * (array_type.ndim - len(given))]


def varying(*types: ShapedArray) -> frozenset[str]:
    return frozenset().union(*map(jax_internals.varying_axes, types))


def varied(array: jax.Array, axes: Collection[str]) -> jax.Array:
    """Returns the array marked as varying over manual `axes`. Its transpose sums over them."""
    missing = set(axes) - varying(jax.typeof(array))
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def resharded(array: jax.Array, wanted: Sequence[Entry], mesh: AbstractMesh) -> jax.Array:
    if entries(jax.typeof(array)) == list(jax.P(*wanted).partitions):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P(*wanted)))


def like(array: jax.Array, model: ShapedArray) -> jax.Array:
    """Returns the array with the sharding and the varying axes of the type `model`."""
    mesh = mesh_of(model, jax.typeof(array))
    return varied(resharded(array, entries(model), mesh), varying(model))


def together(*arrays: jax.Array) -> list[jax.Array]:
    """Returns arrays of one shape, all with the same sharding and varying axes."""
    types = list(map(jax.typeof, arrays))
    split = max(types, key=lambda each: sum(map(bool, entries(each))))
    return [varied(like(array, split), varying(*types)) for array in arrays]


def explicit_sharding(model: ShapedArray) -> jax.NamedSharding | None:
    """Returns the `out_sharding` argument for an array like the type `model`."""
    return model.sharding if any(entries(model)) else None


def broadcast_like(array: jax.Array, model: ShapedArray, axes: Sequence[int]) -> jax.Array:
    """Returns the array broadcast to `model`. Its transpose sums on each device, then across."""
    mesh = mesh_of(model, jax.typeof(array))
    array = resharded(array, [entries(model)[axis] for axis in axes], mesh)
    return lax.broadcast_in_dim(
        varied(array, varying(model)), model.shape, axes, out_sharding=explicit_sharding(model)
    )


def left_to_xla(
    function: Callable[..., jax.Array], wanted: Sequence[Entry], *arrays: jax.Array
) -> jax.Array:
    """Returns `function(*arrays)` sharded as `wanted`, for moves with no explicit sharding rule."""
    types = list(map(jax.typeof, arrays))
    if not any(any(entries(each)) for each in types):
        return function(*arrays)
    mesh = mesh_of(*types)
    with jax.sharding.use_abstract_mesh(mesh):
        sharding = jax.NamedSharding(mesh, jax.P(*wanted))
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
        return automatic(*arrays)
