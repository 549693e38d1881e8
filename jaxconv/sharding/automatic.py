"""Automatic mesh axes: XLA's partitioner decides how arrays are split, and then calls back."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning

from jaxconv.numerics import placement
from jaxconv.sharding.signature import Signature
from jaxconv.sharding.split import MeshAxes, Split, choose

_NO_MESH = jax.sharding.AbstractMesh((), ())


def with_devices(context: Any) -> Any:
    """A lowering's context, with the devices that `custom_partitioning` asks for.

    It only counts them. To have JAX pass the real ones would bar every caller from lowering for an
    abstract mesh, and from using two meshes in one program.
    """
    module = context.module_context
    stand_ins = (jax.local_devices()[0],) * module.axis_context.num_devices
    axes = dataclasses.replace(module.axis_context, device_assignment=stand_ins, abstract_mesh=None)
    return context.replace(module_context=module.replace(axis_context=axes))


def _coordinates(array: Any, devices: int) -> np.ndarray:
    """For each device, which of the array's shards it has along each axis."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    found = np.zeros((devices, array.ndim), int)
    if sharding.is_tiled():
        tiles = np.unravel_index(np.arange(devices), sharding.tile_assignment_dimensions())
        found[list(sharding.tile_assignment_devices())] = np.stack(tiles, 1)[:, : array.ndim]
    return found


def _mesh_for(coordinates: np.ndarray) -> tuple[dict[str, int], list[MeshAxes]]:
    """The shape of a mesh that explains a table of coordinates, and the axes of each column.

    A device's number has a digit for each mesh axis, and a coordinate is made of some of them.
    """
    sizes, weights, stride = {}, {}, 1
    while (left := len(coordinates) // stride) > 1:
        step, walked = coordinates[stride], coordinates[::stride]
        straight = np.append((walked == np.arange(left)[:, None] * step).all(1), False).argmin()
        name = f"devices {stride} apart"
        sizes[name] = next((n for n in range(straight, 1, -1) if left % n == 0), left)
        weights[name], stride = step, stride * sizes[name]
    columns = [
        tuple(name for _, name in sorted((-w[i], name) for name, w in weights.items() if w[i]))
        for i in range(coordinates.shape[1])
    ]
    return dict(reversed(sizes.items())), columns


def _rule(signature: Signature) -> SdyShardingRule:
    names: dict[str, str] = {}
    fresh = (f"f{number}" for number in itertools.count())

    def mappings(arrays: Any) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(*(names.setdefault(a, next(fresh)) if a else next(fresh) for a in labels))
            for labels in arrays
        )

    # The last operand is the digest.
    return SdyShardingRule(mappings([*signature.operands, (None,)]), mappings(signature.results))


def run(
    on_shard: Callable[[Sequence[jax.Array], Split], Sequence[jax.Array]],
    signature: Signature,
    arrays: Sequence[jax.Array],
    results: Sequence[Any],
    devices: int,
    identity: str,
) -> list[jax.Array]:
    """`identity` tells this call from any that computes something else from the same shapes."""
    x64 = jax.config.jax_enable_x64

    def partition(_: Any, operands: Any, outputs: Any) -> Any:
        placed = [*operands[:-1], *outputs]
        shape, columns = _mesh_for(np.hstack([_coordinates(each, devices) for each in placed]))
        entries = iter(columns)
        claims = [
            (labels, [next(entries) for _ in labels])
            for labels in (*signature.operands, *signature.results)
        ]
        split = choose(signature, claims, shape)
        mesh = jax.sharding.AbstractMesh(tuple(shape.values()), tuple(shape))

        def shardings(arrays: Any) -> tuple[Any, ...]:
            return tuple(jax.NamedSharding(mesh, jax.P(*split.entries(each))) for each in arrays)

        def on_device(*shards: jax.Array) -> tuple[jax.Array, ...]:
            # XLA calls this while it compiles, perhaps under the caller's `set_mesh`.
            with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(_NO_MESH):
                return tuple(on_shard(shards[:-1], split))

        return mesh, on_device, shardings(signature.results), shardings([*signature.operands, ()])

    # With several devices, only the types of what this returns are read.
    call = custom_partitioning(lambda *_: tuple(jnp.empty(r.shape, r.dtype) for r in results))
    call.def_partition(partition, sharding_rule=_rule(signature), decode_shardings=False)
    # The module holds only the callback's address, so a compilation cache could mix calls up.
    digest = np.frombuffer(hashlib.sha256(identity.encode()).digest(), np.uint32)
    return list(map(placement.like, call(*arrays, jnp.asarray(digest)), results))
