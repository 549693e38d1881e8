"""Runs a checked convolution or contraction that has scales."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.dispatch.request import Request
from jaxconv.numerics import quantization
from jaxconv.ops import primitive
from jaxconv.ops.quantized import array, ordinary, product, quantize
from jaxconv.ops.quantized.arguments import Output, summed_formats
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.quantized.forward import Call
from jaxconv.ops.quantized.product import Inputs
from jaxconv.spec import formats
from jaxconv.spec.quantization.axes import Spec


def _sums_integers(inputs: Inputs, spec: Spec) -> bool:
    return all(map(formats.is_integer, summed_formats(inputs, spec)))


def _has_integer_bias(inputs: Inputs, spec: Spec) -> bool:
    """Returns whether the bias is added to integer sums, before they are scaled."""
    if inputs.get("bias") is None or not formats.is_integer(str(inputs["bias"].dtype)):
        return False
    if not _sums_integers(inputs, spec):
        raise TypeError(
            f"bias has dtype {inputs['bias'].dtype}, but the sums are floats, as an operand is or "
            "has blocks; pass the real bias, in floats."
        )
    return True


def _is_requantized_at_once(inputs: Inputs, spec: Spec, output: Output | None) -> bool:
    """Returns whether integer sums become integers again, with given scales and no blocks."""
    if output is None or output.given is None or getattr(spec, "returns_prenorm", False):
        return False
    is_plain = output.recipe.is_integer and output.given.block_size is None
    return is_plain and _sums_integers(inputs, spec)


def spec_of_sums[S: Spec](inputs: Inputs, spec: S) -> S:
    """Returns the spec of the ordinary call that gives the sums. The inputs may be shapes."""
    found = []

    @primitive.with_standard_promotion
    def describe(inputs: Inputs) -> None:
        named, own = product.summed(inputs, spec)
        found.append(ordinary.spec_for({name: named[name] for name in "xw"}, own))

    jax.eval_shape(describe, inputs)
    return cast(S, found[0])


def run(inputs: Inputs, spec: Spec, request: Request, output: Output | None = None) -> list[Any]:
    """Returns the results. The inputs are named as in `Operands`, or as a contraction's."""
    if spec.numerics.accumulator == "int32":
        return [_unscaled(inputs, spec, request)]
    inputs = dict(inputs)
    if _has_integer_bias(inputs, spec):
        inputs["integer_bias"] = inputs.pop("bias").astype(np.int32)
        spec = spec.replace(bias_dtype=None)
    for name in "xw":
        if isinstance(inputs[name], Quantized):
            inputs[name], carrier = array.apart(inputs[name])
            inputs |= {} if carrier is None else {f"{name}_carrier": carrier}
    if output is None:
        return product.results(inputs, call=Call(spec, request))
    if _is_requantized_at_once(inputs, spec, output):
        return [_requantized(inputs, spec, request, output)]
    key, rounding = inputs.pop("key", None), spec.numerics.rounding
    wide = spec.replace(numerics=spec.numerics.unrounded(spec.epilogue_dtype))
    return [
        quantize.run(y, output.given, key, output.recipe, output.axes, rounding)
        for y in product.results(inputs, call=Call(wide, request))
    ]


def _requantized(inputs: Inputs, spec: Spec, request: Request, output: Output) -> Quantized:
    q: Any = lax.stop_gradient(output.given)
    values, carrier = _with_given_scales(Call(spec, request, output.recipe), inputs, q)
    zero_point = None if q.zero_point is None else q.zero_point.astype(output.recipe.dtype)
    return array.with_carrier(array.changed(q, values=values, zero_point=zero_point), carrier)


@functools.partial(jax.jit, static_argnums=0)
def _with_given_scales(call: Call, inputs: Inputs, q: Quantized) -> tuple[jax.Array, jax.Array]:
    assert call.out is not None
    inputs["y_scale"] = quantization.widened(q.scale, call.spec.epilogue_dtype)
    if q.zero_point is not None:
        inputs["y_zero_point"] = q.zero_point.astype(formats.read_as(call.out.format))
    values, carrier = product.results(inputs, call=call)
    return values.astype(call.out.dtype), carrier


@functools.partial(jax.jit, static_argnums=(1, 2))
@primitive.with_standard_promotion
def _unscaled(inputs: Inputs, spec: Spec, request: Request) -> jax.Array:
    """Returns the int32 result of integers that have only zero points."""
    named = dict(inputs)
    for name in "xw":
        q = inputs[name]
        values = jnp.asarray(q.values).astype(formats.read_as(q.values.dtype.name))
        named[name] = quantization.centred(values, array.zero_points(q))
    typed = spec.replace(x_dtype=named["x"].dtype.name, w_dtype=named["w"].dtype.name)
    return ordinary.bind(named, typed, request)
