"""The derivative of `rms_norm`, as a primitive whose transpose can be a kernel.

Its arguments are x and gamma, and then their tangents, or with `backward` the result's cotangent.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS
from jaxconv.dispatch.request import Request
from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import NATIVE
from jaxconv.ops import primitive
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.xla import norm


def _straight_through(*operands: jax.Array, spec: RmsNormSpec) -> jax.Array:
    x, gamma = (NATIVE.convert_tangent(each, spec.epilogue_dtype) for each in operands)
    return NATIVE.convert_tangent(norm.unrounded(x, gamma, spec), spec.out_dtype)


def tangent(primals: Any, tangents: Any, spec: RmsNormSpec, request: Request) -> jax.Array:
    if not request.has_norm_backward:
        # Keeping x costs less than keeping several wide arrays made from it.
        value = jax.checkpoint(functools.partial(_straight_through, spec=spec))
        return primitive.jvp_of(value, primals, tangents)[1]
    axes = placement.varying(*map(jax.typeof, primals))
    given = (placement.varied(a, axes) for a in (*primals, *map(ad.instantiate_zeros, tangents)))
    return derivative_p.bind(*given, backward=False, spec=spec, request=request)[0]


def _in_jax(*arrays: jax.Array, backward: bool, spec: RmsNormSpec) -> list[jax.Array]:
    value = functools.partial(_straight_through, spec=spec)
    if backward:
        return list(jax.vjp(value, *arrays[:2])[1](arrays[2]))
    return [jax.jvp(value, arrays[:2], arrays[2:])[1]]


def _compute(
    *arrays: jax.Array, backward: bool, spec: RmsNormSpec, request: Request, platform: str
) -> list[jax.Array]:
    if not backward:
        return _in_jax(*arrays, backward=False, spec=spec)
    name, target = request.resolve(NORM_IMPLEMENTATIONS, spec, platform)
    run: Any = NORM_IMPLEMENTATIONS[name].backward
    return run(*arrays, spec, target) if spec.rows else list(map(jnp.zeros_like, arrays[:2]))


def _signature(backward: bool, spec: RmsNormSpec) -> signature.Signature:
    return signature.of_norm(spec, *(("xgx", "xg") if backward else ("xgxg", "x")))


def _sharded(backward: bool, spec: RmsNormSpec, request: Request) -> Sharded:
    on_shard = functools.partial(shards.norm, spec=spec, backward=backward)
    return Sharded(_signature(backward, spec), on_shard)


derivative_p = primitive.define(
    "jaxconv_rms_norm_derivative", _compute, _sharded, multiple_results=True
)


@derivative_p.def_effectful_abstract_eval
def _abstract_eval(*types: Any, backward: bool, spec: RmsNormSpec, request: Request) -> Any:
    cotangents = [(each.shape, each.dtype) for each in types[:2]]
    results = cotangents if backward else [(spec.out_shape, spec.out_dtype)]
    effects = request.effects if backward else frozenset()
    return explicit.result_types(_signature(backward, spec), types, results), effects


def _jvp(primals: Any, tangents: Any, *, request: Request, **params: Any) -> Any:
    higher = primitive.jvp_of(functools.partial(_in_jax, **params), primals, tangents)[1]
    return derivative_p.bind(*primals, request=request, **params), higher


def _transpose(cotangents: Sequence[Any], *arrays: Any, backward: bool, **params: Any) -> list[Any]:
    given = map(ad.instantiate_zeros, cotangents)
    results = derivative_p.bind(*arrays[:2], *given, backward=not backward, **params)
    pairs = zip(arrays[2:], results, strict=True)
    return [None, None, *(each if ad.is_undefined_primal(a) else None for a, each in pairs)]


def _batch(arrays: Any, dims: Any, **params: Any) -> Any:
    return primitive.batch_by_loop(derivative_p, arrays, dims, params)


ad.primitive_jvps[derivative_p] = _jvp
ad.primitive_transposes[derivative_p] = _transpose
batching.primitive_batchers[derivative_p] = _batch
