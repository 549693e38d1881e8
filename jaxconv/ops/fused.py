"""The convolution with its epilogue as one primitive, so that implementations can fuse them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxconv.numerics import epilogue, rounding
from jaxconv.ops import bilinear, implementations, primitive
from jaxconv.ops.implementations import IMPLEMENTATIONS
from jaxconv.pallas.target import Interpreter, target_for
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec


def _named(arrays: Sequence[Any], spec: ConvSpec) -> dict[str, Any]:
    """The primitive takes x and w, then whichever of bias and residual the spec has."""
    names = ["x", "w"] + ["bias"] * bool(spec.bias_dtype) + ["residual"] * bool(spec.residual_dtype)
    return dict(zip(names, arrays, strict=True))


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
    operands = map(_named(arrays, spec).get, ("x", "w", "bias", "residual"))
    return IMPLEMENTATIONS[implementation].run(*operands, spec, target)


conv_p = primitive.define("jaxconv_conv", _compute)


@conv_p.def_effectful_abstract_eval
def _abstract_eval(x: Any, *_: Any, spec: ConvSpec, interpreter: Any, **__: Any) -> Any:
    effects = interpreter.effects if interpreter else frozenset()
    return primitive.result_type(x, spec.out_shape, spec.numerics.out_dtype), effects


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _store(value: jax.Array, spec: ConvSpec) -> jax.Array:
    return lax.optimization_barrier(epilogue.store(value, spec))


@_store.defjvp
def _(spec: ConvSpec, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _store(*primals, spec), rounding.cast_tangent(tangents[0], spec.numerics.out_dtype)


def _tangent_before_activation(
    primals: dict[str, jax.Array], tangents: dict[str, jax.Array], spec: ConvSpec, name: str
) -> jax.Array:
    """Steps 1 to 5 with their roundings left out. `tangents` holds only those that are not zero."""
    wide, accumulator = spec.epilogue_dtype, spec.numerics.accumulator
    keeps_values = spec.activation is None or spec.activation.name == "relu"
    is_narrow = keeps_values and spec.numerics.out_dtype in formats.HALF_DTYPES
    narrow = spec.numerics.out_dtype if is_narrow else accumulator
    terms = []
    for operand, tangent in tangents.items():
        if operand in ("x", "w"):
            arrays = primals | {operand: tangent}
            strategy = IMPLEMENTATIONS[name].gradients
            term = bilinear.tangent_sums(arrays["x"], arrays["w"], operand, spec, strategy, narrow)
            terms.append(term.astype(wide))
        else:
            # Widening first makes the transpose sum the bias's gradient in the wide type.
            term = rounding.cast_tangent(tangent, wide)
            channels = spec.layout.data_axes(len(spec.out_shape))[-1:]
            is_bias = operand == "bias"
            terms.append(lax.broadcast_in_dim(term, spec.out_shape, channels) if is_bias else term)
    return functools.reduce(operator.add, terms)


def _jvp(primals: Any, tangents: Any, *, spec: ConvSpec, **params: Any) -> tuple[jax.Array, Any]:
    nonzero = {name: t for name, t in _named(tangents, spec).items() if not isinstance(t, ad.Zero)}
    dz = _tangent_before_activation(_named(primals, spec), nonzero, spec, params["implementation"])
    if spec.activation is None:
        y = conv_p.bind(*primals, spec=spec, **params)
        return y, rounding.cast_tangent(dz, spec.numerics.out_dtype)
    # The activation's slope needs its input, so here the kernel stops after step 5.
    unfused = spec.replace(activation=None).with_numerics(
        round_result=None, out_dtype=spec.epilogue_dtype
    )
    z = conv_p.bind(*primals, spec=unfused, **params)
    return jax.jvp(lambda z: _store(epilogue.activate(z, spec.activation), spec), (z,), (dz,))


def _batch(arrays: Any, dims: Any, **params: Any) -> tuple[jax.Array, int]:
    merges = [name in ("x", "residual") for name in _named(arrays, params["spec"])]
    return primitive.batch(conv_p, arrays, dims, merges, params)


ad.primitive_jvps[conv_p] = _jvp
batching.primitive_batchers[conv_p] = _batch
