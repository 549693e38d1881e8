"""The `pallas` implementation: what it supports, and the passes around its kernel."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxconv.numerics import rounding
from jaxconv.pallas.config import TileConfig, choose_config, round_up, volume_axes
from jaxconv.pallas.operands import addressable, padded_to, why_not_types
from jaxconv.pallas.target import Target
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.geometry import Axis
from jaxconv.spec.layout import Layout, inverse
from jaxconv.spec.plan import Plan
from jaxconv.xla import padding

_ALLOCATION_SLACK = 256  # XLA aligns each buffer, and keeps a few bytes of its own.


def why_unsupported(spec: ConvSpec, target: Target) -> str | None:
    x_format, w_format = spec.operand_formats
    if spec.geometry.groups != 1:
        return f"the kernel has no grouped form (groups={spec.geometry.groups})"
    if spec.numerics.is_portable:
        return (
            "the kernel sums in the hardware's order, which is not accumulate="
            f"{spec.numerics.accumulate!r}; pass implementation='xla'"
        )
    if spec.numerics.rounding == "stochastic":
        return "the kernel has no rounding='stochastic'; pass implementation='xla'"
    dtypes = (spec.bias_dtype, spec.residual_dtype, spec.gamma_dtype)
    if reason := why_not_types(spec.x_dtype, *dtypes, spec.epilogue_dtype, spec.numerics.out_dtype):
        return reason
    if x_format != w_format or x_format not in formats.HALF_DTYPES:
        return (
            f"the kernel multiplies float16 by float16 or bfloat16 by bfloat16, not {x_format} by "
            f"{w_format}; Numerics(operands='bfloat16') or 'float16' rounds both"
        )
    if not spec.is_transposed and _config(spec).stages == 0:
        return (
            f"a norm over {spec.geometry.out_channels} channels does not fit in the kernel's "
            "shared memory; leave it out, and pass the result to rms_norm"
        )
    return target.why_not_hopper()


def _kernel_spec(spec: ConvSpec) -> ConvSpec:
    """The 3-D problem that is left for the kernel after the preparing passes."""
    geometry = spec.geometry.replace(
        axes=tuple(
            axis if _kernel_pads(axis, dimension) else axis.prepadded()
            for dimension, axis in enumerate(volume_axes(spec))
        ),
        in_channels=addressable(spec.geometry.in_channels, spec.x_dtype),
        out_channels=addressable(
            spec.geometry.out_channels, spec.numerics.out_dtype, spec.residual_dtype
        ),
    )
    last = Layout.CHANNELS_LAST
    return spec.replace(geometry=geometry, layout=last, weight_layout=last)


def _kernel_pads(axis: Axis, dimension: int) -> bool:
    return axis.mode == "zeros" or (axis.mode == "replicate" and dimension == 0)


def _weight_shape(spec: ConvSpec) -> tuple[int, int, int]:
    """Weights are copied in whole swizzle tiles."""
    geometry, swizzled = spec.geometry, choose_config(spec).weight_swizzle_channels
    return (
        geometry.taps,
        round_up(geometry.in_channels, 8),
        round_up(geometry.out_channels, swizzled),
    )


def _vector_shape(spec: ConvSpec) -> tuple[int]:
    """The bias and gamma are read without a bounds check, for whole tiles."""
    return (round_up(spec.geometry.out_channels, choose_config(spec).out_channels),)


def _config(spec: ConvSpec) -> TileConfig:
    return choose_config(_kernel_spec(spec), 3 - spec.geometry.rank if spec.has_history else None)


def plan(spec: ConvSpec, target: Target) -> Plan:
    del target
    inner = _kernel_spec(spec)
    config, before, after = _config(spec), spec.geometry, inner.geometry
    passes, needed = [], spec.reserved_bytes + _ALLOCATION_SLACK

    def add_pass(name: str, shape: Sequence[int], dtype: str, work: dict[str, bool]) -> None:
        nonlocal needed
        if any(work.values()):
            passes.append(f"{name}: {', '.join(what for what, done in work.items() if done)}")
            needed += math.prod(shape) * formats.itemsize(dtype) + _ALLOCATION_SLACK

    transposed = spec.layout is Layout.CHANNELS_FIRST
    uneven = after.out_channels != before.out_channels
    x_work = {
        "transpose": transposed,
        "write out padding": after.axes != volume_axes(spec),
        f"pad to {after.in_channels} channels": after.in_channels != before.in_channels,
    }
    add_pass("x", after.x_shape, spec.x_dtype, x_work)
    if config.time_axis is not None:
        shape = list(after.x_shape)
        shape[1 + config.time_axis] = before.axes[0].low
        add_pass("history", shape, spec.x_dtype, x_work)
    w_work = {
        "transpose": spec.weight_layout is Layout.CHANNELS_FIRST,
        f"round to {spec.operand_formats[1]}": spec.w_dtype != spec.operand_formats[1],
        "pad channels": _weight_shape(inner)[1:] != before.w_shape[-2:],
    }
    add_pass("w", _weight_shape(inner), spec.w_dtype, w_work)
    for name, dtype in (("bias", spec.bias_dtype), ("gamma", spec.gamma_dtype)):
        padded = dtype is not None and _vector_shape(inner) != (before.out_channels,)
        add_pass(name, _vector_shape(inner), dtype or "", {"pad channels": padded})
    if spec.residual_dtype:
        work = {"transpose": transposed, "pad channels": uneven}
        add_pass("residual", after.y_shape, spec.residual_dtype, work)
    work = {"drop padded channels": uneven, "transpose": transposed}
    for name in ("output", "prenorm")[: spec.results]:
        add_pass(name, after.y_shape, spec.numerics.out_dtype, work)
    tile = (1, *(1, config.rows, config.columns)[-before.rank :], config.out_channels)
    return Plan("an implicit GEMM kernel", tile, needed, tuple(passes))


def conv(operands: Operands, spec: ConvSpec, target: Target) -> list[jax.Array]:
    from jaxconv.pallas import kernel  # Importing Pallas is slow, and most calls never need it.

    inner, order = _kernel_spec(spec), spec.layout.data_axes(operands.x.ndim)
    unpadded = [
        Axis() if _kernel_pads(axis, dimension) else axis
        for dimension, axis in enumerate(volume_axes(spec))
    ]

    def volume(array: jax.Array, axes: Sequence[Axis], channels: int) -> jax.Array:
        array = jnp.expand_dims(array.transpose(order), range(1, 4 - spec.geometry.rank))
        array = padding.pad(array, axes)
        return padded_to(array, (*array.shape[:-1], channels))

    def prepared(name: str, array: jax.Array) -> jax.Array:
        if name in ("x", "history"):
            return volume(array, unpadded, inner.geometry.in_channels)
        if name == "residual":
            return volume(array, (), inner.geometry.out_channels)
        if name != "w":
            return padded_to(array, _vector_shape(inner))
        w = rounding.round_operand(array, spec.numerics.operands[1], spec.operand_formats[1])
        w = jax.lax.collapse(w.transpose(spec.weight_layout.weight_axes(w.ndim)), 0, -2)
        return padded_to(w, _weight_shape(inner))

    ready = {name: prepared(name, getattr(operands, name)) for name in spec.operand_names}
    results = kernel.conv(Operands(**ready), inner, _config(spec), target.interpreter)
    shape = spec.geometry.y_shape
    return [y[..., : shape[-1]].reshape(shape).transpose(inverse(order)) for y in results]
