"""The `pallas` implementation's sums of tangents and cotangents, and the passes around them.

Tensor cores multiply half precision, but a cotangent that has been through a norm or activation is
float32, unless `cotangents` rounds it. So a wider operand is written exactly as a sum of bfloat16
terms, which become more channels.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import rounding
from jaxconv.pallas import conv, operands, weight_tiling
from jaxconv.pallas.hopper import cdiv, round_up
from jaxconv.pallas.weight_tiling import TILE_CHANNELS, WeightTiling
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.geometry import Axis
from jaxconv.spec.numerics import Numerics
from jaxconv.spec.target import Target


def _half_terms(
    arrays: Sequence[jax.Array], targets: Sequence[str | None]
) -> list[list[jax.Array]]:
    """Rounds the operands, and returns each as terms of one half-precision type."""
    names = [
        formats.after_rounding(a.dtype.name, to) for a, to in zip(arrays, targets, strict=True)
    ]
    dtype = formats.half_dtype(*names)
    rounded = map(rounding.round_operand, arrays, targets, [dtype or "float32"] * len(arrays))
    if dtype:
        return [[each] for each in rounded]
    return list(map(rounding.bfloat16_terms, rounded, names))


def sums(given: Operands, spec: ConvSpec, target: Target) -> list[jax.Array]:
    """Returns the sums from the forward kernel, for operands of any type. w is channels-last."""
    if operands.why_not_types(dtype := spec.numerics.out_dtype):
        (wide,) = sums(given, spec.with_numerics(out_dtype="float32"), target)
        return [rounding.cast(wide, dtype)]
    if formats.half_dtype(*spec.operand_formats):
        return conv.conv(given, spec, target)
    xs, ws = zip(*itertools.product(*_half_terms(given[:2], spec.numerics.operands)), strict=True)
    x, w = jnp.concatenate(xs, spec.channel_axis), jnp.concatenate(ws, -2)
    longer = spec.replace(
        geometry=spec.geometry.replace(in_channels=w.shape[-2]),
        numerics=Numerics(out_dtype=dtype).resolved("bfloat16", "bfloat16"),
        x_dtype="bfloat16",
        w_dtype="bfloat16",
    )
    return conv.conv(Operands(x, w), longer, target)


def _is_written_out(axis: Axis, dimension: int) -> bool:
    return not operands.kernel_pads(axis, dimension) or (dimension > 0 and axis.stride > 1)


def tiling_for(spec: ConvSpec, target: Target) -> WeightTiling:
    axes = operands.with_padding_written(spec, _is_written_out)
    return weight_tiling.choose(spec.geometry.replace(axes=axes), target.multiprocessors)


def _images(volume: jax.Array, strides: Sequence[int]) -> jax.Array:
    """Returns the kernel's input: images for each phase of the strides, as copies cannot skip."""
    items, frames, *plane, channels = volume.shape
    sizes = (*map(round_up, plane, strides), round_up(channels, TILE_CHANNELS))
    volume = operands.padded_to(volume, (items, frames, *sizes))
    height, width = map(cdiv, plane, strides)
    phased = volume.reshape(items * frames, height, strides[0], width, strides[1], -1)
    phased = phased.transpose(2, 4, 0, 1, 3, 5)
    return phased.reshape(-1, height, width, sizes[-1] // TILE_CHANNELS, TILE_CHANNELS)


def weight_gradient(x: jax.Array, g: jax.Array, spec: ConvSpec, target: Target) -> jax.Array:
    """Returns the channels-last cotangent of w, from the cotangent `g` of the sums."""
    from jaxconv.pallas import weight_kernel  # Importing Pallas is slow.

    xs, gs = _half_terms((x, g), (spec.numerics.operands[0], None))
    x = operands.as_volume(jnp.concatenate(xs, spec.channel_axis), spec, _is_written_out)
    g = operands.as_volume(jnp.concatenate(gs, spec.channel_axis), spec)
    wider = dataclasses.replace(spec.geometry, in_channels=x.shape[-1], out_channels=g.shape[-1])
    tiling = tiling_for(spec.replace(geometry=wider), target)
    strides = [axis.stride for axis in tiling.geometry.axes[1:]]
    partials = weight_kernel.partial_sums(
        _images(x, strides), _images(g, (1, 1)), tiling, target.interpreter
    )
    total = lax.slice(operands.sum_in_order(partials), (0,) * 5, tiling.geometry.w_shape)
    *kernel, inputs, outputs = spec.geometry.w_shape
    by_term = total.reshape(-1, len(xs), inputs, len(gs), outputs).transpose(1, 3, 0, 2, 4)
    total = operands.sum_in_order(by_term.reshape(-1, *kernel, inputs, outputs))
    return rounding.cast(total, spec.w_dtype)
