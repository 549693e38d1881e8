"""The primitive for a convolution and its epilogue, which implementations can then fuse."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxconv.dispatch import passes
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.dispatch.request import Request, supported
from jaxconv.numerics import arithmetic, epilogue, placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive, tangents
from jaxconv.ops.rms_norm import norm_p
from jaxconv.ops.round_to import store
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.norm import RmsNormSpec

_supported = functools.partial(supported, IMPLEMENTATIONS)


def _named(arrays: Arrays, spec: ConvSpec) -> dict[str, jax.Array]:
    return dict(zip(spec.operand_names, arrays, strict=True))


def _compute(*arrays: jax.Array, spec: ConvSpec, request: Request, platform: str) -> Arrays:
    chosen, target = _supported(spec, request, platform)
    passes.plan(chosen, spec, target)
    if spec.geometry.batch == 0:
        return [jnp.zeros(spec.out_shape, spec.numerics.out_dtype)] * spec.results
    return passes.forward(chosen, Operands(**_named(arrays, spec)), spec, target)


def _sharded(spec: ConvSpec, request: Request) -> Sharded:
    return Sharded(signature.of_conv(spec), functools.partial(shards.conv, spec=spec))


def _abstract_eval(*types: ShapedArray, spec: ConvSpec, request: Request) -> primitive.Typed:
    results = [spec.type_of("y")] * spec.results
    return explicit.result_types(signature.of_conv(spec), types, results), request.effects


def _jvp(
    primals: Arrays, given: Arrays, *, spec: ConvSpec, request: Request
) -> primitive.WithTangents:
    arrays, ops = _named(primals, spec), arithmetic.for_numerics(spec.numerics)
    nonzero = {name: t for name, t in _named(given, spec).items() if not isinstance(t, ad.Zero)}
    dgamma = nonzero.pop("gamma", None)
    (y, *_), _ = conv_p.abstract_eval(*map(jax.typeof, primals), spec=spec, request=request)
    dz = tangents.before_norm(arrays, nonzero, y, spec, request) if nonzero else None
    if spec.activation is None and spec.norm is None:
        assert dz is not None
        results = conv_p.bind(*primals, spec=spec, request=request)
        return results, [ops.convert_tangent(dz, spec.numerics.out_dtype)]
    # The derivatives of the norm and activation need their input, so the kernel stops there.
    key, gamma = arrays.pop("key", None), arrays.pop("gamma", None)
    unfused = spec.replace(
        activation=None,
        norm=None,
        returns_prenorm=False,
        numerics=spec.numerics.unrounded(spec.epilogue_dtype),
    )
    (z,) = conv_p.bind(*arrays.values(), spec=unfused, request=request)
    z = placement.like(z, y)
    finish = functools.partial(_normalise_and_store, key=key, spec=spec, request=request)
    return primitive.jvp_of(finish, (z, gamma), (dz, dgamma))


def _normalise_and_store(
    z: jax.Array, gamma: jax.Array | None, key: jax.Array | None, spec: ConvSpec, request: Request
) -> list[jax.Array]:
    numerics, wide = spec.numerics, spec.epilogue_dtype
    if spec.norm is None or not request.has_norm_backward:
        values = epilogue.normalise_and_activate(z, gamma, (spec.channel_axis,), spec)
        return [store(value, key, numerics) for value in values]
    stores = numerics == numerics.unrounded(numerics.out_dtype)
    dtype = numerics.out_dtype if stores else wide
    norm = RmsNormSpec(z.shape, spec.layout, wide, spec.norm, spec.activation, dtype)
    y = norm_p.bind(z, gamma, spec=norm, request=request)
    prenorm = [store(z, key, numerics)] if spec.returns_prenorm else []
    return [y if stores else store(y, key, numerics), *prenorm]


def _batch(arrays: Arrays, dims: BatchDims, **params: Any) -> primitive.Batched:
    spec = params["spec"]
    if spec.numerics.rounding == "stochastic":  # Each item indexes its own random bits.
        return primitive.batch_by_loop(conv_p, arrays, dims, params)
    merges = [name in ("x", "residual", "history") for name in spec.operand_names]
    return primitive.batch(conv_p, arrays, dims, merges, params)


conv_p = primitive.define(
    "jaxconv_conv",
    _compute,
    _sharded,
    _abstract_eval,
    _jvp,
    _batch,
    check=_supported,
    multiple_results=True,
)
