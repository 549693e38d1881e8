"""An operand as a sum reads it: values, with scales that go inside the sum or outside it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import placement, quantization
from jaxconv.ops.quantized import array, carriers, quantize
from jaxconv.ops.quantized.arguments import is_outside
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.rules import mapped
from jaxconv.spec import formats
from jaxconv.spec.layout import inverse
from jaxconv.spec.quantization import scales
from jaxconv.spec.quantization.axes import Axes, Spec, axes_of
from jaxconv.spec.quantization.recipes import Recipe


class Factor(NamedTuple):
    """One operand. The zero point and `inner` broadcast to the values, and `outer` to the result.

    Attributes:
      inner: Scales that differ between the terms of a sum.
      outer: Scales that all its terms share.
      has_long_scales: Whether the product of a value and `inner` may not fit in float32.
    """

    values: jax.Array
    zero_point: jax.Array | None = None
    inner: jax.Array | None = None
    outer: jax.Array | None = None
    has_long_scales: bool = False

    @property
    def is_integer(self) -> bool:
        return formats.is_integer(self.values.dtype.name) and self.inner is None


def _on_result(scale: jax.Array, own: Axes, spec: Spec) -> jax.Array:
    """Returns scales with the operand's split axes, rearranged to broadcast to the result."""
    y, wide = axes_of(spec, "y"), formats.widened(spec.numerics.accumulator)
    sizes = dict(zip(own.labels, scale.shape, strict=True))
    kept = [own.labels.index(label) for label in y.labels if label in own.labels]
    order = [*kept, *(axis for axis in range(scale.ndim) if axis not in kept)]
    shape = [sizes.get(label, 1) for label in y.labels]
    scale = quantization.widened(scale, wide).transpose(order).reshape(shape)
    if (axis := y.split) is None:
        return scale
    if shape[axis : axis + 2] != [1, 1]:
        shape[axis : axis + 2] = y.split_shape(spec.out_shape)[axis : axis + 2]
    return lax.collapse(jnp.broadcast_to(scale, shape), axis, axis + 2)


def _with_tensor_scale(factor: Factor, q: Quantized, spec: Spec) -> Factor:
    if q.tensor_scale is None:
        return factor
    wide = formats.widened(spec.numerics.accumulator)
    whole = quantization.widened(q.tensor_scale, wide).reshape([1] * len(spec.out_shape))
    return factor._replace(outer=quantization.product(whole, factor.outer))


def of_quantized(q: Quantized, name: str, spec: Spec) -> Factor:
    own, factor = axes_of(spec, name), Factor(q.values, array.zero_points(q))
    if not is_outside(q, own):
        factor = _with_inner(factor, _expanded(q.scale, q), q)
    elif q.scale is not None:
        shape = own.split_shape(scales.with_rank(q.scale.shape, q.ndim))
        factor = factor._replace(outer=_on_result(q.scale.reshape(shape), own, spec))
    return _with_tensor_scale(factor, q, spec)


def _expanded(scale: jax.Array, q: Quantized) -> jax.Array:
    return quantization.expanded(quantization.widened(scale), q.shape, q.block_size)


def _with_inner(factor: Factor, inner: jax.Array, q: Quantized) -> Factor:
    return factor._replace(inner=inner, has_long_scales=q.scale.dtype.itemsize >= 4)


def _quantized_for_sums(x: jax.Array, recipe: Recipe, own: Axes) -> Quantized:
    """Returns x quantised. It is split, and with blocks its summed axes are last, as one."""
    x = x.reshape(own.split_shape(x.shape))
    if recipe.block_size is None:
        return quantize.constant(x, recipe, own.kept if recipe.per_channel else ())
    x, others = x.transpose(own.summed_last), x.ndim - len(own.summed)
    rows = x.reshape(*x.shape[:others], math.prod(x.shape[others:]))
    return quantize.constant(rows, recipe, (others,))


def _in_place(part: jax.Array, q: Quantized, like: jax.Array, own: Axes) -> jax.Array:
    """Returns an array that broadcasts to `_quantized_for_sums`'s values, in x's own axes."""
    if all(size == 1 for size in part.shape):
        return part.reshape([1] * like.ndim)
    part, split = jnp.broadcast_to(part, q.shape), own.split_shape(like.shape)
    if q.block_size is not None:
        part = part.reshape([split[axis] for axis in own.summed_last])
        part = part.transpose(inverse(own.summed_last))
    return part.reshape(like.shape)


def of_recipe(x: jax.Array, recipe: Recipe, name: str, spec: Spec) -> Factor:
    own = axes_of(spec, name)
    q = _quantized_for_sums(quantization.widened(x, formats.widened(x.dtype.name)), recipe, own)
    factor = Factor(_in_place(q.values, q, x, own))
    if (points := array.zero_points(q)) is not None:
        factor = factor._replace(zero_point=_in_place(points, q, x, own))
    if q.block_size is None:
        factor = factor._replace(outer=_on_result(q.scale, own, spec))
    else:
        factor = _with_inner(factor, _in_place(_expanded(q.scale, q), q, x, own), q)
    return _with_tensor_scale(factor, q, spec)


@mapped.straight_through
def simulated(x: jax.Array, *, recipe: Recipe, own: Axes) -> jax.Array:
    """Returns x quantised for one pass and then dequantised, with a straight-through gradient."""
    wide = formats.widened(x.dtype.name)
    x = quantization.widened(x, wide)

    def rounded(x: jax.Array) -> jax.Array:
        q = _quantized_for_sums(x, recipe, own)
        return _in_place(array.real_values(q, None, wide), q, x, own)

    real = placement.left_to_xla(rounded, placement.entries(jax.typeof(x)), lax.stop_gradient(x))
    return carriers.with_tangent_of(real, x)
