"""`rms_norm`, and its primitive."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS, NormImplementationName
from jaxconv.dispatch.request import Request, supported
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import arrays, norm_derivative, primitive
from jaxconv.ops.rules import batching, mapped, transposition
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.layout import LayoutName
from jaxconv.spec.norm import RmsNormSpec, build_rms_norm_spec
from jaxconv.xla import norm

_supported = functools.partial(supported, NORM_IMPLEMENTATIONS)


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    *,
    eps: float = 1e-8,
    clamp: bool = False,
    activation: ActivationLike = None,
    layout: LayoutName = "channels_last",
    out_dtype: DTypeLike | None = None,
    implementation: NormImplementationName | None = None,
) -> jax.Array:
    """Normalises over channels: activation(x / sqrt(mean(x**2) + eps) * gamma).

    It computes in float32 (float64 if x or gamma is), and rounds once, to nearest.

    Args:
      x: (..., C), or (N, C, ...) if channels-first, of any floating-point type.
      gamma: (C,).
      eps: A Python number.
      clamp: Use x / max(norm(x), eps) * sqrt(C) * gamma instead, as Wan does with eps=1e-12.
      activation: As for `conv`.
      layout: "channels_last" or "channels_first".
      out_dtype: Any floating-point type. By default x's, or float32 if that is fp8.
      implementation: "reference", "xla", "pallas", or None for the best one known to be right.

    Raises:
      ValueError, TypeError: An argument is wrong.
      NotImplementedError: The implementation cannot run this call.
    """
    x, gamma = arrays.as_array("x", x), arrays.as_array("gamma", gamma)
    spec = build_rms_norm_spec(
        x, gamma, eps=eps, clamp=clamp, activation=activation, layout=layout, out_dtype=out_dtype
    )
    arrays.require_x64_for(out_dtype=spec.out_dtype)
    return _rms_norm(
        x, gamma, spec=spec, request=Request.parse(implementation, NORM_IMPLEMENTATIONS)
    )


@functools.partial(jax.jit, static_argnames=("spec", "request"))
def _rms_norm(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec, request: Request) -> jax.Array:
    operands = primitive.aligned([x, gamma], signature.of_norm(spec, "xg", "x"))
    return norm_p.bind(*operands, spec=spec, request=request)


def _compute(
    x: jax.Array, gamma: jax.Array, *, spec: RmsNormSpec, request: Request, platform: str
) -> jax.Array:
    chosen, target = _supported(spec, request, platform)
    return chosen.run(x, gamma, spec, target) if x.size else jnp.zeros(x.shape, spec.out_dtype)


def _sharded(spec: RmsNormSpec, request: Request) -> Sharded:
    return Sharded(signature.of_norm(spec, "xg", "x"), functools.partial(shards.norm, spec=spec))


def _abstract_eval(*types: ShapedArray, spec: RmsNormSpec, request: Request) -> primitive.Typed:
    found, results = signature.of_norm(spec, "xg", "x"), [(spec.out_shape, spec.out_dtype)]
    return explicit.result_types(found, types, results)[0], request.effects


def _jvp(primals: Arrays, tangents: Arrays, **params: Any) -> primitive.WithTangents:
    return norm_p.bind(*primals, **params), norm_derivative.tangent(primals, tangents, **params)


def _for_items(operands: Arrays, dims: BatchDims, *, spec: RmsNormSpec, request: Request) -> Arrays:
    """Returns the result of each item of a `vmap` over gamma, along a new first axis."""
    if request.names_a_kernel:
        return [batching.by_loop(norm_p, operands, dims, {"spec": spec, "request": request})]
    x, gamma = lax.optimization_barrier(operands)
    y = jax.vmap(functools.partial(norm.plain, spec=spec), tuple(dims))(x, gamma)
    return [lax.optimization_barrier(y)]


def _batch(
    operands: Arrays, dims: BatchDims, *, spec: RmsNormSpec, **params: Any
) -> primitive.Batched:
    if dims[0] is None or dims[1] is not None:
        return mapped.bind(_RULES, operands, dims, spec=spec, **params)[0], 0
    place = norm_derivative.place_for_items(spec)
    x = jnp.moveaxis(operands[0], dims[0], place)
    larger = dataclasses.replace(spec, out_shape=x.shape)
    return norm_p.bind(x, operands[1], spec=larger, **params), place


norm_p = primitive.define(
    "jaxconv_rms_norm", _compute, _sharded, _abstract_eval, _jvp, _batch, check=_supported
)
_RULES = mapped.Rules(
    lambda *operands, **params: [norm_p.bind(*operands, **params)],
    lambda primals, tangents, items, **params: _jvp(primals, tangents, **params),
    _for_items,
    check_linear=norm_derivative.check_linear,
)
transposition.register(norm_p, norm_derivative.check_linear)
