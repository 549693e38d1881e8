"""The `pallas` implementation: what it supports, and the passes around its kernel."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jaxconv.numerics import rounding
from jaxconv.pallas import choice, cost, hopper, operands
from jaxconv.pallas.hopper import round_up
from jaxconv.pallas.operands import addressable, padded_to, volume_axes
from jaxconv.pallas.tiling import WIDEST_NORM, Tiling
from jaxconv.spec import formats
from jaxconv.spec.accumulate.tensor_cores import read_as
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.geometry import Axis
from jaxconv.spec.layout import Layout, inverse
from jaxconv.spec.numerics import Numerics, unit_formats
from jaxconv.spec.plan import ALLOCATION_SLACK, Plan
from jaxconv.spec.target import Target
from jaxconv.xla.transposed import finish

# For each output of a portable call: its float32 sum, and what the epilogue may hold.
_EPILOGUE_BYTES, _NORM_BYTES = 16, 96


def _why_not_shape(spec: ConvSpec) -> str | None:
    if (
        spec.geometry.rank > 3
        or spec.geometry.is_symbolic
        or spec.x_dtype in formats.COMPLEX_DTYPES
    ):
        return (
            "the kernel takes real numbers on 1 to 3 spatial axes of fixed sizes, not "
            f"{spec.x_dtype}{list(spec.type_of('x')[0])}; pass implementation='xla'"
        )
    return None


def _why_not_its_sums(spec: ConvSpec) -> str | None:
    """Returns why a portable mode's sums are not those that the kernel gives."""
    numerics = spec.numerics
    if numerics.accumulate != "h100" or numerics.accumulator == "int32":
        return (
            "the kernel sums in the hardware's order, which is not accumulate="
            f"{numerics.accumulate!r}; pass implementation='xla'"
        )
    is_half = read_as(unit_formats(numerics))[0] == formats.half_dtype(*spec.operand_formats)
    if is_half and numerics.accumulator == "float32" and not (numerics.order or spec.is_transposed):
        return None
    return (
        "the kernel gives accumulate='h100' only for half-precision operands and float32 sums, in "
        "the default order, and not transposed; pass implementation='xla'"
    )


def _only_sums(spec: ConvSpec) -> ConvSpec:
    """Returns the kernel's part of a portable call. Its own epilogue has other bits."""
    numerics = Numerics(spec.numerics.operands, accumulator="float32", out_dtype="float32")
    return spec.without_epilogue().replace(numerics=numerics)


def why_unsupported(spec: ConvSpec, target: Target) -> str | None:
    x_format, w_format = spec.operand_formats
    if reason := _why_not_shape(spec):
        return reason
    if spec.geometry.groups != 1:
        return f"the kernel has no grouped form (groups={spec.geometry.groups})"
    if spec.numerics.is_portable:
        return _why_not_its_sums(spec) or why_unsupported(_only_sums(spec), target)
    if spec.frequency_dtype:
        return "the kernel's Snake has one alpha for all channels; pass implementation='xla'"
    if spec.numerics.rounding == "stochastic":
        return "the kernel has no rounding='stochastic'; pass implementation='xla'"
    dtypes = (spec.bias_dtype, spec.residual_dtype, spec.gamma_dtype, spec.epilogue_dtype)
    if reason := operands.why_not_types(*dtypes, spec.numerics.out_dtype):
        return reason
    if formats.half_dtype(x_format, w_format) is None:
        return (
            f"the kernel multiplies float16 by float16 or bfloat16 by bfloat16, not {x_format} by "
            f"{w_format}; Numerics(operands='bfloat16') or 'float16' rounds both"
        )
    if spec.norm and not spec.is_transposed and spec.geometry.out_channels > WIDEST_NORM:
        return (
            f"a norm over {spec.geometry.out_channels} channels does not fit in the kernel's "
            f"registers, which hold {WIDEST_NORM}; leave it out, and pass the result to rms_norm"
        )
    return hopper.why_not(target)


def why_not_default(spec: ConvSpec, target: Target, backward: bool) -> str | None:
    """Returns None if a tuning record covers the kernel just as this call would run it."""
    if _why_not_shape(spec) or choice.why_not_recorded(spec, target, backward):
        return choice.NOT_RECORDED
    if spec.is_transposed or spec.numerics.accumulator == "int32":
        return choice.NOT_RECORDED
    if backward:
        can_run = spec.numerics.accumulator == "float32" and choice.may_alias()
        return None if can_run else choice.NOT_RECORDED
    if reason := why_unsupported(spec, target):
        return reason
    found, chosen = plan(spec, target), choice.choose(candidates(spec, target), spec, target).config
    is_checked = any(
        r.beats_xla and choice.vouches_for(r, chosen, spec) for r in choice.recorded(spec, target)
    )
    fits = spec.workspace_limit is None or found.workspace_bytes <= spec.workspace_limit
    return None if is_checked and fits else choice.NOT_RECORDED


def _is_written_out(axis: Axis, dimension: int) -> bool:
    return not operands.kernel_pads(axis, dimension)


def _is_rounded_in_kernel(spec: ConvSpec) -> bool:
    """Returns whether the kernel can read x as it is stored, with at most a cast."""
    is_half = spec.operand_formats[0] == formats.half_dtype(*spec.operand_formats)
    return is_half and operands.why_not_types(spec.x_dtype) is None


def _kernel_spec(spec: ConvSpec) -> ConvSpec:
    """Returns the 3-D problem that is left for the kernel after the extra passes.

    fp8 is widened, because Hopper's fp8 tensor cores do not keep float32 sums.
    """
    dtype = formats.half_dtype(*spec.operand_formats)
    assert dtype is not None
    x_dtype = spec.x_dtype if _is_rounded_in_kernel(spec) else dtype
    geometry = spec.geometry.replace(
        axes=operands.with_padding_written(spec, _is_written_out),
        in_channels=addressable(spec.geometry.in_channels, x_dtype),
        out_channels=addressable(
            spec.geometry.out_channels, spec.numerics.out_dtype, spec.residual_dtype
        ),
    )
    last = Layout.CHANNELS_LAST
    return spec.replace(
        geometry=geometry, x_dtype=x_dtype, w_dtype=dtype, layout=last, weight_layout=last
    )


def candidates(spec: ConvSpec, target: Target) -> Sequence[Tiling]:
    """Returns every tiling that can run the spec, fastest first by the cost model."""
    time_axis = 3 - spec.geometry.rank if spec.has_history else None
    spec = _only_sums(spec) if spec.numerics.is_portable else spec
    return cost.ranked(_kernel_spec(spec), time_axis, choice.may_alias(), target.multiprocessors)


def _weight_shape(tiling: Tiling) -> tuple[int, int, int]:
    """Returns the shape that w is padded to, as it is copied in whole swizzled tiles."""
    geometry = tiling.spec.geometry
    channels = (
        round_up(geometry.in_channels, 8),
        round_up(geometry.out_channels, tiling.in_channels),
    )
    return geometry.taps, *channels


def _vector_shape(tiling: Tiling) -> tuple[int]:
    """Returns the shape that the bias and gamma are padded to, as reads have no bounds check."""
    return (tiling.channel_tiles * tiling.config.out_channels,)


def plan(spec: ConvSpec, target: Target) -> Plan:
    tiling = choice.choose(candidates(spec, target), spec, target)
    if not spec.numerics.is_portable:
        return _plan(spec, tiling, target)
    sums = _plan(_only_sums(spec), tiling, target)
    needed = math.prod(spec.out_shape) * (_NORM_BYTES if spec.norm else _EPILOGUE_BYTES)
    return dataclasses.replace(
        sums,
        workspace_bytes=sums.workspace_bytes + needed,
        extra_passes=(*sums.extra_passes, "output: apply the epilogue to float32 sums"),
    )


def _plan(spec: ConvSpec, tiling: Tiling, target: Target) -> Plan:
    inner, config = tiling.spec, tiling.config
    before, after = spec.geometry, inner.geometry
    passes, needed = [], spec.reserved_bytes + ALLOCATION_SLACK

    def add_pass(name: str, shape: Sequence[int], dtype: str, work: dict[str, bool]) -> None:
        nonlocal needed
        if any(work.values()):
            passes.append(f"{name}: {', '.join(what for what, done in work.items() if done)}")
            needed += math.prod(shape) * formats.itemsize(dtype) + ALLOCATION_SLACK

    transposed = spec.layout is Layout.CHANNELS_FIRST
    uneven = after.out_channels != before.out_channels
    x_work = {
        "transpose": transposed,
        f"convert to {inner.x_dtype}": not _is_rounded_in_kernel(spec),
        "write out padding": after.axes != volume_axes(spec),
        f"pad to {after.in_channels} channels": after.in_channels != before.in_channels,
    }
    add_pass("x", after.x_shape, inner.x_dtype, x_work)
    if tiling.time_axis is not None:
        shape = list(after.x_shape)
        shape[1 + tiling.time_axis] = before.axes[0].low
        add_pass("history", shape, inner.x_dtype, x_work)
    w_work = {
        "transpose": spec.weight_layout is Layout.CHANNELS_FIRST,
        f"round to {spec.operand_formats[1]}": spec.w_dtype != spec.operand_formats[1],
        f"convert to {inner.w_dtype}": spec.operand_formats[1] != inner.w_dtype,
        "pad channels": _weight_shape(tiling)[1:] != before.w_shape[-2:],
    }
    add_pass("w", _weight_shape(tiling), inner.w_dtype, w_work)
    for name, dtype in (("bias", spec.bias_dtype), ("gamma", spec.gamma_dtype)):
        padded = dtype is not None and _vector_shape(tiling) != (before.out_channels,)
        add_pass(name, _vector_shape(tiling), dtype or "", {"pad channels": padded})
    if spec.residual_dtype:
        work = {"transpose": transposed, "pad channels": uneven}
        work["broadcast"] = bool(spec.residual_broadcasts)
        add_pass("residual", after.y_shape, spec.residual_dtype, work)
    work = {"drop padded channels": uneven, "transpose": transposed}
    for name in ("output", "prenorm")[: spec.results]:
        add_pass(name, after.y_shape, spec.numerics.out_dtype, work)
    tile = (1, *(1, config.rows, config.columns)[-before.rank :], config.out_channels)
    model = cost.forward(tiling, before.flops, target.multiprocessors)
    return Plan("an implicit GEMM kernel", tile, needed, tuple(passes), model)


def conv(given: Operands, spec: ConvSpec, target: Target) -> list[jax.Array]:
    tiling = choice.choose(candidates(spec, target), spec, target)
    if not spec.numerics.is_portable:
        return _run(given, spec, tiling, target)
    (sums,) = _run(given, _only_sums(spec), tiling, target)
    return finish(sums, given, spec, target.platform)


def _run(given: Operands, spec: ConvSpec, tiling: Tiling, target: Target) -> list[jax.Array]:
    from jaxconv.pallas import kernel  # Importing Pallas is slow, and most calls never need it.

    inner, (x_format, w_format) = tiling.spec, spec.numerics.operands

    def prepared(name: str, array: jax.Array) -> jax.Array:
        if name in ("x", "history"):
            if not _is_rounded_in_kernel(spec):
                array = rounding.round_operand(array, x_format, inner.x_dtype)
            array = operands.as_volume(array, spec, _is_written_out)
            return padded_to(array, (*array.shape[:-1], inner.geometry.in_channels))
        if name == "residual":
            array = jax.numpy.broadcast_to(array, spec.out_shape)
            return padded_to(operands.as_volume(array, spec), inner.geometry.y_shape)
        if name != "w":
            return padded_to(array, _vector_shape(tiling))
        w = rounding.round_operand(array, w_format, inner.w_dtype)
        w = jax.lax.collapse(w.transpose(spec.weight_layout.weight_axes(w.ndim)), 0, -2)
        return padded_to(w, _weight_shape(tiling))

    ready = {name: prepared(name, getattr(given, name)) for name in spec.operand_names}
    results = kernel.conv(Operands(**ready), tiling, target)
    shape, order = spec.geometry.y_shape, inverse(spec.layout.data_axes(given.x.ndim))
    return [y[..., : shape[-1]].reshape(shape).transpose(order) for y in results]
