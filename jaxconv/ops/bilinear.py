"""The bilinear core of a convolution, with its JVP, transpose and batching rules.

The scalar sum(conv(x, w) * y) is linear in each of x, w and y. Its derivative with respect to one
of them is a bilinear function of the other two: the convolution for y, and its two gradients for x
and w. So one primitive, told which of the three to `produce`, is closed under differentiation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxconv.ops import primitive
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.layout import Layout
from jaxconv.xla import forward
from jaxconv.xla.input_gradient import input_gradient
from jaxconv.xla.method import Strategy
from jaxconv.xla.weight_gradient import weight_gradient

_OPERANDS = {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}


def tangent_sums(
    x: jax.Array, w: jax.Array, tangent: str, spec: ConvSpec, strategy: Strategy, narrow: str
) -> jax.Array:
    """Step 3 alone, where the operand named by `tangent` is a tangent, and so is not rounded.

    The caller promises that the result's cotangent will fit in the dtype `narrow`, which lets the
    backward sums use half-precision hardware without rounding anything.
    """
    bare = spec.replace(
        bias_dtype=None, residual_dtype=None, activation=None, weight_layout=Layout.CHANNELS_LAST
    ).with_numerics(round_sum=None, round_result=None, out_dtype=spec.numerics.accumulator)
    w = w.transpose(spec.weight_layout.weight_axes(w.ndim))
    return bilinear_p.bind(
        x, w, produce="y", spec=_unrounded(bare, tangent), strategy=strategy, narrow=narrow
    )


def _unrounded(spec: ConvSpec, operand: str) -> ConvSpec:
    formats = zip("xw", spec.numerics.operands, strict=True)
    return spec.with_numerics(operands=[None if name == operand else to for name, to in formats])


def _result(produce: str, spec: ConvSpec) -> tuple[tuple[int, ...], str]:
    return {
        "x": (spec.layout.stored(spec.geometry.x_shape), spec.x_dtype),
        "w": (spec.geometry.w_shape, spec.w_dtype),
        "y": (spec.out_shape, spec.numerics.out_dtype),
    }[produce]


def _compute(
    a: jax.Array,
    b: jax.Array,
    *,
    produce: str,
    spec: ConvSpec,
    strategy: Strategy,
    narrow: str | None,
    platform: str,
) -> jax.Array:
    del narrow
    if spec.geometry.batch == 0:
        return jnp.zeros(*_result(produce, spec))
    if produce == "y":
        return forward.conv(a, b, None, None, spec, platform, strategy)
    gradient = input_gradient if produce == "x" else weight_gradient
    return gradient(a, b, spec, platform, strategy)


bilinear_p = primitive.define("jaxconv_bilinear", _compute)


@bilinear_p.def_abstract_eval
def _abstract_eval(a: Any, b: Any, *, produce: str, spec: ConvSpec, **_: Any) -> Any:
    return primitive.result_type(a, *_result(produce, spec))


def _jvp(position: int) -> Any:
    def rule(tangent: jax.Array, *arrays: jax.Array, spec: ConvSpec, **params: Any) -> jax.Array:
        operands = [tangent if index == position else array for index, array in enumerate(arrays)]
        name = _OPERANDS[params["produce"]][position]
        return bilinear_p.bind(*operands, spec=_unrounded(spec, name), **params)

    return rule


def _transpose(
    cotangent: Any,
    *arrays: Any,
    produce: str,
    spec: ConvSpec,
    strategy: Strategy,
    narrow: str | None,
) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    known = dict(zip(_OPERANDS[produce], arrays, strict=True))
    (wanted,) = (name for name, array in known.items() if ad.is_undefined_primal(array))
    if wanted == "y":
        spec = spec.with_numerics(out_dtype=known["y"].aval.dtype)
    known[produce] = cotangent.astype(narrow) if narrow else cotangent
    result = bilinear_p.bind(
        *(known[name] for name in _OPERANDS[wanted]),
        produce=wanted,
        spec=spec,
        strategy=strategy,
        narrow=None,
    )
    return [result if name == wanted else None for name in _OPERANDS[produce]]


def _batch(arrays: Any, dims: Any, **params: Any) -> tuple[jax.Array, int]:
    # A weight gradient sums over the batch, so mapped items cannot join it.
    merges = [params["produce"] != "w", False]
    return primitive.batch(bilinear_p, arrays, dims, merges, params)


ad.defjvp(bilinear_p, _jvp(0), _jvp(1))
ad.primitive_transposes[bilinear_p] = _transpose
batching.primitive_batchers[bilinear_p] = _batch
