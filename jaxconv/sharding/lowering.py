"""The lowering rule of a primitive, for one device or for many."""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from jaxconv.numerics import placement
from jaxconv.sharding import automatic, explicit
from jaxconv.sharding.signature import Signature
from jaxconv.sharding.split import Split
from jaxconv.spec.target import EXPORTED


class Sharded(NamedTuple):
    """How one call of a primitive is split.

    Attributes:
      on_shard: One of `shards`, with its keywords given. Its `run` gets those that it changes.
      hint: As for `explicit.split_of`.
    """

    signature: Signature
    on_shard: Callable[..., Sequence[jax.Array]]
    hint: Sequence[tuple[str, Any]] = ()


def rule(
    compute: Callable[..., Sequence[jax.Array]],
    sharded: Callable[..., Sharded],
    check: Callable[..., Any],
    prepare: Callable[[dict[str, Any], str | None], dict[str, Any]],
) -> Any:
    """The functions take the primitive's parameters. `compute` takes its arrays too.

    `prepare` first returns them as the others get them, given why the program must be portable.
    """

    def lower(context: Any, *values: Any, **params: Any) -> Any:
        params = prepare(params, _why_portable(context))
        check(**params)  # Now, because XLA would wrap what its callback raises.
        signature, shard, hint = sharded(**params)
        whole = functools.partial(compute, **params)

        def on_shard(arrays: Sequence[jax.Array], split: Split) -> Sequence[jax.Array]:
            return shard(whole, arrays, split) if split.axes else whole(*arrays)

        def run(*arrays: jax.Array) -> Sequence[jax.Array]:
            if devices > 1:
                identity = f"{_release()} {context.primitive} {params}"
                outputs = context.avals_out
                return automatic.run(on_shard, signature, arrays, outputs, devices, identity)
            if not mesh.explicit_axes:
                return whole(*arrays)
            return explicit.run(on_shard, signature, arrays, split)

        mesh = placement.mesh_of(*context.avals_in)
        split = explicit.split_of(signature, context.avals_in, hint)
        devices = _automatic_devices(context, mesh)
        # Loops start from constants, which JAX would refuse to mix with values that vary.
        invariant = jax.sharding.ManualAxisType()
        types = [each.update(manual_axis_type=invariant) for each in context.avals_in]
        inner = (automatic.with_devices(context) if devices > 1 else context).replace(
            avals_in=types
        )
        results = mlir.lower_fun(run, multiple_results=True)(inner, *values)
        context.set_tokens_out(inner.tokens_out)
        return results

    return lower


@functools.cache
def _release() -> str:
    return importlib.import_module("jaxconv").__version__


def _why_portable(context: Any) -> str | None:
    """Returns why a program may be run by a process that never lowered its calls, if it may."""
    if context.module_context.lowering_parameters.for_export:
        return EXPORTED
    # The partitioner's callback makes the kernels, and its address usually keeps the cache out.
    settings = ("jax_compilation_cache_dir", "jax_remove_custom_partitioning_ptr_from_cache_key")
    is_cached = all(getattr(jax.config, name) for name in settings)
    if is_cached and _automatic_devices(context, placement.mesh_of(*context.avals_in)) > 1:
        return (
            "the persistent cache would load this automatically sharded call without making them; "
            "use explicit mesh axes or shard_map"
        )
    return None


def _automatic_devices(context: Any, mesh: Any) -> int:
    """How many devices XLA's partitioner has, or 1 where it cannot call back or has no say."""
    module = context.module_context
    can_call_back = not (
        module.lowering_parameters.for_export
        or context.tokens_in.effects()  # An interpreted kernel.
        or not getattr(jax.config, "jax_use_shardy_partitioner", True)
    )
    has_say = mesh.empty or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return getattr(module.axis_context, "num_devices", 1) if can_call_back and has_say else 1
