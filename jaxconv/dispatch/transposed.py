"""Running a transposed convolution: its adjoint's input gradient, and then the epilogue."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import epilogue, noise
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.layout import Layout
from jaxconv.spec.plan import Plan
from jaxconv.sums import contract
from jaxconv.sums import conv as sums
from jaxconv.xla import input_gradient, storage

_PASSES = ("w: sort the taps by phase", "output: interleave the phases, then steps 5 to 8")
_ALLOCATION_SLACK = 4096


def adjoint_weights(w: jax.Array, spec: ConvSpec) -> jax.Array:
    """(*K, Cout/groups, Cin)."""
    if spec.weight_layout is Layout.CHANNELS_FIRST:
        return w.transpose(spec.weight_layout.weight_axes(w.ndim))
    by_group = w.reshape(*w.shape[:-1], spec.geometry.groups, -1)
    return by_group.swapaxes(-1, -3).reshape(spec.adjoint().geometry.w_shape)


def _adjoint(spec: ConvSpec) -> ConvSpec:
    """With room kept for the passes, which hold whole blocks of `stride` outputs."""
    geometry, width = spec.geometry, formats.itemsize(spec.epilogue_dtype)
    positions = math.prod(axis.size + 2 * (axis.stride - 1) for axis in geometry.axes)
    outputs = geometry.batch * positions * geometry.out_channels
    elements = (3 + 2 * bool(spec.norm)) * outputs + 3 * math.prod(geometry.w_shape)
    if spec.layout is Layout.CHANNELS_FIRST:
        elements += math.prod(geometry.x_shape)
    return spec.adjoint().replace(reserved_bytes=elements * width + _ALLOCATION_SLACK)


def plan(spec: ConvSpec, platform: str, forward: Callable[[ConvSpec], Plan]) -> Plan:
    """`forward` plans an ordinary convolution. The tile is that of the costliest phases."""
    adjoint = _adjoint(spec.with_batch(max(spec.geometry.batch, 1)))
    if sums.is_needed(spec):
        dtypes, contraction = (spec.x_dtype, spec.w_dtype), sums.as_contraction(adjoint)
        loop = contract.bilinear_loop(dtypes, "x", contraction, platform, adjoint.reserved_bytes)
        plans = [loop.plan()]
    else:
        plans = list(map(forward, input_gradient.phase_specs(adjoint, spec.x_dtype)))
    idle = Plan("nothing", spec.geometry.y_shape, adjoint.reserved_bytes)
    costliest = max(plans, key=lambda each: each.workspace_bytes, default=idle)
    return Plan(
        f"{costliest.method}, by phase",
        costliest.tile,
        costliest.workspace_bytes,
        (*costliest.extra_passes, *_PASSES),
        costliest.cost,
    )


def conv(
    operands: Operands, spec: ConvSpec, platform: str, forward: input_gradient.Forward
) -> list[jax.Array]:
    x, w, bias, residual, gamma, _, key = operands
    adjoint, shape, channels = _adjoint(spec), spec.out_shape, (spec.channel_axis,)
    w = storage.read(lambda w, _: adjoint_weights(w, spec), w, None)
    if sums.is_needed(spec):
        contraction = sums.as_contraction(adjoint)
        total = contract.bilinear(x, w, "x", contraction, platform, adjoint.reserved_bytes)
    else:
        total = input_gradient.by_phase(x, w, adjoint, forward)
    if bias is not None:
        bias = jnp.expand_dims(bias, [axis for axis in range(x.ndim) if axis not in channels])
    if spec.numerics.is_portable:
        total = lax.optimization_barrier(total)
    bits = None if key is None else noise.at(key, noise.flat_index(shape, (0,) * x.ndim, shape))
    results = epilogue.apply(total.reshape(shape), bias, residual, gamma, channels, spec, bits)
    return list(map(storage.written_out, results))
