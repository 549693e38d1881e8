"""The forward and backward kernels.

Both first sum each channel's distances from its first value, and their squares, in float64. Those
give each group's mean and scale, with nothing for a large mean to cancel. The forward kernel then
reads x once more, and the backward kernel twice.
"""

import math
from collections.abc import Sequence

import jax

from jaxconv.cpu import conv, epilogue, runtime
from jaxconv.cpu.codegen import scalar_jax
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.codegen.ir import Type, Value
from jaxconv.cpu.codegen.views import ELEMENTS
from jaxconv.cpu.group_norm.blocks import LEAST_POSITIONS, Blocks, Stage, Task
from jaxconv.cpu.runtime import Kernel
from jaxconv.numerics import activations
from jaxconv.spec import symbolic
from jaxconv.spec.layout import Layout
from jaxconv.spec.norm import NormCallSpec
from jaxconv.spec.target import Target

_DOUBLE = Type("double")


def takes(spec: NormCallSpec, target: Target) -> bool:
    """Returns whether the kernels can run a call, and are faster than XLA."""
    norm, shape = spec.norm, spec.out_shape
    if norm.groups is None or spec.numerics.is_portable or symbolic.is_any(*shape):
        return False
    others = [axis for axis in range(len(shape)) if axis != spec.channel_axis]
    items = 1 if spec.layout is Layout.CHANNELS_FIRST else len(others) - len(norm.axes)
    dtypes = {spec.x_dtype, norm.gamma_dtype, norm.beta_dtype or "float32", spec.out_dtype}
    return (
        conv.has_kernels(target)
        and norm.axes == tuple(others[items:])
        and Blocks(spec).positions >= LEAST_POSITIONS
        and dtypes <= ELEMENTS.keys()
        and not epilogue.why_unsupported(spec.activation)
    )


def forward(operands: Sequence[jax.Array], spec: NormCallSpec) -> jax.Array:
    blocks, y = Blocks(spec), jax.ShapeDtypeStruct(spec.out_shape, spec.out_dtype)
    return runtime.call(_forward_kernel, blocks, operands, [y, *blocks.scratch])[0]


def backward(arrays: Sequence[jax.Array], spec: NormCallSpec) -> list[jax.Array]:
    """Returns the gradients of the operands, from them and dy."""
    blocks, gradients = Blocks(spec), [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays[:-1]]
    return runtime.call(_backward_kernel, blocks, arrays, [*gradients, *blocks.scratch])[:-2]


def _wide(value: Value) -> Value:
    return value.cast("fpext", "double")


def _sum_distances(task: Task) -> None:
    def terms(x: Value, origin: Value) -> list[Value]:
        return [distance := _wide(x) - _wide(origin), distance * distance]

    x = task.view("x")
    task.add_up([x, x.with_strides((x.strides[0], 0, x.strides[2]))], terms)


def _find_statistics(task: Task) -> None:
    blocks, (item, first), positions = task.blocks, task.group, float(task.blocks.positions)
    origin, count = task.read("x", item, first), positions * blocks.channels / blocks.groups
    total, squares = (task.f.variable(0, _DOUBLE) for _ in range(2))
    for channel in task.group_channels():
        shift = task.read("x", item, channel) - origin  # From the group's own first value.
        total.set(total.get() + shift * positions)
        squares.set(squares.get() + shift * shift * positions)
        for own, own_squares in task.channel_sums(item, channel):
            total.set(total.get() + own)
            squares.set(squares.get() + own_squares + shift * own * 2.0)
    offset = total.get() / count
    variance = (squares.get() / count - offset * offset).intrinsic("maximum", 0.0)
    mean = _wide((origin + offset).cast("fptrunc", "float"))
    scale = 1.0 / (variance + blocks.spec.norm.eps).intrinsic("sqrt")
    task.set_for_group({"mean": mean, "rest of the mean": origin - mean + offset, "scale": scale})


def _statistics(blocks: Blocks) -> list[Stage]:
    return [
        (math.prod(blocks.grid), _sum_distances),
        (blocks.items * blocks.groups, _find_statistics),
    ]


def _sources(task: Task) -> tuple[str, ...]:
    """Returns the arguments of `_normalised`."""
    return "x", "mean", "rest of the mean", "scale", *task.blocks.spec.operand_names[1:]


def _normalised(values: Sequence[Value]) -> tuple[Value, Value]:
    """Returns x centred and scaled, and the activation's input."""
    x, mean, rest, scale, gamma, *beta = values
    unit = (x - mean - rest) * scale
    return unit, unit * gamma + beta[0] if beta else unit * gamma


def _write_y(task: Task) -> None:
    def compute(values: list[Value], _: object) -> list[Value]:
        activation = task.blocks.spec.activation
        return [
            scalar_jax.apply(activations.activate, _normalised(values)[1], activation=activation)
        ]

    task.write("y", _sources(task), compute)


def _forward_kernel(blocks: Blocks, machine: Host) -> Kernel:
    stages = [*_statistics(blocks), (math.prod(blocks.grid), _write_y)]
    return blocks.kernel((*blocks.spec.operand_names, "y"), stages, machine)


def _cotangent(task: Task, dy: Value, values: Sequence[Value]) -> tuple[Value, Value]:
    """Returns the cotangent of the activation's input, and x centred and scaled."""
    (unit, z), activation = _normalised(values), task.blocks.spec.activation
    return scalar_jax.apply(activations.backward, dy, z, activation=activation), unit


def _sum_cotangents(task: Task) -> None:
    def terms(dy: Value, *values: Value) -> list[Value]:
        cotangent, unit = _cotangent(task, dy, values)
        return [_wide(cotangent), _wide(cotangent * unit)]

    task.add_up([task.view(name) for name in ("dy", *_sources(task))], terms)


def _find_mean_cotangents(task: Task) -> None:
    blocks, item = task.blocks, task.group[0]
    totals = [task.f.variable(0, _DOUBLE) for _ in range(2)]
    for channel in task.group_channels():
        for sums in task.channel_sums(item, channel):
            for total, own in zip(totals, sums, strict=True):
                total.set(total.get() + own * task.read("gamma", item, channel))
    mean, along = (a.get() * (blocks.groups / blocks.channels / blocks.positions) for a in totals)
    task.set_for_group({"mean cotangent": mean, "cotangent along x": along})


def _write_vectors(task: Task) -> None:
    totals = {name: task.f.variable(0, _DOUBLE) for name in ("beta", "gamma")}
    for item in task.f.range(task.blocks.items):
        for sums in task.channel_sums(item, task.index):
            for total, own in zip(totals.values(), sums, strict=True):
                total.set(total.get() + own)
    for name in task.blocks.spec.operand_names[1:]:
        task.view(f"d{name}").moved(0, 0, task.index).store(
            totals[name].get().cast("fptrunc", "float")
        )


def _write_dx(task: Task) -> None:
    def compute(values: list[Value], _: object) -> list[Value]:
        dy, mean, along, *own = values
        (cotangent, unit), (scale, gamma) = _cotangent(task, dy, own), own[3:5]
        return [(cotangent * gamma - mean - unit * along) * scale]

    task.write("dx", ("dy", "mean cotangent", "cotangent along x", *_sources(task)), compute)


def _backward_kernel(blocks: Blocks, machine: Host) -> Kernel:
    names, tasks = blocks.spec.operand_names, math.prod(blocks.grid)
    stages = [
        *_statistics(blocks),
        (tasks, _sum_cotangents),
        (blocks.items * blocks.groups, _find_mean_cotangents),
        (blocks.channels, _write_vectors),
        (tasks, _write_dx),
    ]
    return blocks.kernel((*names, "dy", *(f"d{name}" for name in names)), stages, machine)
