"""The `pallas` implementation: what it supports, and the passes around its kernel."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxconv.numerics import rounding
from jaxconv.pallas.config import TMA_STRIDE_BYTES, choose_config, round_up, volume_axes
from jaxconv.pallas.target import Target
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis
from jaxconv.spec.layout import Layout, inverse
from jaxconv.spec.plan import Plan, workspace_error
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
    for dtype in (
        spec.x_dtype,
        spec.bias_dtype,
        spec.residual_dtype,
        spec.epilogue_dtype,
        spec.numerics.out_dtype,
    ):
        if dtype not in (None, "float32", *formats.HALF_DTYPES):
            return f"the kernel has no {dtype} arithmetic"
    if x_format != w_format or x_format not in formats.HALF_DTYPES:
        return (
            f"the kernel multiplies float16 by float16 or bfloat16 by bfloat16, not {x_format} by "
            f"{w_format}; Numerics(operands='bfloat16') or 'float16' rounds both"
        )
    if target.interpreter is None and target.platform != "cuda":
        return (
            f"the kernel needs a Hopper GPU, and this call is for {target.platform}; to simulate "
            "one, make the call inside `with jaxconv.testing.interpret_pallas():`"
        )
    if target.interpreter is None and target.compute_capability not in (None, "9.0"):
        return (
            "the kernel needs a Hopper GPU (compute capability 9.0), and this one has "
            f"{target.compute_capability}"
        )
    return None


def _kernel_spec(spec: ConvSpec) -> ConvSpec:
    """The 3-D problem that is left for the kernel after the preparing passes."""

    def addressable(channels: int, *dtypes: str | None) -> int:
        narrowest = min(map(formats.itemsize, filter(None, dtypes)))
        return round_up(channels, TMA_STRIDE_BYTES // narrowest)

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


def _bias_shape(spec: ConvSpec) -> tuple[int]:
    """The bias is read without a bounds check, for whole blocks."""
    return (round_up(spec.geometry.out_channels, choose_config(spec).out_channels),)


def plan(spec: ConvSpec, target: Target) -> Plan:
    del target
    inner = _kernel_spec(spec)
    config, before, after = choose_config(inner), spec.geometry, inner.geometry
    passes, needed = [], _ALLOCATION_SLACK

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
    w_work = {
        "transpose": spec.weight_layout is Layout.CHANNELS_FIRST,
        f"round to {spec.operand_formats[1]}": spec.w_dtype != spec.operand_formats[1],
        "pad channels": _weight_shape(inner)[1:] != before.w_shape[-2:],
    }
    add_pass("w", _weight_shape(inner), spec.w_dtype, w_work)
    if spec.bias_dtype:
        padded = _bias_shape(inner) != (before.out_channels,)
        add_pass("bias", _bias_shape(inner), spec.bias_dtype, {"pad channels": padded})
    if spec.residual_dtype:
        work = {"transpose": transposed, "pad channels": uneven}
        add_pass("residual", after.y_shape, spec.residual_dtype, work)
    work = {"drop padded channels": uneven, "transpose": transposed}
    add_pass("output", after.y_shape, spec.numerics.out_dtype, work)

    if spec.workspace_limit is not None and needed > spec.workspace_limit:
        reason = f"the kernel's extra passes ({'; '.join(passes) or 'none'}) are not tiled"
        raise workspace_error(spec.workspace_limit, needed, reason)
    pixels = (1, config.rows, config.columns)[-before.rank :]
    return Plan("an implicit GEMM kernel", (1, *pixels, config.out_channels), needed, tuple(passes))


def _padded_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape == tuple(shape):
        return array
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


def conv(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    key: None,
    spec: ConvSpec,
    target: Target,
) -> jax.Array:
    from jaxconv.pallas import kernel  # Importing Pallas is slow, and most calls never need it.

    inner = _kernel_spec(spec)
    order = spec.layout.data_axes(x.ndim)

    def volume(array: jax.Array) -> jax.Array:
        return jnp.expand_dims(array.transpose(order), range(1, 4 - spec.geometry.rank))

    unpadded = [
        Axis() if _kernel_pads(axis, dimension) else axis
        for dimension, axis in enumerate(volume_axes(spec))
    ]
    x = _padded_to(padding.pad(volume(x), unpadded), inner.geometry.x_shape)
    w = rounding.round_operand(w, spec.numerics.operands[1], spec.operand_formats[1])
    w = jax.lax.collapse(w.transpose(spec.weight_layout.weight_axes(w.ndim)), 0, -2)
    addends = {}
    if bias is not None:
        addends["bias"] = _padded_to(bias, _bias_shape(inner))
    if residual is not None:
        addends["residual"] = _padded_to(volume(residual), inner.geometry.y_shape)
    w = _padded_to(w, _weight_shape(inner))
    y = kernel.conv(x, w, addends, inner, choose_config(inner), target.interpreter)
    y = y[..., : spec.geometry.out_channels]
    return y.reshape(spec.geometry.y_shape).transpose(inverse(order))
