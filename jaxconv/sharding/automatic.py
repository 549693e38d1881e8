"""Automatic mesh axes: XLA's partitioner decides how arrays are split, and then calls back."""

import hashlib
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning

from jaxconv import jax_internals
from jaxconv.numerics import placement
from jaxconv.sharding.signature import Labels, Signature
from jaxconv.sharding.split import Arrays, MeshAxes, OnShard, choose

type _Shapes = Sequence[jax.ShapeDtypeStruct]

_NO_MESH = jax.sharding.AbstractMesh((), ())


def _coordinates(array: jax.ShapeDtypeStruct, devices: int) -> np.ndarray:
    """Returns, for each device, the index of its shard along each axis of the array."""
    found = np.zeros((devices, array.ndim), int)
    if tiles := jax_internals.device_tiles(array):
        grid, owners = tiles
        found[list(owners)] = np.stack(np.unravel_index(range(devices), grid), 1)[:, : array.ndim]
    return found


def _mesh_for(coordinates: np.ndarray) -> tuple[dict[str, int], list[MeshAxes]]:
    """Returns a mesh shape that gives these coordinates, and the mesh axes of each column.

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

    def mappings(arrays: Sequence[Labels]) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(*(names.setdefault(a, next(fresh)) if a else next(fresh) for a in labels))
            for labels in arrays
        )

    # The last operand is the digest.
    return SdyShardingRule(mappings([*signature.operands, (None,)]), mappings(signature.results))


def run(
    on_shard: OnShard,
    signature: Signature,
    arrays: Arrays,
    results: Sequence[jax.core.ShapedArray],
    devices: int,
    identity: str,
) -> list[jax.Array]:
    """Runs `on_shard` on XLA's choice of shards. `identity` must differ between computations."""
    x64 = jax.config.jax_enable_x64

    def partition(_: object, operands: _Shapes, outputs: _Shapes) -> tuple[object, ...]:
        placed = [*operands[:-1], *outputs]
        shape, columns = _mesh_for(np.hstack([_coordinates(each, devices) for each in placed]))
        entries = iter(columns)
        claims = [
            (labels, [next(entries) for _ in labels])
            for labels in (*signature.operands, *signature.results)
        ]
        split = choose(signature, claims, shape)
        mesh = jax.sharding.AbstractMesh(tuple(shape.values()), tuple(shape))

        def shardings(arrays: Sequence[Labels]) -> tuple[jax.NamedSharding, ...]:
            return tuple(jax.NamedSharding(mesh, split.spec(each)) for each in arrays)

        def on_device(*shards: jax.Array) -> tuple[jax.Array, ...]:
            # XLA calls this while it compiles, perhaps under the caller's `set_mesh`.
            with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(_NO_MESH):
                return tuple(on_shard(shards[:-1], split))

        return mesh, on_device, shardings(signature.results), shardings([*signature.operands, ()])

    # With several devices, only the types of what this returns are read.
    call = custom_partitioning(lambda *_: tuple(jnp.empty(r.shape, r.dtype) for r in results))
    call.def_partition(partition, sharding_rule=_rule(signature), decode_shardings=False)
    # The module holds only the callback's address, so the compilation cache needs a digest.
    digest = np.frombuffer(hashlib.sha256(identity.encode()).digest(), np.uint32)
    return list(map(placement.like, call(*arrays, jnp.asarray(digest)), results))
