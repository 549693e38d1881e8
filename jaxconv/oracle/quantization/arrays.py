"""The oracle's `quantize` and `dequantize`, in float64 with each rounding written out."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxconv.ops.quantized.array import Quantized
from jaxconv.oracle.rounding import format_limits, round_to, store, to_whole, widen
from jaxconv.spec.numerics import RoundingName
from jaxconv.spec.quantization.axes import Axes
from jaxconv.spec.quantization.recipes import Recipe
from jaxconv.spec.quantization.scales import scale_shape, with_rank

_MX_EXPONENTS = -127, 127


def range_of(format: str) -> tuple[float, float]:
    if "int" in format:
        info = ml_dtypes.iinfo(np.dtype(format))
        return int(info.min), int(info.max)
    largest = format_limits(format)[2]
    return -largest, largest


def _cells(count: int, size: int, block_size: int | None) -> np.ndarray:
    """Returns the index of the scale of each place along an axis."""
    return np.arange(size) // (1 if count == size else size if count == 1 else block_size or 1)


def spread(part: Any, shape: Sequence[int], block_size: int | None) -> np.ndarray:
    """Returns scales or zero points in float64, repeated over their blocks."""
    array = widen(part).astype(float).reshape(with_rank(np.shape(part), len(shape)))
    for axis, size in enumerate(shape):
        if array.shape[axis] != 1:
            array = array.take(_cells(array.shape[axis], size, block_size), axis)
    return array


def at(part: Any, shape: Sequence[int], block_size: int | None, index: np.ndarray) -> np.ndarray:
    """Returns the scales or zero points of the elements with these flat indices."""
    own = with_rank(np.shape(part), len(shape))
    where = zip(np.unravel_index(index, tuple(shape) or (1,)), own, shape, strict=False)
    cells = tuple(_cells(count, size, block_size)[place] for place, count, size in where)
    return np.broadcast_to(widen(part).astype(float).reshape(own)[cells], index.shape)


def _greatest(x: np.ndarray, counts: Sequence[int], block_size: int | None) -> np.ndarray:
    """Returns the greatest value, or 0, for each scale. NaN is greater than all."""
    for axis, (count, size) in enumerate(zip(counts, x.shape, strict=True)):
        if count == 1 or size == 0:
            x = x.max(axis, initial=0, keepdims=True).repeat(count, axis)
        elif count != size:
            x = np.maximum.reduceat(x, np.arange(0, size, block_size), axis)
    return np.maximum(x, 0)


def _as_scale(needed: np.ndarray, span: np.ndarray, format: str) -> np.ndarray:
    fraction_bits, least_exponent, _ = format_limits(format)
    least = 2.0 ** max(least_exponent - fraction_bits, -126)
    return np.where(span == 0, 1, np.maximum(round_to(needed, format, saturate=True), least))


@np.errstate(all="ignore")
def find_scales(x: np.ndarray, recipe: Recipe, counts: Sequence[int], wide: str) -> Quantized:
    """Returns a `Quantized` of no values, whose scales have the shape `counts`."""
    above, below = (_greatest(each, counts, recipe.block_size) for each in (x, -x))
    size, (least, most) = np.maximum(above, below), range_of(recipe.format)
    span, steps = (
        (round_to(above + below, wide), most - least) if recipe.zero_point else (size, most)
    )
    needed = round_to(np.where(np.isfinite(span), span / steps, size / (steps / 2)), wide)
    tensor_scale = None
    if recipe.has_tensor_scale:
        whole = np.where(np.isfinite(size), span, 0).max(initial=0, keepdims=True)
        quotient = round_to(whole / (steps * format_limits(recipe.scale_format)[2]), wide)
        tensor_scale = _as_scale(quotient, whole, "float32")
        needed = round_to(needed / tensor_scale, wide)
    if recipe.scale_format.endswith("fnu"):
        exponent = np.where(size > 0, np.frexp(size)[1] - np.frexp(most)[1], -np.inf)
        scale = 2.0 ** np.clip(exponent, *_MX_EXPONENTS)
    else:
        scale = _as_scale(needed, span, recipe.scale_format)
    scale, zero_point = np.where(np.isfinite(size), scale, np.nan), None
    if recipe.zero_point:
        whole_scale = scale if tensor_scale is None else round_to(scale * tensor_scale, "float32")
        above_least = np.nan_to_num(np.rint(round_to(below / whole_scale, wide)))
        zero_point = store(above_least + least, recipe.dtype)
    return Quantized(
        None,
        store(scale, recipe.scale_format),
        zero_point,
        None if tensor_scale is None else store(tensor_scale, "float32"),
        recipe.block_size,
    )


def values_of(
    steps: np.ndarray,
    zero_point: np.ndarray | float,
    recipe: Recipe,
    rounding: RoundingName = "nearest",
    saturate: bool = True,
    noise: np.ndarray | None = None,
) -> np.ndarray:
    """Returns the stored values of real ones that have been divided by their scales."""
    if recipe.is_integer:
        whole = to_whole(np.where(np.isnan(steps), 0, steps), rounding, noise)
        return store(whole + zero_point, recipe.dtype)
    rounded = store(round_to(steps, recipe.format, rounding, saturate, noise), recipe.format)
    return store(rounded, recipe.dtype)


@np.errstate(all="ignore")
def quantize(
    x: np.ndarray,
    recipe: Recipe,
    axes: Sequence[int] = (),
    given: Quantized | None = None,
    **how: Any,
) -> Quantized:
    """Returns x quantised with `given` scales, or its own. `how` is for `values_of`."""
    wide, real = "float64" if x.dtype == np.float64 else "float32", widen(x)
    q = given or find_scales(real, recipe, scale_shape(x.shape, axes, recipe.block_size), wide)
    scale = round_to(spread(q.scale, x.shape, q.block_size), wide)
    if q.tensor_scale is not None:
        scale = round_to(scale * widen(q.tensor_scale), wide)
    steps = np.where(np.isnan(scale) & (given is None), 0, round_to(real / scale, wide))
    points = 0.0 if q.zero_point is None else spread(q.zero_point, x.shape, q.block_size)
    zero_point = None if q.zero_point is None else store(q.zero_point, recipe.dtype)
    values = values_of(steps, points, recipe, **how)
    return Quantized(values, q.scale, zero_point, q.tensor_scale, q.block_size)


def centred(q: Quantized) -> np.ndarray:
    values = widen(q.values).astype(float)
    return values if q.zero_point is None else values - spread(q.zero_point, q.shape, q.block_size)


@np.errstate(all="ignore")
def dequantize(q: Quantized, wide: str | None) -> np.ndarray:
    """Returns the real values in float64, with each product rounded to `wide` if that is given."""
    real = centred(q)
    for scale in (q.scale, q.tensor_scale):
        if scale is not None:
            real = round_to(real * round_to(spread(scale, q.shape, q.block_size), wide), wide)
    return real


def quantize_for_sums(x: np.ndarray, recipe: Recipe, own: Axes) -> Quantized:
    """Returns x quantised for one pass, with split axes. With blocks, each value has a scale."""
    x = x.reshape(own.split_shape(x.shape))
    if recipe.block_size is None:
        return quantize(x, recipe, own.kept if recipe.per_channel else ())
    last = range(x.ndim - len(own.summed), x.ndim)
    moved = np.moveaxis(x, own.summed, last)
    rows = moved.reshape(*moved.shape[: last.start], -1)
    q = quantize(rows, recipe, [last.start])

    def restored(part: np.ndarray | None) -> np.ndarray | None:
        if part is None:
            return None
        cells = _cells(part.shape[-1], rows.shape[-1], recipe.block_size)
        return np.moveaxis(part[..., cells].reshape(moved.shape), last, own.summed)

    whole = None if q.tensor_scale is None else q.tensor_scale.reshape(())
    return Quantized(restored(q.values), restored(q.scale), restored(q.zero_point), whole, 1)


def simulated(x: np.ndarray, recipe: Recipe, own: Axes) -> np.ndarray:
    """Returns x quantised for one pass and then dequantised, in float32 or float64."""
    wide = "float64" if x.dtype == np.float64 else "float32"
    return dequantize(quantize_for_sums(x, recipe, own), wide).reshape(x.shape).astype(wide)
