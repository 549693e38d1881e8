"""The derivative of `rms_norm`, as a primitive whose transpose can be a kernel.

Its arguments are x and gamma, and then their tangents, or with `backward` the result's cotangent.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS
from jaxconv.dispatch.request import Request
from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.xla import norm


def tangent(primals: Arrays, tangents: Arrays, spec: RmsNormSpec, request: Request) -> jax.Array:
    if not request.has_norm_backward:
        # Keeping x costs less than keeping several wide arrays made from it.
        value = jax.checkpoint(functools.partial(norm.straight_through, spec=spec))
        return primitive.jvp_of(value, primals, tangents)[1]
    axes = placement.varying(*map(jax.typeof, primals))
    given = (placement.varied(a, axes) for a in (*primals, *map(ad.instantiate_zeros, tangents)))
    return derivative_p.bind(*given, backward=False, spec=spec, request=request)[0]


def _compute(
    *arrays: jax.Array, backward: bool, spec: RmsNormSpec, request: Request, platform: str
) -> list[jax.Array]:
    if not backward:
        return norm.derivative(*arrays, backward=False, spec=spec)
    name, target = request.resolve(NORM_IMPLEMENTATIONS, spec, platform)
    run = NORM_IMPLEMENTATIONS[name].backward
    assert run is not None
    return run(*arrays, spec, target) if spec.rows else list(map(jnp.zeros_like, arrays[:2]))


def _signature(backward: bool, spec: RmsNormSpec) -> signature.Signature:
    return signature.of_norm(spec, *(("xgx", "xg") if backward else ("xgxg", "x")))


def _sharded(backward: bool, spec: RmsNormSpec, request: Request) -> Sharded:
    on_shard = functools.partial(shards.norm, spec=spec, backward=backward)
    return Sharded(_signature(backward, spec), on_shard)


def _abstract_eval(
    *types: ShapedArray, backward: bool, spec: RmsNormSpec, request: Request
) -> primitive.Typed:
    cotangents = [(each.shape, each.dtype) for each in types[:2]]
    results = cotangents if backward else [(spec.out_shape, spec.out_dtype)]
    effects = request.effects if backward else frozenset()
    return explicit.result_types(_signature(backward, spec), types, results), effects


def _jvp(
    primals: Arrays, tangents: Arrays, *, request: Request, **params: Any
) -> primitive.WithTangents:
    higher = primitive.jvp_of(functools.partial(norm.derivative, **params), primals, tangents)[1]
    return derivative_p.bind(*primals, request=request, **params), higher


def _transpose(cotangents: Arrays, *arrays: object, backward: bool, **params: Any) -> list[object]:
    given = map(ad.instantiate_zeros, cotangents)
    results = derivative_p.bind(*arrays[:2], *given, backward=not backward, **params)
    pairs = zip(arrays[2:], results, strict=True)
    return [None, None, *(each if ad.is_undefined_primal(a) else None for a, each in pairs)]


def _batch(arrays: Arrays, dims: BatchDims, **params: Any) -> primitive.Batched:
    return primitive.batch_by_loop(derivative_p, arrays, dims, params)


derivative_p = primitive.define(
    "jaxconv_rms_norm_derivative",
    _compute,
    _sharded,
    _abstract_eval,
    _jvp,
    _batch,
    multiple_results=True,
)
ad.primitive_transposes[derivative_p] = _transpose
