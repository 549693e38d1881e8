"""What jaxconv's primitives share: lowering by platform, eager execution and checks for NaN."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv import jax_internals
from jaxconv.dispatch.request import Request
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.sharding import explicit, lowering
from jaxconv.sharding.lowering import Sharded
from jaxconv.sharding.signature import Signature
from jaxconv.xla import hardware

# What JAX's rules return, for a primitive with one result or several.
type Results = jax.Array | Arrays
type WithTangents = tuple[Results, Results]
type Batched = tuple[Results, int | Sequence[int]]
type Typed = tuple[ShapedArray | Sequence[ShapedArray], frozenset[object]]  # With the effects.


def _with_reason(params: dict[str, Any], why_portable: str | None) -> dict[str, Any]:
    """Returns the parameters, with a request whose `why_portable` is filled in."""
    request = params.get("request", Request())
    return params | {"request": dataclasses.replace(request, why_portable=why_portable)}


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
    ad.primitive_jvps[primitive] = with_standard_promotion(jvp)
    batching.primitive_batchers[primitive] = with_standard_promotion(batch)

    def opaque(*arrays: jax.Array, **params: Any) -> Arrays:
        if hardware.follows_lax(params["spec"].numerics, params["platform"]):
            results = compute(*arrays, **params)
            return results if isinstance(results, Sequence) else [results]
        # Without barriers XLA would skip a caller's rounding of an input, or ours of the output,
        # wherever the next operation widens the value again.
        results = compute(*lax.optimization_barrier(arrays), **params)
        return lax.optimization_barrier(results if multiple_results else [results])

    for platform in ("cpu", *hardware.ACCELERATORS, None):
        here = {"platform": platform or "another platform"}
        run, refuse = functools.partial(opaque, **here), functools.partial(check, **here)
        rule = lowering.rule(run, sharded, refuse, _with_reason)
        mlir.register_lowering(primitive, with_standard_promotion(rule), platform)
    compile_when_eager(primitive)
    jax_internals.check_for_nan(primitive)
    return primitive


def with_standard_promotion[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Returns a function that promotes types and ranks by JAX's defaults, not the caller's."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return wrapped


def compile_when_eager(primitive: Primitive) -> None:
    @functools.lru_cache(maxsize=1024)
    def compiled(**params: object) -> Callable[..., jax.Array]:
        return jax.jit(functools.partial(primitive.bind, **params))

    @primitive.def_impl
    def _(*arrays: jax.Array, **params: object) -> jax.Array:
        with jax.disable_jit(False):
            return compiled(**params)(*arrays)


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
