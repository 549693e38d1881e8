"""The gradient with respect to the input, as forward convolutions of the cotangent.

Input i = q * stride + p is read by tap j of output q + (p + low - j * dilation) / stride, where
that divides. So the inputs of one phase p are a stride-1 convolution of the cotangent with some of
the taps, reversed, and no work is spent on the zeros that a dilated cotangent would hold.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics import rounding
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import Layout, inverse
from jaxconv.xla import forward, padding
from jaxconv.xla.method import Strategy


@dataclasses.dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same window of the cotangent."""

    taps: np.ndarray  # For each phase, the forward taps that it uses.
    axis: Axis  # The convolution over the cotangent. Its kernel is 0 where no tap lands.


def _phases(axis: Axis) -> list[_Phases]:
    blocks = -(-axis.size // axis.stride)
    dilation = axis.dilation // math.gcd(axis.stride, axis.dilation)
    taps = np.arange(axis.kernel)[::-1]

    def describe(phase: int) -> tuple[Axis, np.ndarray]:
        offsets, remainders = np.divmod(phase + axis.low - taps * axis.dilation, axis.stride)
        offsets = offsets[remainders == 0].tolist()
        if not offsets:
            return Axis(kernel=0), taps[:0]
        low, high = -offsets[0], blocks + offsets[-1] - axis.out
        return Axis(axis.out, len(offsets), 1, dilation, low, high), taps[remainders == 0]

    described = map(describe, range(min(axis.stride, axis.size)))
    return [
        _Phases(np.stack([used for _, used in run]), window)
        for window, run in itertools.groupby(described, key=lambda pair: pair[0])
    ]


def input_gradient(
    g: jax.Array, w: jax.Array, spec: ConvSpec, platform: str, strategy: Strategy
) -> jax.Array:
    """The cotangent of x, from the cotangent `g` of the sums and channels-last weights."""
    geometry = spec.geometry
    if all(axis.mode == "zeros" for axis in geometry.axes):
        return _zero_padded_gradient(g, w, spec, platform, strategy)
    # Other modes copy x into the padding, so the padding's gradient is added back, unrounded.
    axes = tuple(axis.prepadded() for axis in geometry.axes)
    padded = spec.replace(geometry=geometry.replace(axes=axes), x_dtype=spec.numerics.accumulator)
    gradient = _zero_padded_gradient(g, w, padded, platform, strategy)
    order = spec.layout.data_axes(g.ndim)
    fold = jax.linear_transpose(
        lambda x: padding.pad(x.transpose(order), geometry.axes).transpose(inverse(order)),
        jax.ShapeDtypeStruct(spec.layout.stored(geometry.x_shape), gradient.dtype),
    )
    return rounding.cast(fold(gradient)[0], spec.x_dtype)


def _zero_padded_gradient(
    g: jax.Array, w: jax.Array, spec: ConvSpec, platform: str, strategy: Strategy
) -> jax.Array:
    geometry, rank = spec.geometry, spec.geometry.rank
    blocks = [-(-axis.size // axis.stride) for axis in geometry.axes]
    order = spec.layout.data_axes(g.ndim)

    def gradient_of(chosen: tuple[_Phases, ...]) -> jax.Array:
        """Returns (N, *blocks, *phases, C) for the phases chosen so far and all the rest."""
        if len(chosen) < rank:
            parts = [gradient_of((*chosen, each)) for each in _phases(geometry.axes[len(chosen)])]
            return jnp.concatenate(parts, axis=1 + rank + len(chosen))
        counts = [len(phases.taps) for phases in chosen]
        shape = (geometry.batch, *blocks, *counts, geometry.in_channels)
        if any(phases.axis.kernel == 0 for phases in chosen):
            return jnp.zeros(shape, spec.x_dtype)
        part = convolve(chosen).transpose(order)
        part = part.reshape(geometry.batch, *blocks, geometry.groups, *counts, -1)
        return jnp.moveaxis(part, 1 + rank, -2).reshape(shape)

    def convolve(chosen: tuple[_Phases, ...]) -> jax.Array:
        weights = _adjoint_weights(w, chosen, geometry.groups)
        adjoint = spec.replace(
            geometry=Geometry(
                geometry.batch,
                tuple(phases.axis for phases in chosen),
                geometry.out_channels,
                weights.shape[-1],
                geometry.groups,
            ),
            x_dtype=g.dtype.name,
            weight_layout=Layout.CHANNELS_LAST,
        ).with_numerics(out_dtype=spec.x_dtype)
        return forward.conv(g, weights, None, None, None, adjoint, platform, strategy)

    if all(axis.stride == 1 for axis in geometry.axes):
        return convolve(tuple(_phases(axis)[0] for axis in geometry.axes))
    by_phase = gradient_of(())
    pairs = [(1 + dimension, 1 + rank + dimension) for dimension in range(rank)]
    interleaved = by_phase.transpose(0, *itertools.chain(*pairs), 1 + 2 * rank).reshape(
        geometry.batch, *(by_phase.shape[a] * by_phase.shape[b] for a, b in pairs), -1
    )
    return interleaved[tuple(map(slice, geometry.x_shape))].transpose(inverse(order))


def _adjoint_weights(w: jax.Array, chosen: tuple[_Phases, ...], groups: int) -> jax.Array:
    """Weights from Cout to (groups, *phases, Cin/groups) channels."""
    rank = len(chosen)
    for dimension, phases in enumerate(chosen):
        w = jnp.take(w, phases.taps, axis=2 * dimension, mode="clip")
    w = w.reshape(*w.shape[:-1], groups, -1)  # (phase, tap) for each axis, in, group, out
    taps, phase_axes = range(1, 2 * rank, 2), range(0, 2 * rank, 2)
    w = w.transpose(*taps, 2 * rank + 2, 2 * rank + 1, *phase_axes, 2 * rank)
    return w.reshape(*w.shape[: rank + 1], -1)
