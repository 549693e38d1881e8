"""The passes that turn an input gradient into a transposed convolution.

A transposed convolution is the input gradient of an ordinary one, its adjoint, and then an
epilogue. `dispatch/passes.py` runs that gradient.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import epilogue, noise
from jaxconv.spec import formats, symbolic
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.layout import Layout
from jaxconv.spec.plan import Plan
from jaxconv.xla import hardware, storage

_PASSES = ("w: sort the taps by phase", "output: interleave the phases, then apply the epilogue")
_ALLOCATION_SLACK = 4096


def adjoint_weights(w: jax.Array, spec: ConvSpec) -> jax.Array:
    """Returns the weights of the adjoint convolution, as (*K, Cout/groups, Cin)."""
    if spec.weight_layout is Layout.CHANNELS_FIRST:
        return w.transpose(spec.weight_layout.weight_axes(w.ndim))
    by_group = w.reshape(*w.shape[:-1], spec.geometry.groups, -1)
    return by_group.swapaxes(-1, -3).reshape(spec.adjoint().geometry.w_shape)


def adjoint_spec(spec: ConvSpec, platform: str) -> ConvSpec:
    """Returns the adjoint convolution, with workspace reserved for the passes around it."""
    geometry, width = spec.geometry, formats.itemsize(spec.epilogue_dtype)
    # The passes hold whole blocks of `stride` outputs.
    wraps = spec.is_circular_transposed
    sizes = (
        symbolic.larger(axis.size, axis.padded) if wraps else axis.size for axis in geometry.axes
    )
    positions = math.prod(
        n + 2 * (axis.stride - 1) for n, axis in zip(sizes, geometry.axes, strict=True)
    )
    outputs = geometry.batch * positions * geometry.out_channels
    elements = (5 if spec.norm else 3) * outputs + 3 * math.prod(geometry.w_shape)
    if spec.layout is Layout.CHANNELS_FIRST:
        elements += math.prod(geometry.x_shape)
    adjoint = spec.adjoint()
    is_fast = not spec.numerics.is_portable and geometry.rank <= 3
    if platform != "cpu" and is_fast and spec.next_rounding in formats.HALF_DTYPES:
        adjoint = adjoint.replace(x_dtype=spec.next_rounding)  # The library can round the sums.
    return adjoint.replace(
        reserved_bytes=spec.reserved_bytes + elements * width + _ALLOCATION_SLACK
    )


def plan(phases: Sequence[Plan], spec: ConvSpec, adjoint: ConvSpec) -> Plan:
    """Returns the plan of the phase that needs the most workspace, with the extra passes added."""
    idle = Plan("nothing", spec.geometry.y_shape, adjoint.reserved_bytes)
    largest = max(phases, key=lambda each: each.workspace_bytes, default=idle)
    return Plan(
        f"{largest.method}, by phase",
        largest.tile,
        largest.workspace_bytes,
        (*largest.extra_passes, *_PASSES),
        largest.cost,
        largest.arithmetic,
    )


def finish(total: jax.Array, operands: Operands, spec: ConvSpec, platform: str) -> list[jax.Array]:
    """Returns the results, given the sums of the whole output."""
    _, _, bias, residual, gamma, _, frequency, key = operands
    shape, channels = spec.out_shape, (spec.channel_axis,)
    others = [axis for axis in range(len(shape)) if axis not in channels]
    bias, frequency = (None if a is None else jnp.expand_dims(a, others) for a in (bias, frequency))
    as_lax, wide = hardware.follows_lax(spec.numerics, platform), formats.widened(total.dtype.name)
    if spec.numerics.is_portable or (total.dtype != wide and not as_lax):
        total = lax.optimization_barrier(total)
    bits = noise.for_array(key, shape)
    results = epilogue.apply(
        total.astype(wide).reshape(shape), bias, residual, gamma, channels, spec, bits, frequency
    )
    return results if as_lax else list(map(storage.written_out, results))
