"""The gradient with respect to the input, as forward convolutions of the cotangent.

Input i = q * stride + p is read by tap j of output q + (p + low - j * dilation) / stride, where
that divides. So the inputs of one phase p are a stride-1 convolution of the cotangent with some of
the taps, reversed, and no work is spent on the zeros that a dilated cotangent would hold.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import rounding
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import Layout, inverse
from jaxconv.xla import padding, storage

type Forward = Callable[[Operands, ConvSpec], list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same window of the cotangent."""

    taps: np.ndarray  # For each phase, the forward taps that it uses.
    axis: Axis  # The convolution over the cotangent. Its kernel is 0 where no tap lands.


def _blocks(axis: Axis) -> int:
    return -(-axis.size // axis.stride)


def _phases(axis: Axis) -> list[_Phases]:
    dilation = axis.dilation // math.gcd(axis.stride, axis.dilation)
    taps = np.arange(axis.kernel)[::-1]

    def describe(phase: int) -> tuple[Axis, np.ndarray]:
        offsets, remainders = np.divmod(phase + axis.low - taps * axis.dilation, axis.stride)
        offsets = offsets[remainders == 0].tolist()
        if not offsets:
            return Axis(kernel=0), taps[:0]
        low, high = -offsets[0], _blocks(axis) + offsets[-1] - axis.out
        return Axis(axis.out, len(offsets), 1, dilation, low, high), taps[remainders == 0]

    described = map(describe, range(min(axis.stride, axis.size)))
    return [
        _Phases(np.stack([used for _, used in run]), window)
        for window, run in itertools.groupby(described, key=lambda pair: pair[0])
    ]


def _aligned(axis: Axis) -> Axis:
    """The axis with some of its padding counted as input, if that takes fewer convolutions."""
    shift = axis.low % axis.stride
    moved = dataclasses.replace(axis, size=axis.size + shift, low=axis.low - shift)
    return min(axis, moved, key=lambda each: len(_phases(each)))


def _phase_spec(spec: ConvSpec, chosen: Iterable[_Phases], g_dtype: str) -> ConvSpec | None:
    """The convolution for one choice of phases, or None if no tap lands on them."""
    geometry, chosen = spec.geometry, tuple(chosen)
    if any(phases.axis.kernel == 0 for phases in chosen):
        return None
    axes = tuple(phases.axis for phases in chosen)
    channels = geometry.in_channels * math.prod(len(phases.taps) for phases in chosen)
    return spec.replace(
        geometry=Geometry(geometry.batch, axes, geometry.out_channels, channels, geometry.groups),
        x_dtype=g_dtype,
        weight_layout=Layout.CHANNELS_LAST,
    ).with_numerics(out_dtype=spec.x_dtype)


def phase_specs(spec: ConvSpec, g_dtype: str) -> list[ConvSpec]:
    """The convolutions that `by_phase` runs, one after another, if the padding is zeros."""
    if any(axis.stride > 1 for axis in spec.geometry.axes):
        spec = spec.replace(layout=Layout.CHANNELS_LAST)
    choices = itertools.product(*(_phases(_aligned(axis)) for axis in spec.geometry.axes))
    return [each for chosen in choices if (each := _phase_spec(spec, chosen, g_dtype))]


def with_padding_folded(zero_padded: Callable[[ConvSpec], jax.Array], spec: ConvSpec) -> jax.Array:
    """Returns the cotangent of x, given a function that finds it where all padding is zeros."""
    geometry = spec.geometry
    if all(axis.mode == "zeros" for axis in geometry.axes):
        return zero_padded(spec)
    # Other modes copy x into the padding, so the padding's gradient is added back, unrounded.
    axes = tuple(axis.prepadded() for axis in geometry.axes)
    padded = spec.replace(geometry=geometry.replace(axes=axes), x_dtype=spec.numerics.accumulator)
    gradient = zero_padded(padded)
    order = spec.layout.data_axes(gradient.ndim)
    fold = jax.linear_transpose(
        lambda x: padding.pad(x.transpose(order), geometry.axes).transpose(inverse(order)),
        jax.ShapeDtypeStruct(spec.layout.stored(geometry.x_shape), gradient.dtype),
    )
    return rounding.cast(fold(gradient)[0], spec.x_dtype)


def by_phase(g: jax.Array, w: jax.Array, spec: ConvSpec, forward: Forward) -> jax.Array:
    """Returns the cotangent of zero-padded x, from that of the sums and channels-last weights."""
    geometry, rank = spec.geometry, spec.geometry.rank
    axes = [_aligned(axis) for axis in geometry.axes]
    blocks, order = [_blocks(axis) for axis in axes], spec.layout.data_axes(g.ndim)

    def gradient_of(chosen: tuple[_Phases, ...]) -> jax.Array:
        """Returns (N, *blocks, *phases, C) for the phases chosen so far and all the rest."""
        if len(chosen) < rank:
            parts = [gradient_of((*chosen, each)) for each in _phases(axes[len(chosen)])]
            return jnp.concatenate(parts, axis=1 + rank + len(chosen))
        counts = [len(phases.taps) for phases in chosen]
        shape = (geometry.batch, *blocks, *counts, geometry.in_channels)
        if (part := convolve(chosen)) is None:
            return jnp.zeros(shape, spec.x_dtype)
        part = part.reshape(geometry.batch, *blocks, geometry.groups, *counts, -1)
        return jnp.moveaxis(part, 1 + rank, -2).reshape(shape)

    def convolve(chosen: tuple[_Phases, ...]) -> jax.Array | None:
        nonlocal g, w
        if (inner := _phase_spec(spec, chosen, g.dtype.name)) is None:
            return None
        weights = storage.read(lambda w, _: _adjoint_weights(w, chosen, geometry.groups), w, None)
        (part,) = forward(Operands(g, weights), inner)
        if spec.workspace_limit is not None:  # One at a time, so that they share a workspace.
            part, g, w = lax.optimization_barrier((part, g, w))
        return part

    if all(axis.stride == 1 for axis in axes):
        whole = convolve(tuple(_phases(axis)[0] for axis in axes))
        assert whole is not None
        return whole
    g, spec = g.transpose(order), spec.replace(layout=Layout.CHANNELS_LAST)
    phased = gradient_of(())
    pairs = [(1 + dimension, 1 + rank + dimension) for dimension in range(rank)]
    interleaved = phased.transpose(0, *itertools.chain(*pairs), 1 + 2 * rank).reshape(
        geometry.batch, *(phased.shape[a] * phased.shape[b] for a, b in pairs), -1
    )
    wanted = [slice(a.size - b.size, a.size) for a, b in zip(axes, geometry.axes, strict=True)]
    return interleaved[:, *wanted].transpose(inverse(order))


def _adjoint_weights(w: jax.Array, chosen: tuple[_Phases, ...], groups: int) -> jax.Array:
    """Weights from Cout to (groups, *phases, Cin/groups) channels."""
    rank = len(chosen)
    for dimension, phases in enumerate(chosen):
        w = jnp.take(w, phases.taps, axis=2 * dimension, mode="clip")
    w = w.reshape(*w.shape[:-1], groups, -1)  # (phase, tap) for each axis, in, group, out
    taps, phase_axes = range(1, 2 * rank, 2), range(0, 2 * rank, 2)
    w = w.transpose(*taps, 2 * rank + 2, 2 * rank + 1, *phase_axes, 2 * rank)
    return w.reshape(*w.shape[: rank + 1], -1)
