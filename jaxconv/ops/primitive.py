"""What jaxconv's primitives share: lowering by platform, eager execution and batching."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims, mapped_size
from jaxconv.sharding import explicit, lowering
from jaxconv.sharding.lowering import Sharded
from jaxconv.sharding.signature import Signature

# What JAX's rules return, for a primitive with one result or several.
type Results = jax.Array | Arrays
type WithTangents = tuple[Results, Results]
type Batched = tuple[Results, int | Sequence[int]]
type Typed = tuple[ShapedArray | Sequence[ShapedArray], frozenset[object]]  # With the effects.


def _with_reason(params: dict[str, Any], why_portable: str | None) -> dict[str, Any]:
    """Returns the parameters, with `why_portable` filled in if they have a request."""
    if "request" not in params:
        return params
    return params | {"request": dataclasses.replace(params["request"], why_portable=why_portable)}


def define(
    name: str,
    compute: Callable[..., Results],
    sharded: Callable[..., Sharded],
    abstract_eval: Callable[..., Typed],
    jvp: Callable[..., WithTangents],
    batch: Callable[..., Batched],
    *,
    check: Callable[..., object] = lambda **_: None,
    multiple_results: bool = False,
) -> Primitive:
    """Returns a primitive that becomes `compute(*arrays, platform=..., **params)` when lowered.

    Only then is the platform known, so one traced function can be lowered for any of them.
    `sharded(**params)` says how it runs on several devices, and `check(platform=..., **params)`
    may refuse the call before it is split.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_effectful_abstract_eval(abstract_eval)
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch

    def opaque(*arrays: jax.Array, **params: object) -> Arrays:
        # Without barriers XLA would skip a caller's rounding of an input, or ours of the output,
        # wherever the next operation widens the value again.
        results = compute(*lax.optimization_barrier(arrays), **params)
        return lax.optimization_barrier(results if multiple_results else [results])

    for platform in ("cpu", "cuda", None):
        here = {"platform": platform or "another platform"}
        run, refuse = functools.partial(opaque, **here), functools.partial(check, **here)
        mlir.register_lowering(
            primitive, lowering.rule(run, sharded, refuse, _with_reason), platform
        )

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: object) -> Callable[..., jax.Array]:
        return jax.jit(functools.partial(primitive.bind, **params))

    @primitive.def_impl
    def _(*arrays: jax.Array, **params: object) -> jax.Array:
        with jax.disable_jit(False):
            return compiled(**params)(*arrays)

    return primitive


def aligned(arrays: Arrays, signature: Signature) -> list[jax.Array]:
    """Returns the operands with consistent shardings, which their derivatives then share."""
    split = explicit.split_of(signature, list(map(jax.typeof, arrays)))
    return explicit.aligned(signature, arrays, split)


def jvp_of(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Returns `jax.jvp`'s result, where a tangent of None or a symbolic zero marks a constant."""
    varied = {i: each for i, each in enumerate(tangents) if not isinstance(each, ad.Zero | None)}

    def of_varied(values: dict[int, Any]) -> Any:
        return function(*(values.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_varied, ({i: primals[i] for i in varied},), (varied,))


def batch(
    primitive: Primitive,
    arrays: Arrays,
    dims: BatchDims,
    has_batch_axis: Sequence[bool],
    params: dict[str, Any],
) -> Batched:
    """Applies `vmap` as one larger batch if every mapped array has a batch axis, or else loops."""
    size = mapped_size(arrays, dims)
    mapped = [index for index, dim in enumerate(dims) if dim is not None]
    # Items that an explicit mesh axis splits cannot be interleaved with others.
    items_are_split = any(
        merges and placement.entries(jax.typeof(array))[dim == 0]
        for array, dim, merges in zip(arrays, dims, has_batch_axis, strict=True)
    )
    if all(has_batch_axis[index] for index in mapped) and not items_are_split:
        merged = [
            lax.collapse(batching.bdim_at_front(array, dim, size), 0, 2) if merges else array
            for array, dim, merges in zip(arrays, dims, has_batch_axis, strict=True)
        ]
        items = params["spec"].geometry.batch
        y = primitive.bind(*merged, **params | {"spec": params["spec"].with_batch(size * items)})
        return _mapped_first(jax.tree.map(lambda y: y.reshape(size, items, *y.shape[1:]), y))
    return batch_by_loop(primitive, arrays, dims, params)


def batch_by_loop(
    primitive: Primitive,
    arrays: Arrays,
    dims: BatchDims,
    params: dict[str, Any],
) -> Batched:
    def one(slices: dict[int, jax.Array]) -> jax.Array:
        return primitive.bind(*(slices.get(i, array) for i, array in enumerate(arrays)), **params)

    stacked = {i: jnp.moveaxis(arrays[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    types = list(map(jax.typeof, stacked.values()))
    mesh, entry = placement.mesh_of(*types), placement.entries(types[0])[0]

    def split_first(entry: placement.Entry, array: jax.Array) -> jax.Array:
        return placement.resharded(array, [entry, *placement.entries(jax.typeof(array))[1:]], mesh)

    results = lax.map(one, jax.tree.map(functools.partial(split_first, None), stacked))
    return _mapped_first(jax.tree.map(functools.partial(split_first, entry), results))


def _mapped_first(results: Results) -> Batched:
    return results, jax.tree.map(lambda _: 0, results)
