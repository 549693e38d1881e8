"""A convolution as a `Sum`, for the portable modes and for calls that XLA's convolutions lack."""

import dataclasses
import math

import jax
from jax import lax

from jaxconv.numerics import epilogue, noise
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.layout import inverse
from jaxconv.spec.plan import Plan
from jaxconv.spec.summation import Sum, Window
from jaxconv.sums import contract
from jaxconv.sums.loop import Loop
from jaxconv.sums.summer import KernelFor
from jaxconv.xla.tiles import Box


def is_needed(spec: ConvSpec) -> bool:
    """Returns whether the call must use this package, rather than XLA's convolutions.

    Those have no defined order, and on a GPU none of them returns int32. Not every platform has
    them for complex numbers, or for more than three spatial axes.
    """
    is_complex = spec.numerics.accumulator in formats.COMPLEX_DTYPES
    return spec.numerics.has_one_sum or is_complex or spec.geometry.rank > 3


def as_contraction(spec: ConvSpec) -> ContractSpec:
    """Returns the same sums as a contraction, with the channels of x and y split into groups."""
    geometry = spec.geometry
    windows = tuple(
        Window(f"element {i}", axis.size, (f"output {i}", f"tap {i}"), axis, spec.has_padding)
        for i, axis in enumerate(geometry.axes)
    )
    outputs, taps = zip(*(window.inputs for window in windows), strict=True)
    # An axis is split only if it must be: XLA copies an array that gains an axis of size 1.
    per_group = {"in": geometry.in_channels, "out": geometry.out_channels}
    channels = {"group": geometry.groups} if geometry.groups > 1 else {}
    for label in ("out", "in"):
        if per_group[label] != geometry.groups or geometry.groups == 1:
            channels[label] = per_group[label] // geometry.groups
    loops = (
        ("item", geometry.batch),
        *zip(outputs, geometry.y_shape[1:-1], strict=True),
        *channels.items(),
        *zip(taps, geometry.w_shape[:-2], strict=True),
    )

    def stored(axes: list[str], order: tuple[int, ...], last: str) -> tuple[str, ...]:
        parts = [*((axis,) for axis in axes), ("group", last)]
        labels = (label for position in inverse(order) for label in parts[position])
        return tuple(label for label in labels if label not in {"group", "in", "out"} - {*channels})

    data_order = spec.layout.data_axes(geometry.rank + 2)
    problem = Sum(
        loops,
        stored(["item", *(window.name for window in windows)], data_order, "in"),
        stored([*taps, "in"], spec.weight_layout.weight_axes(geometry.rank + 2), "out"),
        stored(["item", *outputs], data_order, "out"),
        windows,
        taps,
    )
    return ContractSpec(
        problem,
        spec.numerics,
        spec.x_dtype,
        spec.w_dtype,
        workspace_limit=spec.workspace_limit,
        has_own_numerics=spec.has_own_numerics,
    )


def channel_labels(problem: Sum) -> tuple[str, ...]:
    return tuple(label for label in problem.y if label in ("group", "out"))


def _loop(spec: ConvSpec, platform: str, kernel: KernelFor) -> Loop:
    contraction = as_contraction(spec)
    whole = channel_labels(contraction.sum) if spec.norm else ()
    return Loop.of(contraction, platform, spec.reserved_bytes, whole, spec.results, kernel)


def plan(spec: ConvSpec, platform: str, kernel: KernelFor) -> Plan:
    loop = _loop(spec.with_batch(max(spec.geometry.batch, 1)), platform, kernel)
    positions = list(loop.tile.values())[: 1 + spec.geometry.rank]
    channels = math.prod(loop.tile[label] for label in channel_labels(loop.spec.sum))
    return dataclasses.replace(loop.plan(), tile=(*positions, channels))


def conv(operands: Operands, spec: ConvSpec, platform: str, kernel: KernelFor) -> list[jax.Array]:
    x, w, bias, residual, gamma, _, frequency, key = operands
    loop = _loop(spec, platform, kernel)
    problem, shape = loop.spec.sum, loop.spec.whole_shape
    channels = tuple(map(problem.y.index, channel_labels(problem)))
    others = [axis for axis in range(len(shape)) if axis not in channels]
    # Reshaped out here, where it costs nothing: in the loop XLA might copy them for each tile.
    x, w = x.reshape(problem.shape(problem.x)), w.reshape(problem.shape(problem.w))
    bias, gamma, frequency = (
        None if each is None else each.reshape([shape[axis] for axis in channels])
        for each in (bias, gamma, frequency)
    )
    if residual is not None:
        place = spec.channel_axis
        split = [1 if place in spec.residual_broadcasts else shape[axis] for axis in channels]
        residual = residual.reshape(*residual.shape[:place], *split, *residual.shape[place + 1 :])

    def finish(total: jax.Array, box: Box) -> list[jax.Array]:
        own = Box(*(tuple(each[axis] for axis in channels) for each in (box.starts, box.sizes)))
        return epilogue.apply(
            total,
            None if bias is None else lax.expand_dims(own.of(bias), others),
            None if residual is None else box.of_broadcast(residual),
            gamma,
            channels,
            spec,
            None if key is None else noise.at(key, box.flat_index(shape)),
            None if frequency is None else lax.expand_dims(own.of(frequency), others),
        )

    return [y.reshape(spec.out_shape) for y in loop.run(x, w, finish)]


def plan_input_gradient(g_dtype: str, spec: ConvSpec, platform: str, kernel: KernelFor) -> Plan:
    dtypes, contraction = (g_dtype, spec.w_dtype), as_contraction(spec)
    return contract.bilinear_loop(
        dtypes, "x", contraction, platform, spec.reserved_bytes, kernel
    ).plan()


def input_gradient(
    g: jax.Array, w: jax.Array, spec: ConvSpec, platform: str, kernel: KernelFor
) -> jax.Array:
    """Returns the gradient of x, with its channels split as in `as_contraction`."""
    return contract.bilinear(g, w, "x", as_contraction(spec), platform, spec.reserved_bytes, kernel)
