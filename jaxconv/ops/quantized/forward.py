"""The steps of a quantised call: the sums, their scale, the epilogue and any requantisation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxconv.dispatch.request import Request
from jaxconv.numerics import arithmetic, epilogue, noise, placement, quantization
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import fused
from jaxconv.ops.quantized import ordinary
from jaxconv.ops.quantized.factors import Factor
from jaxconv.ops.quantized.ordinary import Named
from jaxconv.ops.round_to import store
from jaxconv.spec import formats
from jaxconv.spec.accumulate import tensor_cores
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.numerics import mode_of, without_recipes
from jaxconv.spec.quantization.axes import Spec
from jaxconv.spec.quantization.recipes import Recipe


@dataclasses.dataclass(frozen=True)
class Call:
    """Static description of a quantised call.

    Attributes:
      spec: That of the same call on the real values.
      out: The integer format that the result is requantised to, with "y_scale", if it is.
    """

    spec: Spec
    request: Request
    out: Recipe | None = None

    @property
    def unrounded(self) -> Spec:
        """The spec that stores in the epilogue's type."""
        spec = self.spec
        return spec.replace(numerics=without_recipes(spec.numerics).unrounded(spec.epilogue_dtype))


def _as_floats(factor: Factor, other_format: str, spec: Spec) -> Arrays:
    """Returns floats that add up to an operand's values, less the zero point and times `inner`."""
    numerics, values = spec.numerics, quantization.centred(factor.values, factor.zero_point)
    wide, dtype = formats.widened(numerics.accumulator), values.dtype.name
    if factor.inner is not None:
        scales: Arrays = [quantization.widened(factor.inner, wide)]
        if factor.has_long_scales and mode_of(numerics).rounds_once and wide == "float32":
            scales = quantization.split(factor.inner)
        return [quantization.product(quantization.widened(values, wide), each) for each in scales]
    if dtype in formats.ARITHMETIC_DTYPES:
        return [values]
    if formats.read_as(dtype) in tensor_cores.FP8 and mode_of(numerics).emulates_gpu:
        return [quantization.widened(values, formats.read_as(dtype))]
    # Either type of half precision holds every value, and has fast kernels.
    return [quantization.widened(values, "float16" if other_format == "float16" else "bfloat16")]


def operands(x: Factor, w: Factor, spec: Spec) -> tuple[Named, Spec]:
    """Returns the arrays of the sums, which may include "x_zero_point" and scales, and a spec."""
    if x.is_integer and w.is_integer:
        left, right = (a.values.astype(formats.read_as(a.values.dtype.name)) for a in (x, w))
        named = {"x": left, "w": quantization.centred(right, w.zero_point)}
        if x.zero_point is not None:
            named["x_zero_point"] = x.zero_point
    else:
        x_format, w_format = spec.operand_formats
        parts = _as_floats(x, w_format, spec), _as_floats(w, x_format, spec)
        named, spec = ordinary.with_every_pair(*parts, spec)
    outer = {"x_scale": x.outer, "w_scale": w.outer}
    return named | {name: each for name, each in outer.items() if each is not None}, spec


def is_folded(named: Named, call: Call) -> bool:
    """Returns whether one multiplication does both the scaling and the requantisation."""
    spec = call.spec
    if call.out is None or named.keys() & ordinary.ADDENDS or spec.numerics.round_sum:
        return False
    return not isinstance(spec, ConvSpec) or (spec.only_masks and not spec.norm)


def _scale_of_sums(named: Named, call: Call) -> jax.Array | None:
    scales = [named[name] for name in ("x_scale", "w_scale") if name in named]
    scale = functools.reduce(quantization.product, scales) if scales else None
    if scale is not None:
        scale = quantization.widened(scale, call.spec.epilogue_dtype)
    if not is_folded(named, call):
        return scale
    return quantization.divide(
        jnp.ones_like(named["y_scale"]) if scale is None else scale, named["y_scale"]
    )


def _along_channels(vector: jax.Array, spec: ConvSpec) -> jax.Array:
    others = [axis for axis in range(len(spec.out_shape)) if axis != spec.channel_axis]
    return jnp.expand_dims(vector, others)


def _scaled_sums(named: Named, call: Call) -> jax.Array:
    spec, scale = call.spec, _scale_of_sums(named, call)
    own = {"x": quantization.centred(named["x"], named.get("x_zero_point")), "w": named["w"]}
    if "integer_bias" in named:
        own["bias"] = named["integer_bias"]
    round_sum = spec.numerics.round_sum if scale is None else None
    total = ordinary.run(own, spec, call.request, round_sum=round_sum)
    total = quantization.widened(total, spec.epilogue_dtype)
    if scale is None:
        return total
    return arithmetic.unfusable(arithmetic.for_numerics(spec.numerics).multiply(total, scale))


def finish(
    z: jax.Array,
    gamma: jax.Array | None,
    frequency: jax.Array | None,
    key: jax.Array | None,
    call: Call,
) -> list[jax.Array]:
    """Returns the stored results, or the wide ones if they are to be requantised."""
    spec = call.spec.replace(numerics=without_recipes(call.spec.numerics))
    if call.out is not None:
        spec, key = call.unrounded, None
    if not isinstance(spec, ConvSpec):
        return [store(z, key, spec.numerics)]
    if frequency is not None:
        frequency = _along_channels(quantization.widened(frequency, spec.epilogue_dtype), spec)
    return fused.normalise_and_store(z, gamma, frequency, key, spec, call.request)


def unfused(named: Named, call: Call) -> list[jax.Array]:
    """Returns the results, one step after another."""
    spec, total = call.spec, _scaled_sums(named, call)
    if isinstance(spec, ConvSpec):
        bias = _along_channels(named["bias"], spec) if "bias" in named else None
        z = epilogue.add(total, bias, named.get("residual"), spec)
    else:
        alpha, beta, c = map(named.get, ("alpha", "beta", "c"))
        z = epilogue.scale_and_add(total, alpha, beta, c, spec.numerics)
    key = named.get("key")
    results = finish(z, named.get("gamma"), named.get("frequency"), key, call)
    if call.out is None:
        return results
    (y,), zero_point = results, named.get("y_zero_point")
    steps = y if is_folded(named, call) else quantization.divide(y, named["y_scale"])
    random_bits = noise.for_array(key, y.shape, placement.explicit_sharding(jax.typeof(y)))
    values = quantization.values_of(
        steps, zero_point, call.out, spec.numerics.rounding, True, random_bits
    )
    return [values.astype(formats.read_as(call.out.format))]
