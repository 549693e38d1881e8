"""The gradient with respect to the input, as forward convolutions of the cotangent.

Input i = q * stride + p is read by tap j of output q + (p + low - j * dilation) / stride, where
that divides. So the inputs of one phase p are a stride-1 convolution of the cotangent with some of
the taps, reversed, and no work is spent on the zeros that a dilated cotangent would hold.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics import rounding
from jaxconv.spec import symbolic
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import Layout, inverse
from jaxconv.xla import padding, storage


@dataclasses.dataclass(frozen=True)
class _AxisPhases:
    """Consecutive phases of one axis that read the same window of the cotangent."""

    taps: np.ndarray  # For each phase, the forward taps that it uses.
    axis: Axis  # The convolution over the cotangent. Its kernel is 0 where no tap lands.


def _blocks(axis: Axis) -> int:
    return symbolic.ceil_div(axis.size, axis.stride)


def _axis_phases(axis: Axis) -> list[_AxisPhases]:
    dilation = axis.dilation // math.gcd(axis.stride, axis.dilation)
    taps = np.arange(axis.kernel)[::-1]

    def describe(phase: int) -> tuple[Axis, np.ndarray]:
        quotients, remainders = np.divmod(phase + axis.low - taps * axis.dilation, axis.stride)
        offsets = quotients[remainders == 0].tolist()
        if not offsets:
            return Axis(kernel=0), taps[:0]
        low, high = -offsets[0], _blocks(axis) + offsets[-1] - axis.out
        return Axis(axis.out, len(offsets), 1, dilation, low, high), taps[remainders == 0]

    described = map(
        describe, range(axis.stride if symbolic.is_any(axis.size) else min(axis.stride, axis.size))
    )
    return [
        _AxisPhases(np.stack([used for _, used in run]), window)
        for window, run in itertools.groupby(described, key=lambda pair: pair[0])
    ]


def _aligned(axis: Axis) -> Axis:
    """Returns the axis with some padding counted as input, if that takes fewer convolutions."""
    shift = axis.low % axis.stride
    moved = dataclasses.replace(axis, size=axis.size + shift, low=axis.low - shift)
    return min(axis, moved, key=lambda each: len(_axis_phases(each)))


@dataclasses.dataclass(frozen=True)
class Phase:
    """One stride-1 convolution of the cotangent, which gives the gradient of some phases of x.

    Attributes:
      taps: For each axis, the forward taps that each of those phases uses.
    """

    spec: ConvSpec
    taps: tuple[np.ndarray, ...]

    def weights(self, w: jax.Array) -> jax.Array:
        """Returns its weights, from Cout to (groups, *phases, Cin/groups) channels."""
        return storage.read(lambda w, _: self._rearranged(w), w, None)

    def _rearranged(self, w: jax.Array) -> jax.Array:
        rank = len(self.taps)
        for dimension, used in enumerate(self.taps):
            w = jnp.take(w, used, axis=2 * dimension, mode="clip")
        # (phase, tap) for each axis, and then (in, group, out).
        w = w.reshape(*w.shape[:-1], self.spec.geometry.groups, -1)
        taps, phase_axes = range(1, 2 * rank, 2), range(0, 2 * rank, 2)
        w = w.transpose(*taps, 2 * rank + 2, 2 * rank + 1, *phase_axes, 2 * rank)
        return w.reshape(*w.shape[: rank + 1], -1)


def _is_strided(spec: ConvSpec) -> bool:
    return any(axis.stride > 1 for axis in spec.geometry.axes)


def _has_taps(chosen: Sequence[_AxisPhases]) -> bool:
    return all(each.axis.kernel for each in chosen)


def phases(spec: ConvSpec, g_dtype: str) -> list[Phase]:
    """Returns the convolutions that make up the gradient of a zero-padded x."""
    geometry, found = spec.geometry, []
    common = spec.replace(
        x_dtype=g_dtype,
        layout=Layout.CHANNELS_LAST if _is_strided(spec) else spec.layout,
        weight_layout=Layout.CHANNELS_LAST,
    ).with_numerics(out_dtype=spec.x_dtype)
    choices = itertools.product(*(_axis_phases(_aligned(axis)) for axis in geometry.axes))
    for chosen in filter(_has_taps, choices):
        axes, taps = zip(*((each.axis, each.taps) for each in chosen), strict=True)
        channels = geometry.in_channels * math.prod(map(len, taps))
        own = Geometry(geometry.batch, axes, geometry.out_channels, channels, geometry.groups)
        found.append(Phase(common.replace(geometry=own), taps))
    return found


def phase_specs(spec: ConvSpec, g_dtype: str) -> list[ConvSpec]:
    return [phase.spec for phase in phases(spec, g_dtype)]


def arrange_cotangent(g: jax.Array, spec: ConvSpec) -> jax.Array:
    """Returns the cotangent in the layout that the `phases` read."""
    if not _is_strided(spec) or spec.layout is Layout.CHANNELS_LAST:
        return g
    return storage.written_out(g.transpose(spec.layout.data_axes(g.ndim)))


def interleave(parts: Sequence[jax.Array], spec: ConvSpec) -> jax.Array:
    """Returns the gradient of x, given the result of each of the `phases` in order."""
    if not _is_strided(spec):
        return parts[0]
    geometry, rank, remaining = spec.geometry, spec.geometry.rank, iter(parts)
    axes = [_aligned(axis) for axis in geometry.axes]
    blocks = [_blocks(axis) for axis in axes]

    def joined(chosen: tuple[_AxisPhases, ...]) -> jax.Array:
        """Returns (N, *blocks, *phases, C) for the phases chosen so far and all the rest."""
        if len(chosen) < rank:
            pieces = [joined((*chosen, each)) for each in _axis_phases(axes[len(chosen)])]
            return jnp.concatenate(pieces, axis=1 + rank + len(chosen))
        counts = [len(each.taps) for each in chosen]
        shape = (geometry.batch, *blocks, *counts, geometry.in_channels)
        if not _has_taps(chosen):
            return jnp.zeros(shape, spec.x_dtype)
        part = next(remaining).reshape(
            geometry.batch,
            *blocks,
            geometry.groups,
            *counts,
            geometry.in_channels // geometry.groups,
        )
        return jnp.moveaxis(part, 1 + rank, -2).reshape(shape)

    phased = joined(())
    pairs = [(1 + dimension, 1 + rank + dimension) for dimension in range(rank)]
    interleaved = phased.transpose(0, *itertools.chain(*pairs), 1 + 2 * rank).reshape(
        geometry.batch, *(phased.shape[a] * phased.shape[b] for a, b in pairs), geometry.in_channels
    )
    starts = [a.size - b.size for a, b in zip(axes, geometry.axes, strict=True)]
    return padding.cropped(interleaved, [0, *starts, 0], geometry.x_shape).transpose(
        inverse(spec.layout.data_axes(rank + 2))
    )


def _pads_with_zeros(spec: ConvSpec) -> bool:
    """Returns whether all the padding is zeros, of amounts that fix each phase's taps."""
    axes = spec.geometry.axes
    return all(axis.mode == "zeros" and not symbolic.is_any(axis.low) for axis in axes)


def with_zero_padding(spec: ConvSpec) -> ConvSpec:
    """Returns the spec if all its padding is zeros, or else one whose x includes the padding."""
    if _pads_with_zeros(spec):
        return spec
    geometry = spec.geometry.replace(axes=tuple(axis.prepadded() for axis in spec.geometry.axes))
    return spec.replace(geometry=geometry, x_dtype=spec.numerics.accumulator)


def fold_padding(gradient: jax.Array, spec: ConvSpec) -> jax.Array:
    """Returns the gradient of x, given that of `with_zero_padding(spec)`.

    Other modes copy x into the padding, so the padding's gradient is added back before rounding.
    """
    if _pads_with_zeros(spec):
        return gradient
    geometry, order = spec.geometry, spec.layout.data_axes(gradient.ndim)
    fold = jax.linear_transpose(
        lambda x: padding.pad(x.transpose(order), geometry.axes).transpose(inverse(order)),
        jax.ShapeDtypeStruct(spec.layout.stored(geometry.x_shape), gradient.dtype),
    )
    return rounding.cast(fold(gradient)[0], spec.x_dtype)
