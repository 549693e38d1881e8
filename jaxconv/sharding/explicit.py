"""Explicit and manual mesh axes, which JAX shows in the types of a primitive's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv.numerics import placement
from jaxconv.sharding.signature import Labels, Signature
from jaxconv.sharding.split import Split, choose


def split_of(
    signature: Signature, types: Sequence[Any], hint: Sequence[tuple[str, Any]] = ()
) -> Split:
    """`hint` has labels and `PartitionSpec` entries, for labels that only the result has."""
    placed: list[tuple[Labels, Any]] = [
        *zip(signature.operands, map(placement.entries, types), strict=True),
        *(((label,), [entry]) for label, entry in hint),
    ]
    return choose(signature, placed, placement.mesh_of(*types).shape)


def aligned(signature: Signature, arrays: Sequence[jax.Array], split: Split) -> list[jax.Array]:
    """The operands, resharded as the call is split."""
    mesh = placement.mesh_of(*map(jax.typeof, arrays))
    pairs = zip(arrays, signature.operands, strict=True)
    return [placement.resharded(array, split.entries(labels), mesh) for array, labels in pairs]


def result_types(
    signature: Signature,
    types: Sequence[Any],
    results: Sequence[tuple[Sequence[int], Any]],
    hint: Sequence[tuple[str, Any]] = (),
    summed_over: Sequence[str] = (),
) -> list[Any]:
    """From the operands' types, and each result's shape and dtype."""
    split, mesh = split_of(signature, types, hint), placement.mesh_of(*types)
    manual = jax.sharding.ManualAxisType(varying=placement.varying(*types) - set(summed_over))
    made = []
    for labels, (shape, dtype) in zip(signature.results, results, strict=True):
        split.check_even(labels, shape)
        sharding = jax.NamedSharding(mesh, jax.P(*split.entries(labels)))
        made.append(
            types[0].update(
                shape=tuple(shape),
                dtype=jnp.dtype(dtype),
                weak_type=False,
                sharding=sharding,
                manual_axis_type=manual,
            )
        )
    return made


def run(
    on_shard: Callable[[Sequence[jax.Array], Split], Sequence[jax.Array]],
    signature: Signature,
    arrays: Sequence[jax.Array],
    split: Split,
) -> list[jax.Array]:
    mesh = placement.mesh_of(*map(jax.typeof, arrays))
    operands, results = (
        [jax.P(*split.entries(labels)) for labels in each]
        for each in (signature.operands, signature.results)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda shards: list(on_shard(shards, split)),
            in_specs=(operands,),
            out_specs=results,
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(aligned(signature, arrays, split))
