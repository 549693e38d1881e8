"""`quantize`: floats to narrow values with scales."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxconv.numerics import bits, noise, placement, quantization
from jaxconv.ops import arrays, primitive
from jaxconv.ops.quantized import array, carriers
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.rules import mapped, transposition
from jaxconv.spec import checks, formats
from jaxconv.spec.numerics import ROUNDING_MODES, RoundingName
from jaxconv.spec.quantization import scales
from jaxconv.spec.quantization.recipes import Recipe, RecipeLike, parse_recipe


def quantize(
    x: ArrayLike,
    format: RecipeLike,
    *,
    axis: int | Sequence[int] | None = None,
    block_size: int | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    rounding: RoundingName = "nearest",
    saturate: bool = True,
    key: jax.Array | None = None,
    zero_clipped_gradient: bool = False,
) -> Quantized:
    """Returns x as narrow values with scales: `round(x / scale) + zero_point`.

    The bits are the same on every backend. The gradient goes straight through to x from
    `dequantize`, a convolution or `contract`, with the scales as constants.

    Args:
      x: A floating-point array.
      format: An fp8, fp6 or fp4 type, "int8", "uint8", "int4" or "uint4"; a named recipe such as
        "mxfp8", "mxfp6", "mxfp4" or "nvfp4"; or a `Recipe`.
      axis: With blocks, the axis that they run along, by default the last. Otherwise the axis that
        has a scale for each index; by default one scale serves the whole array. It may be several.
      block_size: The values that share a scale. The last block may be short.
      scale: The scales to use. By default they are found from each block's largest size.
      zero_point: With `scale`, the integers that stand for zero. Without it, whether to find them,
        which by default is done for unsigned formats.
      rounding: "nearest" (ties to even), "toward_zero" or "stochastic".
      saturate: Whether to clamp to the format's range. One with no inf or NaN always does.
      key: A random key, for stochastic rounding. The other modes do not read it.
      zero_clipped_gradient: Whether the gradient is zero where a value was clamped.
    """
    x = arrays.as_operand("x", x)
    formats.array_dtype("x", x)
    options: dict[str, Any] = {"axis": axis, "block_size": block_size}
    options |= {"scale": scale, "zero_point": zero_point}
    recipe, axes, given = read(x.shape, format, arrays.as_readable, **options)
    words = arrays.key_words(key, checks.choice("rounding", rounding, ROUNDING_MODES), x.shape)
    return run(
        x,
        given,
        words,
        recipe,
        axes,
        rounding,
        checks.boolean("saturate", saturate),
        checks.boolean("zero_clipped_gradient", zero_clipped_gradient),
    )


def read(
    shape: tuple[int, ...],
    format: object,
    accept: Any,
    *,
    axis: object = None,
    block_size: int | None = None,
    scale: Any = None,
    zero_point: Any = None,
) -> tuple[Recipe, tuple[int, ...], Quantized | None]:
    """Returns the recipe, its `scaled_axes`, and any given scales as a `Quantized` of no values."""
    recipe = parse_recipe("format", format)
    if block_size is not None:
        recipe = dataclasses.replace(recipe, block_size=block_size)
    axes = scales.scaled_axes(axis, recipe, len(shape))
    if isinstance(zero_point, bool) and not (zero_point and scale is not None):
        recipe, zero_point = dataclasses.replace(recipe, zero_point=zero_point), None
    if scale is None:
        if zero_point is not None:
            raise ValueError(
                f"zero_point={zero_point!r:.40} comes without a scale; pass both, or "
                "zero_point=True to have both found."
            )
        return recipe, axes, None
    _check_positive(scale)

    def shaped(name: str, value: Any) -> Any:
        value = accept(name, np.float32(value) if name == "scale" and _is_python(value) else value)
        own = value.shape
        if len(own) == len(axes) == 1 and recipe.block_size is None:  # One for each channel.
            own = (*own, *[1] * (len(shape) - 1 - axes[0]))
        own = scales.with_rank(own, len(shape))
        return value if own == value.shape else value.reshape(own)

    values = jax.ShapeDtypeStruct(shape, recipe.dtype)
    points = None if zero_point is None else shaped("zero_point", zero_point)
    given = Quantized(values, shaped("scale", scale), points, block_size=recipe.block_size)
    return recipe, axes, array.changed(given, values=None)


def _is_python(value: object) -> bool:
    return checks.is_finite(value) and not hasattr(value, "dtype")


def _check_positive(scale: Any) -> None:
    if isinstance(scale, jax.core.Tracer | jax.ShapeDtypeStruct):
        return
    numbers = np.asarray(scale)
    if numbers.dtype.kind in "iuf" or numbers.dtype.name in formats.FORMATS:
        numbers = numbers.astype(np.float64)
        if (wrong := numbers[(numbers <= 0) | np.isinf(numbers)]).size:
            raise ValueError(f"scale has {wrong[0]}; pass positive, finite numbers.")


def run(
    x: jax.Array,
    given: Quantized | None,
    key: jax.Array | None,
    recipe: Recipe,
    axes: tuple[int, ...],
    rounding: str = "nearest",
    saturate: bool = True,
    zero_clipped_gradient: bool = False,
) -> Quantized:
    """Returns the result of a checked call."""
    static = recipe, axes, rounding, saturate, zero_clipped_gradient
    if not isinstance(x, jax.core.Tracer):
        return _quantize(*lax.stop_gradient((x, given)), key, *static)[0]
    return array.with_carrier(*_with_carrier(x, given, key, static=static))


def constant(x: jax.Array, recipe: Recipe, axes: tuple[int, ...]) -> Quantized:
    """Returns x quantised in the default way, with no gradient."""
    return _quantize(lax.stop_gradient(x), None, None, recipe, axes, "nearest", True, False)[0]


def _check_linear(_: bool, given: Quantized | None, key: object, static: object) -> None:
    if any(jax.tree.leaves(given)):
        transposition.refuse("quantize", "its scale or zero point depends on the input")


@functools.partial(mapped.transposable, check_linear=_check_linear)
def _with_carrier(
    x: jax.Array, given: Quantized | None, key: jax.Array | None, static: tuple[Any, ...]
) -> tuple[Quantized, jax.Array]:
    q, is_clipped = _quantize(*lax.stop_gradient((x, given)), key, *static)
    carrier = carriers.carrying(quantization.widened(x, formats.widened(x.dtype.name)))
    if is_clipped is not None:
        carrier = lax.select(is_clipped, jnp.zeros_like(carrier), carrier)
    return q, carrier


@functools.partial(jax.jit, static_argnums=range(3, 8))
@primitive.with_standard_promotion
def _quantize(
    x: jax.Array,
    q: Quantized | None,
    key: jax.Array | None,
    recipe: Recipe,
    axes: tuple[int, ...],
    rounding: str,
    saturate: bool,
    finds_clipped: bool,
) -> tuple[Quantized, jax.Array | None]:
    (x, q), wide = bits.unfolded((x, q)), formats.widened(x.dtype.name)
    x, is_found = quantization.widened(x, wide), q is None
    if q is None:
        scale, zero_point, tensor_scale = quantization.find_scales(x, recipe, axes)
        scale = arrays.stored(scale, recipe.scale_format)
        q = Quantized(None, scale, zero_point, tensor_scale, recipe.block_size)
    scale = quantization.widened(q.scale, wide)
    if q.tensor_scale is not None:
        scale = quantization.product(scale, quantization.widened(q.tensor_scale, wide))
    scale, zero_point = quantization.expanded(scale, x.shape, q.block_size), q.zero_point
    if zero_point is not None:
        zero_point = quantization.expanded(zero_point.astype(np.int32), x.shape, q.block_size)
        q = array.changed(q, zero_point=q.zero_point.astype(recipe.dtype))
    steps = quantization.divide(x, scale)
    if is_found:  # The scale alone then says that the block is not a number.
        steps = jnp.where(bits.is_nan(scale), 0, steps)
    random_bits = noise.for_array(key, x.shape, placement.explicit_sharding(jax.typeof(x)))
    values = quantization.values_of(steps, zero_point, recipe, rounding, saturate, random_bits)
    is_clipped = quantization.is_clipped(steps, zero_point, recipe.format)
    return array.changed(q, values=values), is_clipped if finds_clipped else None
