"""What an array's type says of a mesh: its explicit axes, and the manual ones that it varies on."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import lax


def mesh_of(*types: Any) -> Any:
    meshes = (each.sharding.mesh for each in types if not each.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def entries(array_type: Any) -> list[Any]:
    """For each axis, the explicit mesh axes that split it, as in a `PartitionSpec`."""
    given = array_type.sharding.spec.partitions
    return [*given, *[None] * (array_type.ndim - len(given))]


def varying(*types: Any) -> frozenset[Any]:
    return frozenset().union(*(each.mat.varying for each in types))


def varied(array: jax.Array, axes: Collection[Any]) -> jax.Array:
    """Transposed, it is a sum over the devices of the axes that it adds."""
    missing = set(axes) - jax.typeof(array).mat.varying
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def resharded(array: jax.Array, wanted: Sequence[Any], mesh: Any) -> jax.Array:
    if entries(jax.typeof(array)) == list(jax.P(*wanted).partitions):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P(*wanted)))


def like(array: jax.Array, model: Any) -> jax.Array:
    """The array, placed as the type `model` is."""
    mesh = mesh_of(model, jax.typeof(array))
    return varied(resharded(array, entries(model), mesh), varying(model))


def together(*arrays: jax.Array) -> list[jax.Array]:
    """Arrays of one shape, placed alike."""
    types = list(map(jax.typeof, arrays))
    split = max(types, key=lambda each: sum(map(bool, entries(each))))
    return [varied(like(array, split), varying(*types)) for array in arrays]


def explicit_sharding(model: Any) -> Any:
    """An `out_sharding` argument for an array like the type `model`."""
    return model.sharding if any(entries(model)) else None


def broadcast_like(array: jax.Array, model: Any, axes: Sequence[int]) -> jax.Array:
    """Transposed, each device sums its own part before anything is sent."""
    mesh = mesh_of(model, jax.typeof(array))
    array = resharded(array, [entries(model)[axis] for axis in axes], mesh)
    return lax.broadcast_in_dim(
        varied(array, varying(model)), model.shape, axes, out_sharding=explicit_sharding(model)
    )


def left_to_xla(function: Callable[..., jax.Array], wanted: Sequence[Any], *arrays: Any) -> Any:
    """Calls a function that only moves data, in ways that explicit axes have no rule for."""
    types = list(map(jax.typeof, arrays))
    if not any(any(entries(each)) for each in types):
        return function(*arrays)
    mesh = mesh_of(*types)
    with jax.sharding.use_abstract_mesh(mesh):
        sharding = jax.NamedSharding(mesh, jax.P(*wanted))
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
        return automatic(*arrays)
