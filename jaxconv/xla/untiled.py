"""Each pass as one call on whole arrays, in the form that XLA hands to a GPU's or TPU's library."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import epilogue, noise, placement, rounding
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.geometry import Geometry
from jaxconv.spec.layout import inverse
from jaxconv.xla import lowerings, windows
from jaxconv.xla.method import Lowering, Method
from jaxconv.xla.tiles import Box


def _padded(x: jax.Array, spec: ConvSpec, method: Method) -> tuple[jax.Array, Geometry]:
    """Returns x, channels-last and rounded, and the geometry with the padding that is left."""
    whole = Box((0,) * (x.ndim - 1), spec.geometry.y_shape[:-1])
    x = windows.read_window(x, whole, spec.geometry, spec.layout)
    x = rounding.round_operand(x, spec.numerics.operands[0], method.arithmetic.dtype_of(0))
    return x, windows.tile_geometry(spec.geometry, whole.sizes)


def _stored(array: jax.Array, spec: ConvSpec) -> jax.Array:
    return array.transpose(inverse(spec.layout.data_axes(array.ndim)))


def conv(operands: Operands, spec: ConvSpec, method: Method) -> list[jax.Array]:
    """Returns the results. No barrier follows float32 sums, so XLA may fuse the epilogue in."""
    x, geometry = _padded(operands.x, spec, method)
    w = operands.w.transpose(spec.weight_layout.weight_axes(x.ndim))
    w = rounding.round_operand(w, spec.numerics.operands[1], method.arithmetic.dtype_of(1))
    total = _stored(method.run(x, method.lowering.prepare(w), geometry), spec)
    residual, channels = operands.residual, (spec.channel_axis,)
    bias, frequency = (
        None if each is None else placement.broadcast_like(each, jax.typeof(total), channels)
        for each in (operands.bias, operands.frequency)
    )
    if method.arithmetic.rounded_to:
        spec = spec.with_numerics(round_sum=None)
        total = total if spec.numerics.precision else lax.optimization_barrier(total)
    if _adds_as_lax_does(spec, total.dtype.name):
        for addend in (each for each in (bias, residual) if each is not None):
            total += addend.astype(total.dtype)
        bias = residual = None
        if spec.activation and spec.activation.name == "relu" and not spec.norm:
            total, spec = jnp.maximum(total, 0), spec.replace(activation=None)
    total, bits = total.astype(method.accumulator), noise.for_array(operands.key, total.shape)
    activation = spec.activation
    if activation and (formula := activation.definition.for_cudnn) and not spec.norm:
        z = epilogue.add(total, bias, residual, spec)
        return [epilogue.store(formula(z, activation.parameter), spec.numerics, bits)]
    return epilogue.apply(total, bias, residual, operands.gamma, channels, spec, bits, frequency)


def _adds_as_lax_does(spec: ConvSpec, dtype: str) -> bool:
    """Returns whether the addends may be added in the sums' own type, which cuDNN can fuse."""
    numerics, addends = spec.numerics, filter(None, (spec.bias_dtype, spec.residual_dtype))
    rounds_to_it = not numerics.round_sum and (numerics.round_adds or spec.epilogue_dtype) == dtype
    return (
        bool(numerics.precision) and rounds_to_it and all(formats.fits(a, dtype) for a in addends)
    )


def weight_gradient(x: jax.Array, g: jax.Array, spec: ConvSpec, method: Method) -> jax.Array:
    x, geometry = _padded(x, spec, method)
    g = g.transpose(spec.layout.data_axes(g.ndim)).astype(method.arithmetic.dtype_of(1))
    return rounding.cast(method.run(x, g, geometry), spec.w_dtype)


def input_gradient(g: jax.Array, w: jax.Array, spec: ConvSpec, method: Method) -> jax.Array:
    """Returns the gradient of a zero-padded x. w is channels-last."""
    g, w = (
        rounding.round_operand(each, spec.numerics.operands[i], method.arithmetic.dtype_of(i))
        for i, each in enumerate((g.transpose(spec.layout.data_axes(g.ndim)), w))
    )
    total = dataclasses.replace(method, lowering=BACKWARD_DATA).run(g, w, spec.geometry)
    return rounding.cast(_stored(total, spec), spec.x_dtype)


def _backward_data(g: jax.Array, w: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    """Convolves the spread-out cotangent with reversed taps, which XLA takes for backward-data."""
    axes, spatial = geometry.axes, "DHW"[-geometry.rank :]
    by_group = w.reshape(*w.shape[:-1], geometry.groups, -1)
    w = lax.collapse(by_group.swapaxes(-3, -2), -3, -1)
    return lax.conv_general_dilated(
        g,
        lax.rev(w, range(geometry.rank)),
        window_strides=[1] * geometry.rank,
        padding=[(a.span - 1 - a.low, a.size + a.low - (a.out - 1) * a.stride - 1) for a in axes],
        lhs_dilation=[axis.stride for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}OI", f"N{spatial}C"),
        feature_group_count=geometry.groups,
        **method.keywords,
    )


def _backward_data_scratch(geometry: Geometry) -> int:
    return lowerings.conv_scratch(geometry) + math.prod(geometry.y_shape)


BACKWARD_DATA = Lowering("one backward-data convolution", _backward_data, _backward_data_scratch)
