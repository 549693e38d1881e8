"""The lowering rule of a primitive, for one device or for many."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from jaxconv import jax_internals
from jaxconv.numerics import placement
from jaxconv.sharding import automatic, explicit
from jaxconv.sharding.signature import Signature
from jaxconv.sharding.split import Arrays, Split
from jaxconv.spec.target import EXPORTED


class Sharded(NamedTuple):
    """How one call of a primitive is split.

    `on_shard` is a function of `shards`, or None to leave plain JAX code to XLA's partitioner.
    """

    signature: Signature
    on_shard: Callable[..., Arrays] | None
    hint: explicit.Hint = ()


def rule(
    compute: Callable[..., Arrays],
    sharded: Callable[..., Sharded],
    check: Callable[..., object],
    prepare: Callable[[dict[str, Any], str | None], dict[str, Any]],
) -> Callable[..., Sequence[mlir.Value]]:
    """Returns a lowering rule. Its functions take the parameters, and `compute` the arrays too.

    `prepare` first rewrites the parameters, given why the program must be portable, if it must.
    """

    def lower(context: Any, *values: mlir.Value, **params: Any) -> Any:
        params = prepare(params, _why_portable(context))
        check(**params)  # Now, because XLA would wrap what its callback raises.
        signature, shard, hint = sharded(**params)
        if shard is None and _is_partitioned(context):
            params = prepare(params, "XLA's partitioner cannot split a kernel")
        whole = functools.partial(compute, **params)

        def on_shard(arrays: Arrays, split: Split) -> Arrays:
            return shard(whole, arrays, split) if shard and split.axes else whole(*arrays)

        def run(*arrays: jax.Array) -> Arrays:
            if shard is None:
                return explicit.left_to_xla(whole, signature, arrays, split)
            if devices > 1:
                version = importlib.import_module("jaxconv").__version__
                identity = f"{version} {context.primitive} {params}"
                outputs = context.avals_out
                return automatic.run(on_shard, signature, arrays, outputs, devices, identity)
            if not mesh.explicit_axes:
                return whole(*arrays)
            return explicit.run(on_shard, signature, arrays, split)

        mesh = placement.mesh_of(*context.avals_in)
        split = explicit.split_of(signature, context.avals_in, hint)
        devices = _automatic_devices(context) if shard else 1
        # Loops start from constants, which JAX would refuse to mix with values that vary.
        invariant = jax.sharding.ManualAxisType()
        types = [each.update(manual_axis_type=invariant) for each in context.avals_in]
        inner = context.replace(avals_in=types)
        if devices > 1:
            # `custom_partitioning` only counts the devices. Asking JAX for the real ones would stop
            # callers from lowering for an abstract mesh, or using two meshes in one program.
            inner = jax_internals.with_devices(inner, (jax.local_devices()[0],) * devices)
        results = mlir.lower_fun(run, multiple_results=True)(inner, *values)
        context.set_tokens_out(inner.tokens_out)
        return results

    return lower


def _is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    mesh = placement.mesh_of(*context.avals_in)
    return jax_internals.partitioned_devices(context) > 1 or bool(
        mesh.explicit_axes or mesh.auto_axes
    )


def _why_portable(context: mlir.LoweringRuleContext) -> str | None:
    """Returns why a program may be run by a process that never lowered its calls, if it may."""
    if jax_internals.is_exporting(context):
        return EXPORTED
    # The partitioner's callback makes the kernels, and its address usually prevents cache hits.
    settings = ("jax_compilation_cache_dir", "jax_remove_custom_partitioning_ptr_from_cache_key")
    is_cached = all(getattr(jax.config, name) for name in settings)
    if is_cached and _automatic_devices(context) > 1:
        return (
            "the persistent cache would load this automatically sharded call without making them; "
            "use explicit mesh axes or shard_map"
        )
    return None


def _automatic_devices(context: mlir.LoweringRuleContext) -> int:
    """Returns how many devices XLA's partitioner has, or 1 if it cannot call back or split."""
    mesh = placement.mesh_of(*context.avals_in)
    can_call_back = not (
        jax_internals.is_exporting(context)
        or jax_internals.has_ordered_effects(context)  # An interpreted kernel.
        or not getattr(jax.config, "jax_use_shardy_partitioner", True)
    )
    can_split = mesh.empty or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return jax_internals.partitioned_devices(context) if can_call_back and can_split else 1
