"""The peers in JAX that a benchmark times beside jaxconv."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.check.problems import Arrays, ContractionProblem, Problem
from jaxconv.numerics import activations
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.layout import Layout
from jaxconv.spec.norm import NormCallSpec
from jaxconv.xla import padding


def is_plain_layer(problem: Problem) -> bool:
    """Returns whether `lax` and PyTorch can run it."""
    is_plain = not (problem.spec().numerics.has_one_sum or problem.has_scales)
    return is_plain and not isinstance(problem, ContractionProblem)


def operand_dtype(spec: ConvSpec | NormCallSpec) -> str:
    operands = spec.operand_formats if isinstance(spec, ConvSpec) else [spec.x_dtype]
    return formats.promote(*operands)


def in_jax(problem: Problem) -> dict[str, Callable[[Arrays], jax.Array]]:
    """Returns the peers by name. A portable mode's is the fast mode, and `every`'s the whole."""
    spec = problem.spec()
    if is_plain_layer(problem):
        return {"lax": plain_lax(spec)}
    if problem.has_scales:
        return {}
    if spec.numerics.is_portable:
        wide = formats.widened(spec.numerics.accumulator)
        fast = dataclasses.replace(spec.numerics, accumulate="fast", accumulator=wide, order=None)
        return {"fast": problem.function("xla", numerics=fast)}
    if not isinstance(problem, ContractionProblem):
        return {}
    if problem.every is not None:
        return {"whole": problem.function("xla", every=None)}
    is_fused = problem.bias is not False or problem.parsed_activation
    is_plain = not (spec.sum.rules or spec.packed_int8 or is_fused)
    return {"einsum": plain_einsum(problem)} if is_plain else {}


def plain_einsum(problem: ContractionProblem) -> Callable[[Arrays], jax.Array]:
    """Returns the contraction as people write it, with the same accumulator and no TF32."""
    numerics, options = problem.spec().numerics, problem.options

    def function(arrays: Arrays) -> jax.Array:
        a, b = (
            arrays[name].conj() if options[f"conjugate_{name}"] else arrays[name] for name in "ab"
        )
        if a.dtype != b.dtype:  # JAX does not promote fp8.
            a, b = (each.astype(formats.promote(a.dtype.name, b.dtype.name)) for each in (a, b))
        y = options["alpha"] * jnp.einsum(
            problem.subscripts,
            a,
            b,
            precision="highest",
            preferred_element_type=numerics.accumulator,
        )
        if options["beta"] != 0:
            y = y + options["beta"] * arrays["c"].astype(y.dtype)
        return y.astype(numerics.out_dtype)

    return function


def _plain_conv(x: jax.Array, w: jax.Array, spec: ConvSpec) -> jax.Array:
    axes, spatial = spec.geometry.axes, "DHW"[-spec.geometry.rank :]
    first, groups = spec.layout is Layout.CHANNELS_FIRST, spec.geometry.groups
    data, weights = (f"NC{spatial}", f"OI{spatial}") if first else (f"N{spatial}C", f"{spatial}IO")
    strides, amounts = [axis.stride for axis in axes], [(axis.low, axis.high) for axis in axes]
    gaps = None
    if spec.is_transposed:  # As `lax.conv_transpose` does it, by dilating x.
        if first:
            w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
            w = lax.collapse(w, 0, 2)
        w = jnp.flip(w, [weights.index(axis) for axis in spatial])
        amounts = [(axis.span - 1 - axis.low, axis.span - 1 - axis.high) for axis in axes]
        gaps, strides = strides, [1] * len(axes)
    elif any(axis.mode != "zeros" for axis in axes):
        channels, amounts = spec.channel_axis, [(0, 0)] * len(axes)
        x = jnp.moveaxis(padding.pad(jnp.moveaxis(x, channels, -1), axes), -1, channels)
    return lax.conv_general_dilated(
        x,
        w,
        strides,
        amounts,
        lhs_dilation=gaps,
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(data, weights, data),
        feature_group_count=groups,
        precision="highest" if x.dtype == "float32" else None,  # As for jaxconv: not TF32.
    )


def _plain_norm_and_activation(
    y: jax.Array, arrays: Arrays, spec: ConvSpec | NormCallSpec
) -> jax.Array:
    if norm := spec.norm:
        y, axes = y.astype(spec.epilogue_dtype), (spec.channel_axis,)
        shape, spanned = norm.grouped(y.shape, axes)
        z = y.reshape(shape)
        z = z if norm.groups is None else z - jnp.mean(z, spanned, keepdims=True)
        mean = jnp.mean(z * z, spanned, keepdims=True)
        z = z * lax.rsqrt(jnp.maximum(mean, norm.floor) if norm.clamp else mean + norm.eps)
        y = z.reshape(y.shape) * lax.broadcast_in_dim(arrays["gamma"], y.shape, axes)
        y = y + lax.broadcast_in_dim(arrays["bias"], y.shape, axes) if norm.beta_dtype else y
    if (frequency := arrays.get("frequency")) is not None:
        frequency = lax.broadcast_in_dim(frequency, y.shape, (spec.channel_axis,))
    y = activations.activate(y, spec.activation, frequency=frequency)
    return y.astype(spec.numerics.out_dtype)


def plain_lax(spec: ConvSpec | NormCallSpec) -> Callable[[Arrays], jax.Array]:
    """Returns the layer as people write it: a convolution in the operands' type, and so on."""

    def layer(arrays: Arrays) -> jax.Array:
        y = arrays["x"]
        if isinstance(spec, ConvSpec):
            dtype = operand_dtype(spec)
            y = _plain_conv(y.astype(dtype), arrays["w"].astype(dtype), spec)
        if isinstance(spec, ConvSpec) and spec.bias_dtype:
            y = y + lax.broadcast_in_dim(arrays["bias"], y.shape, (spec.channel_axis,))
        if "residual" in arrays:
            y = y + arrays["residual"]
        return _plain_norm_and_activation(y, arrays, spec)

    return layer
