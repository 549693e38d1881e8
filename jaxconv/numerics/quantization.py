"""The arithmetic of scales, with the same bits on every backend. None of it has a gradient."""

import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import arithmetic, bits, rounding
from jaxconv.numerics.arithmetic import PORTABLE, Arrays
from jaxconv.numerics.portable import call
from jaxconv.spec import formats, symbolic
from jaxconv.spec.formats import FORMATS, INTEGER_FORMATS
from jaxconv.spec.quantization.recipes import Recipe

_BEYOND_ANY_INTEGER = 2.0**15
_LOW_BITS = 12  # Each part of a split scale then has room for the 9 bits of any value.


def divide(a: jax.Array, b: jax.Array | float) -> jax.Array:
    """Returns a / b, rounded once. A GPU's own float32 division is approximate."""
    return call.elementwise(operator.truediv, a, jnp.asarray(b, a.dtype))


def widened(array: jax.Array, dtype: str = "float32") -> jax.Array:
    if formats.is_integer(array.dtype.name):
        return array.astype(dtype)
    return array if array.dtype == dtype else arithmetic.convert(array, dtype)


def expanded(array: jax.Array, shape: Sequence[int], block_size: int | None) -> jax.Array:
    """Returns scales or zero points, repeated over their blocks so that they broadcast."""
    array = lax.expand_dims(array, range(len(shape) - array.ndim))
    for axis, size in enumerate(shape):
        if array.shape[axis] not in (1, size):
            assert block_size is not None
            sizes = (*array.shape[: axis + 1], block_size, *array.shape[axis + 1 :])
            repeated = jnp.broadcast_to(jnp.expand_dims(array, axis + 1), sizes)
            array = lax.slice_in_dim(lax.collapse(repeated, axis, axis + 2), 0, size, axis=axis)
    return array


def _largest(sizes: jax.Array, axes: Sequence[int], block: int | None) -> jax.Array:
    """Returns the greatest of some non-negative integers, for each scale."""
    if block is None:
        others = [axis for axis in range(sizes.ndim) if axis not in axes]
        return sizes.max(others, initial=0, keepdims=True)
    for axis in axes:
        before, size, after = sizes.shape[:axis], sizes.shape[axis], sizes.shape[axis + 1 :]
        count, widths = symbolic.ceil_div(size, block), [(0, 0, 0)] * sizes.ndim
        if count != 1:
            widths[axis] = 0, count * block - size, 0
            size = block
        padded = lax.pad(sizes, np.zeros((), sizes.dtype), widths)
        sizes = padded.reshape(*before, count, size, *after).max(axis + 1, initial=0)
    return sizes


def _positive_and_finite(scale: jax.Array, format: str) -> jax.Array:
    """Returns scales rounded to a format, as float32, and kept off zero and inf."""
    limits = FORMATS[format]
    least = max(limits.smallest, 2.0 ** FORMATS["float32"].min_exponent)
    rounded = bits.magnitude(rounding.round_to(scale, format, saturate=True))
    return widened(bits.to_float(jnp.maximum(rounded, bits.constant(least, scale.dtype))))


def _power_of_two(size: jax.Array, format: str) -> jax.Array:
    """Returns the MX scale: 2**floor(log2(size)), over the format's largest power of two."""
    source, limits = FORMATS[size.dtype.name], FORMATS[formats.E8M0]
    exponent = (bits.of(size) >> source.fraction_bits) - source.max_exponent
    exponent -= int(math.log2(range_of(format)[1]))
    code = jnp.clip(exponent, limits.min_exponent, limits.max_exponent) - limits.min_exponent
    return widened(lax.bitcast_convert_type(code.astype(np.uint8), formats.E8M0))


def range_of(format: str) -> tuple[float, float]:
    return INTEGER_FORMATS.get(format) or (-FORMATS[format].largest, FORMATS[format].largest)


def find_scales(
    x: jax.Array, recipe: Recipe, axes: Sequence[int]
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Returns the float32 scales, the int32 zero points and the tensor's scale, for wide floats."""
    sizes, (least, most) = bits.magnitude(x), range_of(recipe.format)

    def largest(of: jax.Array) -> jax.Array:
        return bits.to_float(_largest(of, axes, recipe.block_size))

    span = size = largest(sizes)
    if recipe.zero_point:
        below = largest(jnp.where(bits.of(x) < 0, sizes, 0))
        span, most = PORTABLE.add(largest(jnp.where(bits.of(x) < 0, 0, sizes)), below), most - least
    is_finite, tensor_scale = bits.is_finite(size), None
    if recipe.has_tensor_scale:
        finite = jnp.where(is_finite, bits.of(span), 0)
        whole = bits.to_float(_largest(finite, (), None))
        tensor_scale = divide(whole, most * FORMATS[recipe.scale_format].largest)
        tensor_scale = _positive_and_finite(_one_if_zero(whole, tensor_scale), "float32")
    if recipe.scale_format == formats.E8M0:
        scale = _power_of_two(size, recipe.format)
    else:
        scale = divide(span, most)
        if recipe.zero_point:  # The span itself may overflow.
            scale = jnp.where(bits.is_finite(span), scale, divide(size, most / 2))
        if tensor_scale is not None:
            scale = divide(scale, widened(tensor_scale, x.dtype.name))
        scale = _positive_and_finite(_one_if_zero(span, scale), recipe.scale_format)
    scale = jnp.where(is_finite, scale, np.float32(np.nan))
    if not recipe.zero_point:
        return scale, None, tensor_scale
    steps = divide(below, widened(product(scale, tensor_scale), x.dtype.name))
    return scale, to_integers(steps, jnp.int32(least), recipe.format, "nearest", None), tensor_scale


def _one_if_zero(size: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.where(bits.of(size) == 0, np.ones((), scale.dtype), scale)


def product(first: jax.Array, second: jax.Array | None) -> jax.Array:
    return first if second is None else PORTABLE.multiply(first, second)


def to_integers(
    steps: jax.Array, zero_point: jax.Array | None, format: str, mode: str, noise: jax.Array | None
) -> jax.Array:
    """Returns int32 values: the steps rounded, plus the zero point, and then clamped."""
    bounded = jnp.minimum(bits.magnitude(steps), bits.constant(_BEYOND_ANY_INTEGER, steps.dtype))
    steps = bits.to_float(jnp.where(bits.is_nan(steps), 0, bounded | bits.sign(steps)))
    whole = rounding.to_integer(steps, mode, noise).astype(np.int32)
    whole = whole if zero_point is None else whole + zero_point.astype(np.int32)
    return jnp.clip(whole, *INTEGER_FORMATS[format])


def values_of(
    steps: jax.Array,
    zero_point: jax.Array | None,
    recipe: Recipe,
    mode: str = "nearest",
    saturate: bool = True,
    noise: jax.Array | None = None,
) -> jax.Array:
    """Returns the stored values of floats that have been divided by their scales."""
    if recipe.is_integer:
        return to_integers(steps, zero_point, recipe.format, mode, noise).astype(recipe.dtype)
    rounded = rounding.round_to(steps, recipe.format, mode, saturate, noise)
    if FORMATS[recipe.format].specials == "finite":
        rounded = jnp.where(bits.is_nan(rounded), 0, rounded)
    return arithmetic.convert(rounded, recipe.dtype)


def is_clipped(steps: jax.Array, zero_point: jax.Array | None, format: str) -> jax.Array:
    """Returns where floats, divided by their scales, lie over half a step outside the format."""
    if format in INTEGER_FORMATS:
        least, most = INTEGER_FORMATS[format]
        shifted = steps if zero_point is None else steps + zero_point.astype(steps.dtype)
        return (shifted < least - 0.5) | (shifted > most + 0.5)
    limits = FORMATS[format]
    return jnp.abs(steps) > limits.largest + 2.0 ** (limits.max_exponent - limits.fraction_bits - 1)


def centred(values: jax.Array, zero_point: jax.Array | None) -> jax.Array:
    """Returns integers less their zero point, as int16, or else the values themselves."""
    return values if zero_point is None else values.astype(np.int16) - zero_point.astype(np.int16)


def split(scale: jax.Array) -> Arrays:
    """Returns two parts of float32 scales, of one sign, whose products with any value are exact."""
    high = bits.to_float(bits.of(scale) >> _LOW_BITS << _LOW_BITS)
    # A part of zero would turn an inf into NaN.
    is_short = (bits.of(high) == bits.of(scale)) | ~bits.is_finite(scale)
    half = PORTABLE.multiply(scale, jnp.float32(0.5))
    return jnp.where(is_short, half, high), jnp.where(is_short, half, PORTABLE.add(scale, -high))
