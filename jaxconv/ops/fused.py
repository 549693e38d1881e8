"""The convolution with its epilogue as one primitive, so that implementations can fuse them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxconv.numerics import arithmetic, epilogue
from jaxconv.ops import bilinear, implementations, primitive
from jaxconv.ops.implementations import IMPLEMENTATIONS
from jaxconv.ops.round_to import store
from jaxconv.pallas.target import Interpreter, target_for
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.sums import conv as sums


def _named(arrays: Sequence[Any], spec: ConvSpec) -> dict[str, Any]:
    """The primitive takes x and w, then whichever of bias, residual and key the spec has."""
    optional = {"bias": spec.bias_dtype, "residual": spec.residual_dtype}
    optional["key"] = "uint32" if spec.numerics.rounding == "stochastic" else None
    return dict(zip(["x", "w", *filter(optional.get, optional)], arrays, strict=True))


def _compute(
    *arrays: jax.Array,
    spec: ConvSpec,
    implementation: str,
    interpreter: Interpreter | None,
    platform: str,
) -> jax.Array:
    target = target_for(platform, interpreter)
    implementations.checked_plan(implementation, spec, target)
    if spec.geometry.batch == 0:
        return jnp.zeros(spec.out_shape, spec.numerics.out_dtype)
    operands = map(_named(arrays, spec).get, ("x", "w", "bias", "residual", "key"))
    return IMPLEMENTATIONS[implementation].run(*operands, spec, target)


conv_p = primitive.define("jaxconv_conv", _compute)


@conv_p.def_effectful_abstract_eval
def _abstract_eval(x: Any, *_: Any, spec: ConvSpec, interpreter: Any, **__: Any) -> Any:
    effects = interpreter.effects if interpreter else frozenset()
    return primitive.result_type(x, spec.out_shape, spec.numerics.out_dtype), effects


def _tangent_before_activation(
    primals: dict[str, jax.Array], tangents: dict[str, jax.Array], spec: ConvSpec, name: str
) -> jax.Array:
    """Steps 1 to 5 with their roundings left out. `tangents` holds only those that are not zero."""
    wide, ops = spec.epilogue_dtype, arithmetic.for_numerics(spec.numerics)
    keeps_values = spec.activation is None or spec.activation.name == "relu"
    is_narrow = keeps_values and spec.numerics.out_dtype in formats.HALF_DTYPES
    narrow = spec.numerics.out_dtype if is_narrow and not spec.numerics.is_portable else None
    terms = []
    for operand, tangent in tangents.items():
        if operand in ("x", "w"):
            arrays = primals | {operand: tangent}
            strategy = IMPLEMENTATIONS[name].gradients
            term = bilinear.tangent_sums(arrays["x"], arrays["w"], operand, spec, strategy, narrow)
            terms.append(ops.convert(term, wide))
        else:
            # Widening first makes the transpose sum the bias's gradient in the wide type.
            term = ops.convert_tangent(tangent, wide)
            terms.append(_spread_bias(term, spec) if operand == "bias" else term)
    return functools.reduce(ops.add, terms)


def _spread_bias(tangent: jax.Array, spec: ConvSpec) -> jax.Array:
    if not spec.numerics.is_portable:
        channels = spec.layout.data_axes(len(spec.out_shape))[-1:]
        return lax.broadcast_in_dim(tangent, spec.out_shape, channels)
    contraction, one = sums.as_contraction(spec), jnp.ones((), tangent.dtype)
    labels = sums.channel_labels(contraction.sum)
    by_group = tangent.reshape(contraction.sum.shape(labels))
    return bilinear.spread(by_group, labels, one, contraction).reshape(spec.out_shape)


def _jvp(primals: Any, tangents: Any, *, spec: ConvSpec, **params: Any) -> tuple[jax.Array, Any]:
    arrays, ops = _named(primals, spec), arithmetic.for_numerics(spec.numerics)
    nonzero = {name: t for name, t in _named(tangents, spec).items() if not isinstance(t, ad.Zero)}
    dz = _tangent_before_activation(arrays, nonzero, spec, params["implementation"])
    if spec.activation is None:
        y = conv_p.bind(*primals, spec=spec, **params)
        return y, ops.convert_tangent(dz, spec.numerics.out_dtype)
    # The activation's slope needs its input, so here the kernel stops after step 5.
    key = arrays.pop("key", None)
    unfused = spec.replace(activation=None, numerics=spec.numerics.unrounded(spec.epilogue_dtype))
    z = conv_p.bind(*arrays.values(), spec=unfused, **params)

    def finish(z: jax.Array) -> jax.Array:
        return store(epilogue.activate(z, spec.activation, ops), key, spec.numerics)

    return jax.jvp(finish, (z,), (dz,))


def _batch(arrays: Any, dims: Any, **params: Any) -> tuple[jax.Array, int]:
    if params["spec"].numerics.rounding == "stochastic":  # Each item counts its own elements.
        return primitive.batch_by_loop(conv_p, arrays, dims, params)
    merges = [name in ("x", "residual") for name in _named(arrays, params["spec"])]
    return primitive.batch(conv_p, arrays, dims, merges, params)


ad.primitive_jvps[conv_p] = _jvp
batching.primitive_batchers[conv_p] = _batch
