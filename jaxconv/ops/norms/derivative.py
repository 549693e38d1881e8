"""The derivative of a norm, as a primitive whose transpose can be a kernel.

Its arguments are the norm's own, then their tangents, or with `backward` the result's cotangent.
`shared` names the manual mesh axes that a backward pass sums the vectors' gradients over.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS, group_norm_backward
from jaxconv.dispatch.request import Request
from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive
from jaxconv.ops.rules import batching, transposition
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.norm import NormCallSpec
from jaxconv.xla import norm


def tangent(primals: Arrays, tangents: Arrays, spec: NormCallSpec, request: Request) -> jax.Array:
    if spec.is_fast_rms and not request.has_norm_backward:
        # Keeping x costs less than keeping several wide arrays made from it.
        value = jax.checkpoint(functools.partial(norm.straight_through, spec=spec))
        return primitive.jvp_of(value, primals, tangents)[1]
    axes = own = placement.varying(*map(jax.typeof, primals))
    dx, *vectors = map(ad.instantiate_zeros, tangents)
    if spec.numerics.is_portable:  # The devices then add these gradients exactly.
        own = placement.varying(*map(jax.typeof, vectors))
    given = [placement.varied(each, axes) for each in (*primals, dx)]
    given += [placement.varied(each, own) for each in vectors]
    params = {"spec": spec, "request": request.for_norm, "shared": tuple(sorted(axes - own))}
    return derivative_p.bind(*given, backward=False, **params)[0]


def _compute(
    *arrays: jax.Array,
    backward: bool,
    spec: NormCallSpec,
    request: Request,
    shared: tuple[str, ...],
    platform: str,
) -> Arrays:
    if spec.rows == 0:
        inputs = map(jnp.zeros_like, arrays[: len(spec.operand_names)])
        return list(inputs) if backward else [jnp.zeros(spec.out_shape, spec.out_dtype)]
    if spec.numerics.is_portable:
        return norm.portable_derivative(*arrays, backward=backward, spec=spec, mesh_axes=shared)
    if not backward:
        return norm.derivative(*arrays, backward=False, spec=spec)
    name, target = request.resolve(NORM_IMPLEMENTATIONS, spec, platform, backward=True)
    if not spec.is_fast_rms:
        return group_norm_backward(arrays, spec, target)
    run = NORM_IMPLEMENTATIONS[name].backward
    assert run is not None
    return run(*arrays, spec, target)


def _signature(backward: bool, spec: NormCallSpec) -> signature.Signature:
    kinds = spec.operand_kinds
    return signature.of_norm(spec, *((f"{kinds}x", kinds) if backward else (kinds * 2, "x")))


def _sharded(backward: bool, spec: NormCallSpec, **_: object) -> Sharded:
    on_shard = functools.partial(shards.norm, spec=spec, backward=backward)
    return Sharded(_signature(backward, spec), on_shard if spec.is_fast_rms else None)


def _abstract_eval(
    *types: ShapedArray, backward: bool, spec: NormCallSpec, request: Request, shared: Sequence[str]
) -> primitive.Typed:
    typed = functools.partial(explicit.result_types, _signature(backward, spec), types)
    if not backward:
        return typed([(spec.out_shape, spec.out_dtype)]), frozenset()
    results = [(each.shape, each.dtype) for each in types[:-1]]
    return [typed(results)[0], *typed(results, summed_over=shared)[1:]], request.effects


def _jvp(primals: Arrays, tangents: Arrays, **params: Any) -> primitive.WithTangents:
    def native(*arrays: jax.Array) -> Arrays:
        first, *others = norm.derivative(*arrays, backward=params["backward"], spec=params["spec"])
        return [first, *jax.lax.psum(others, params["shared"])]

    return derivative_p.bind(*primals, **params), primitive.jvp_of(native, primals, tangents)[1]


def check_linear(positions: Collection[int], *, spec: NormCallSpec, **_: object) -> None:
    if spec.activation or 0 in positions:
        transposition.refuse(spec.function, "it has an activation, or x depends on the input")


def _transpose(
    cotangents: Arrays, *arrays: object, backward: bool, **params: Any
) -> Sequence[object]:
    count = len(params["spec"].operand_names)
    if any(map(ad.is_undefined_primal, arrays[:count])):  # It is linear in gamma too.
        params["backward"] = backward
        return transposition.by_jvp(derivative_p, check_linear, cotangents, *arrays, **params)
    given = map(ad.instantiate_zeros, cotangents)
    results = derivative_p.bind(*arrays[:count], *given, backward=not backward, **params)
    pairs = zip(arrays[count:], results, strict=True)
    return [*[None] * count, *(each if ad.is_undefined_primal(a) else None for a, each in pairs)]


def _batch(arrays: Arrays, dims: BatchDims, **params: Any) -> primitive.Batched:
    spec, backward = params["spec"], params["backward"]
    is_like_x = [kind == "x" for kind in spec.operand_kinds * 2]
    if not backward and [dim is not None for dim in dims] == is_like_x:
        place = spec.place_for_items
        pairs = zip(arrays, dims, strict=True)
        moved = [a if dim is None else jnp.moveaxis(a, dim, place) for a, dim in pairs]
        params["spec"] = spec.with_items(moved[0].shape[place])
        return derivative_p.bind(*moved, **params), [place]
    if spec.numerics.is_portable or (backward and params["request"].names_a_kernel):
        return batching.mapped_first(batching.by_loop(derivative_p, arrays, dims, params))
    native = functools.partial(norm.derivative, backward=backward, spec=spec)
    return batching.mapped_first(jax.vmap(native, tuple(dims))(*arrays))


derivative_p = primitive.define(
    "jaxconv_norm_derivative",
    _compute,
    _sharded,
    _abstract_eval,
    _jvp,
    _batch,
    multiple_results=True,
)
ad.primitive_transposes[derivative_p] = _transpose
