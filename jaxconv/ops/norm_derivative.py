"""The derivative of `rms_norm`, as a primitive whose transpose can be a kernel.

Its arguments are x and gamma, and then their tangents, or with `backward` the result's cotangent.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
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
from jaxconv.ops.rules import batching, transposition
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.layout import Layout
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.xla import norm


def tangent(primals: Arrays, tangents: Arrays, spec: RmsNormSpec, request: Request) -> jax.Array:
    if not request.has_norm_backward:
        # Keeping x costs less than keeping several wide arrays made from it.
        value = jax.checkpoint(functools.partial(norm.straight_through, spec=spec))
        return primitive.jvp_of(value, primals, tangents)[1]
    axes = placement.varying(*map(jax.typeof, primals))
    given = (placement.varied(a, axes) for a in (*primals, *map(ad.instantiate_zeros, tangents)))
    return derivative_p.bind(*given, backward=False, spec=spec, request=request.for_norm)[0]


def _compute(
    *arrays: jax.Array, backward: bool, spec: RmsNormSpec, request: Request, platform: str
) -> list[jax.Array]:
    if not backward:
        return norm.derivative(*arrays, backward=False, spec=spec)
    name, target = request.resolve(NORM_IMPLEMENTATIONS, spec, platform, backward=True)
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


def check_linear(positions: Collection[int], *, spec: RmsNormSpec, **_: object) -> None:
    if spec.activation or 0 in positions:
        transposition.refuse("rms_norm", "it has an activation, or x depends on the input")


def _transpose(
    cotangents: Arrays, *arrays: object, backward: bool, **params: Any
) -> Sequence[object]:
    if any(map(ad.is_undefined_primal, arrays[:2])):  # It is linear in gamma too.
        params["backward"] = backward
        return transposition.by_jvp(derivative_p, check_linear, cotangents, *arrays, **params)
    given = map(ad.instantiate_zeros, cotangents)
    results = derivative_p.bind(*arrays[:2], *given, backward=not backward, **params)
    pairs = zip(arrays[2:], results, strict=True)
    return [None, None, *(each if ad.is_undefined_primal(a) else None for a, each in pairs)]


def place_for_items(spec: RmsNormSpec) -> int:
    """Returns where x can gain an axis for `vmap`'s items, and keep its channels in their place."""
    return 2 if spec.layout is Layout.CHANNELS_FIRST else 0


def _batch(
    arrays: Arrays, dims: BatchDims, *, backward: bool, spec: RmsNormSpec, request: Request
) -> primitive.Batched:
    params: dict[str, Any] = {"backward": backward, "spec": spec}
    if not backward and [dim is not None for dim in dims] == [True, False, True, False]:
        place = place_for_items(spec)
        x, dx = (jnp.moveaxis(arrays[i], dims[i] or 0, place) for i in (0, 2))
        params["spec"] = dataclasses.replace(spec, out_shape=x.shape)
        return derivative_p.bind(x, arrays[1], dx, arrays[3], request=request, **params), [place]
    if backward and request.names_a_kernel:
        results = batching.by_loop(derivative_p, arrays, dims, params | {"request": request})
    else:
        results = jax.vmap(functools.partial(norm.derivative, **params), tuple(dims))(*arrays)
    return batching.mapped_first(results)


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
