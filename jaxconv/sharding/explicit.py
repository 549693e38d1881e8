"""Explicit and manual mesh axes, which JAX shows in the types of a primitive's arrays."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jaxconv.numerics import placement
from jaxconv.sharding.signature import Signature
from jaxconv.sharding.split import Arrays, OnShard, SpecEntry, Split, choose

type Hint = Sequence[tuple[str, SpecEntry]]  # How to split the labels that only the result has.


def split_of(signature: Signature, types: Sequence[ShapedArray], hint: Hint = ()) -> Split:
    """Returns the split that follows from the operands' types."""
    placed = [*zip(signature.operands, map(placement.entries, types), strict=True)]
    placed += [((label,), [entry]) for label, entry in hint]
    return choose(signature, placed, placement.mesh_of(*types).shape)


def aligned(signature: Signature, arrays: Arrays, split: Split) -> list[jax.Array]:
    """Returns the operands, resharded to match the split."""
    mesh = placement.mesh_of(*map(jax.typeof, arrays))
    pairs = zip(arrays, signature.operands, strict=True)
    return [placement.resharded(array, list(split.spec(labels)), mesh) for array, labels in pairs]


def result_types(
    signature: Signature,
    types: Sequence[ShapedArray],
    results: Sequence[tuple[Sequence[int], DTypeLike]],
    hint: Hint = (),
    summed_over: Sequence[str] = (),
) -> list[ShapedArray]:
    """Returns sharded types for results of these shapes and dtypes, given the operands' types."""
    split, mesh = split_of(signature, types, hint), placement.mesh_of(*types)
    manual = jax.sharding.ManualAxisType(varying=placement.varying(*types) - set(summed_over))
    made = []
    for labels, (shape, dtype) in zip(signature.results, results, strict=True):
        split.check_even(labels, shape)
        sharding = jax.NamedSharding(mesh, split.spec(labels))
        fields = {"shape": tuple(shape), "dtype": jnp.dtype(dtype), "sharding": sharding}
        made.append(types[0].update(**fields, weak_type=False, manual_axis_type=manual))
    return made


def run(on_shard: OnShard, signature: Signature, arrays: Arrays, split: Split) -> list[jax.Array]:
    """Runs `on_shard` on each device's shards, under `shard_map`."""
    mesh = placement.mesh_of(*map(jax.typeof, arrays))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda shards: list(on_shard(shards, split)),
            in_specs=(list(map(split.spec, signature.operands)),),
            out_specs=list(map(split.spec, signature.results)),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(aligned(signature, arrays, split))


def left_to_xla(
    function: Callable[..., Arrays], signature: Signature, arrays: Arrays, split: Split
) -> Arrays:
    """Runs a function of whole arrays, with any explicit mesh axes made automatic."""
    mesh = placement.mesh_of(*map(jax.typeof, arrays))
    if not mesh.explicit_axes:
        return function(*arrays)
    wanted = [jax.NamedSharding(mesh, split.spec(labels)) for labels in signature.results]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *each: list(function(*each)), axes=mesh.explicit_axes, out_sharding=wanted
        )(*arrays)
