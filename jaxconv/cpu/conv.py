"""The `cpu` implementation: what it supports, where it is the default, and its three passes."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax

from jaxconv.cpu import epilogue, ffi, forward, runtime, schedule, weight_gradient
from jaxconv.cpu.codegen import host
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.codegen.views import ELEMENTS, INTEGERS, WITH_FP8
from jaxconv.cpu.exact import kernel as exact_kernel
from jaxconv.cpu.integers.dots import Dot
from jaxconv.cpu.layer import Layer, Scaling, cdiv
from jaxconv.cpu.runtime import Kernel
from jaxconv.cpu.tensor_cores import kernel as tensor_core_kernel
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.geometry import INDEX_LIMIT
from jaxconv.spec.numerics import Numerics, mode_of, plain_mode
from jaxconv.spec.plan import Plan
from jaxconv.spec.summation import Across
from jaxconv.spec.target import Target
from jaxconv.sums import pure_jax
from jaxconv.sums.summer import Summer
from jaxconv.xla import strategies

IS_FASTER = "the kernels that are compiled for this CPU are faster"
# Taps and phases are listed in the kernel's code, so very many would be slow to compile.
_MOST_TAPS = 2**14


def _has_portable_kernel(numerics: Numerics) -> bool:
    return mode_of(numerics).rounds_once or mode_of(numerics).emulates_gpu


def _types(numerics: Numerics) -> list[str]:
    return list(WITH_FP8 if mode_of(numerics).emulates_gpu else ELEMENTS)


def portable_kernel(spec: ContractSpec) -> Summer:
    kernel = tensor_core_kernel if mode_of(spec.numerics).emulates_gpu else exact_kernel
    return kernel.summer(spec)


def why_unsupported(spec: ConvSpec, target: Target) -> str | None:
    numerics, geometry = spec.numerics, spec.geometry
    if target.platform != "cpu":
        return f"the kernels run on a CPU, and this call is for {target.platform}"
    if target.why_portable:
        return f"the kernels exist only in this process, and {target.why_portable}"
    if geometry.rank > 3:
        return (
            f"the kernels take 1 to 3 spatial axes, not {geometry.rank}; pass implementation='xla'"
        )
    is_integer, is_portable = formats.is_integer(spec.x_dtype), plain_mode(numerics) != "fast"
    if is_integer and spec.is_circular_transposed:
        return "the integer kernel has no circular transposed form; pass implementation='xla'"
    if is_portable and not _has_portable_kernel(numerics):
        return f"the kernels have no accumulate={numerics.accumulate!r}; pass implementation='xla'"
    kernel = f"the {numerics.accumulate} kernel"
    if is_portable and spec.workspace_limit is not None:
        return f"{kernel} takes no workspace_limit; pass implementation='xla'"
    if is_portable and max(geometry.positions, geometry.terms) > INDEX_LIMIT:
        return f"{kernel} sums at most {INDEX_LIMIT} terms; pass implementation='xla'"
    if formats.widened(numerics.accumulator) not in ("float32", "int32"):
        return f"the kernels sum in float32, not {numerics.accumulator}; pass implementation='xla'"
    operands = (spec.x_dtype, spec.w_dtype, spec.bias_dtype, spec.residual_dtype, spec.gamma_dtype)
    for dtype in filter(None, (*operands, spec.frequency_dtype, numerics.out_dtype)):
        if dtype not in (types := _types(numerics)) and not (is_integer and dtype in INTEGERS):
            return f"the kernels take {', '.join(types)}, not {dtype}; pass implementation='xla'"
    phases = math.prod(min(axis.stride, axis.size) for axis in geometry.axes)
    if max(geometry.taps, phases) > _MOST_TAPS:
        return (
            f"the kernels take at most {_MOST_TAPS} taps, and strides whose product is no more; "
            "pass implementation='xla'"
        )
    if spec.activation and (reason := epilogue.why_unsupported(spec.activation)):
        return reason
    return why_not_this_host()


def why_not_this_host() -> str | None:
    found = host.forced_host.value or host.detect()
    return found if isinstance(found, str) else ffi.why_unknown()


def has_kernels(target: Target) -> bool:
    """Returns whether a program for this target can call kernels that are compiled here."""
    return target.platform == "cpu" and not target.why_portable and why_not_this_host() is None


def takes_contraction(spec: ContractSpec, target: Target) -> bool:
    """Returns whether `portable_kernel` can give a contraction's sums."""
    problem, numerics = spec.sum, spec.numerics
    if not has_kernels(target) or problem.is_symbolic:
        return False
    is_whole = (spec.every, spec.workspace_limit, spec.across) == (None, None, Across())
    has_kernel = _has_portable_kernel(numerics) and spec.epilogue_dtype == "float32"
    has_terms = bool(problem.summed) and 0 < problem.terms <= INDEX_LIMIT
    is_readable = {spec.x_dtype, spec.w_dtype} <= {*_types(numerics)}
    return is_whole and has_kernel and has_terms and is_readable


def why_not_default(spec: ConvSpec, target: Target, backward: bool) -> str | None:
    if reason := why_unsupported(spec, target):
        return reason
    phases = math.prod(axis.stride for axis in spec.geometry.axes) if spec.is_transposed else 1
    if phases >= 16 and not spec.numerics.has_one_sum and spec.geometry.out_channels == 1:
        return "'xla' is faster for one output channel, as it multiplies all phases at once"
    limit = spec.workspace_limit
    if limit is not None and spec.is_circular_transposed:
        return "its circular transposed convolution holds whole arrays, and there is a limit"
    if limit is not None and not backward and (least := plan(spec, target).workspace_bytes) > limit:
        return f"its smallest blocks need {least} bytes, which is over workspace_limit"
    return None


def plan(spec: ConvSpec, target: Target) -> Plan:
    geometry = spec.geometry
    if plain_mode(spec.numerics) != "fast":
        return pure_jax.plan(strategies.TUNED, spec, target, portable_kernel)
    if geometry.batch == 0:
        return Plan("nothing", geometry.y_shape, 0)
    found = schedule.for_forward(Layer.of(spec), host.current_host())
    blocking = found.blocking
    method = ["direct", "Winograd F(4, 3)", "Winograd F(4x4, 3x3)"][blocking.winograd_axes]
    tile = blocking.tile
    method += {None: "", Dot.BYTES: " VNNI", Dot.PAIRS: " int16"}[tile.integers]
    sizes = [
        min(n * s.phases, s.outputs) for n, s in zip(blocking.box, blocking.slides, strict=True)
    ]
    channels = min(
        blocking.groups * min(blocking.outputs, blocking.layer.outputs), geometry.out_channels
    )
    return Plan(
        f"a {method} kernel, with {tile.rows}x{tile.columns} register tiles in {found.tasks} tasks",
        (*[1] * (geometry.rank + 1 - len(sizes)), *sizes, channels),
        found.workspace_bytes,
    )


def forward_kernel(layer: Layer, machine: Host) -> Kernel:
    spec, found = layer.spec, schedule.for_forward(layer, machine)
    write = functools.partial(forward.write_task, found.blocking, machine.lanes)
    buffers = (*spec.operand_names, *layer.scaling.buffers, *epilogue.RESULTS[: spec.results])
    return Kernel(buffers, [(found.tasks, write)], found.workers, found.scratch_bytes)


def weight_gradient_kernel(layer: Layer, machine: Host) -> Kernel:
    found = schedule.for_weight_gradient(layer, machine)
    options = found.shares, machine.lanes
    stages = [
        (found.tasks, functools.partial(weight_gradient.write_task, found.blocking, *options))
    ]
    if found.shares == 1:
        return Kernel(("x", "g", "dw"), stages, found.workers, found.scratch_bytes)
    tasks = cdiv(weight_gradient.elements(layer), weight_gradient.REDUCED_AT_ONCE)
    stages.append((tasks, functools.partial(weight_gradient.write_reduction, layer, *options)))
    return Kernel(("x", "g", "dw", "shares"), stages, found.workers, found.scratch_bytes)


def _run_forward(layer: Layer, arrays: list[jax.Array]) -> list[jax.Array]:
    results = [jax.ShapeDtypeStruct(layer.spec.out_shape, layer.out_dtype)] * layer.spec.results
    return runtime.call(forward_kernel, layer, arrays, results)


def conv(operands: Operands, spec: ConvSpec, target: Target) -> list[jax.Array]:
    if plain_mode(spec.numerics) != "fast":
        return pure_jax.conv(strategies.TUNED, operands, spec, target, portable_kernel)
    spec = spec.replace(x_dtype=operands.x.dtype.name, w_dtype=operands.w.dtype.name)
    return _run_forward(Layer.of(spec), [getattr(operands, name) for name in spec.operand_names])


def scaled_conv(
    named: Mapping[str, jax.Array], spec: ConvSpec, scaling: Scaling
) -> list[jax.Array]:
    """Returns the results of a convolution of integers, with its scales and any requantisation."""
    layer = dataclasses.replace(Layer.of(spec), scaling=scaling)
    return _run_forward(layer, [named[name] for name in (*spec.operand_names, *scaling.buffers)])


def input_gradient(g: jax.Array, w: jax.Array, spec: ConvSpec, target: Target) -> jax.Array:
    layer = Layer.of_input_gradient(spec.replace(w_dtype=w.dtype.name), g.dtype.name)
    return _run_forward(layer, [g, w])[0]


def weight_gradient_layer(spec: ConvSpec, x_dtype: str, g_dtype: str) -> tuple[Layer, bool]:
    """Returns the layer for `weight_gradient_kernel`, and whether its input is g rather than x."""
    layer, dtypes, formats = Layer.of(spec), [x_dtype, g_dtype], [spec.numerics.operands[0], None]
    is_plain = all(axis.stride == 1 and axis.mode == "zeros" for axis in spec.geometry.axes)
    # Vectors of a few output channels would be mostly empty, so there x and g change places.
    if is_swapped := is_plain and layer.outputs < min(layer.inputs, 8):
        layer, dtypes, formats = Layer.of_input_gradient(spec, g_dtype), dtypes[::-1], formats[::-1]
    numerics = Numerics(formats, spec.numerics.accumulate, "float32", out_dtype=spec.w_dtype)
    typed = layer.spec.replace(numerics=numerics, x_dtype=dtypes[0], w_dtype=dtypes[1])
    return Layer(typed, layer.w_strides), is_swapped


def weight_gradient_of(x: jax.Array, g: jax.Array, spec: ConvSpec, target: Target) -> jax.Array:
    layer, is_swapped = weight_gradient_layer(spec, x.dtype.name, g.dtype.name)
    arrays, dw = [g, x] if is_swapped else [x, g], jax.ShapeDtypeStruct(*spec.type_of("w"))
    shares = schedule.for_weight_gradient(layer, host.current_host()).shares
    partial_sums = [jax.ShapeDtypeStruct((shares, dw.size), "float32")] if shares > 1 else []
    return runtime.call(weight_gradient_kernel, layer, arrays, [dw, *partial_sums])[0]
