"""The primitive for `rms_norm` and `group_norm`. Its operands are x, gamma and any beta."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS, other_norm
from jaxconv.dispatch.request import Request, supported
from jaxconv.numerics import arithmetic
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive
from jaxconv.ops.norms import derivative
from jaxconv.ops.rules import batching, mapped, transposition
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec import formats
from jaxconv.spec.norm import NormCallSpec
from jaxconv.xla import norm

_supported = functools.partial(supported, NORM_IMPLEMENTATIONS)


@functools.partial(jax.jit, static_argnames=("spec", "request"))
def run(*operands: jax.Array, spec: NormCallSpec, request: Request) -> jax.Array:
    """Returns the result of a checked call."""
    aligned = primitive.aligned(operands, _signature(spec))
    if spec.out_dtype not in formats.READ_AS:
        return norm_p.bind(*aligned, spec=spec, request=request)
    wide = dataclasses.replace(spec, out_dtype=spec.epilogue_dtype)
    return arithmetic.convert(norm_p.bind(*aligned, spec=wide, request=request), spec.out_dtype)


def _signature(spec: NormCallSpec) -> signature.Signature:
    return signature.of_norm(spec, spec.operand_kinds, "x")


def _compute(*arrays: jax.Array, spec: NormCallSpec, request: Request, platform: str) -> jax.Array:
    chosen, target = _supported(spec, request, platform)
    if arrays[0].size == 0:
        return jnp.zeros(spec.out_shape, spec.out_dtype)
    if not spec.is_fast_rms:
        return other_norm(arrays, spec, target)
    return chosen.run(arrays[0], arrays[1], spec, target)


def _sharded(spec: NormCallSpec, request: Request) -> Sharded:
    on_shard = functools.partial(shards.norm, spec=spec) if spec.is_fast_rms else None
    return Sharded(_signature(spec), on_shard)


def _abstract_eval(*types: ShapedArray, spec: NormCallSpec, request: Request) -> primitive.Typed:
    results = [(spec.out_shape, spec.out_dtype)]
    return explicit.result_types(_signature(spec), types, results)[0], request.effects


def _jvp(primals: Arrays, tangents: Arrays, **params: Any) -> primitive.WithTangents:
    return norm_p.bind(*primals, **params), derivative.tangent(primals, tangents, **params)


def _for_items(arrays: Arrays, dims: BatchDims, *, spec: NormCallSpec, request: Request) -> Arrays:
    """Returns the result of each item of a `vmap` over gamma or beta, along a new first axis."""
    if request.names_a_kernel or spec.numerics.is_portable:
        return [batching.by_loop(norm_p, arrays, dims, {"spec": spec, "request": request})]
    plain = jax.vmap(functools.partial(norm.plain, spec=spec), tuple(dims))
    return [lax.optimization_barrier(plain(*lax.optimization_barrier(arrays)))]


def _batch(
    operands: Arrays, dims: BatchDims, *, spec: NormCallSpec, **params: Any
) -> primitive.Batched:
    if dims[0] is None or {*dims[1:]} != {None}:
        return mapped.bind(_RULES, operands, dims, spec=spec, **params)[0], 0
    x = jnp.moveaxis(operands[0], dims[0], spec.place_for_items)
    larger = spec.with_items(x.shape[spec.place_for_items])
    return norm_p.bind(x, *operands[1:], spec=larger, **params), spec.place_for_items


norm_p = primitive.define(
    "jaxconv_norm", _compute, _sharded, _abstract_eval, _jvp, _batch, check=_supported
)
_RULES = mapped.Rules(
    lambda *operands, **params: [norm_p.bind(*operands, **params)],
    lambda primals, tangents, items, **params: _jvp(primals, tangents, **params),
    _for_items,
    check_linear=derivative.check_linear,
)
transposition.register(norm_p, derivative.check_linear)
