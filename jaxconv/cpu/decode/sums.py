"""The sums of a depthwise layer with one output for each item, read from where the operands are."""

from collections.abc import Mapping, Sequence

from jaxconv.cpu.codegen.elementwise import Extent, elementwise
from jaxconv.cpu.codegen.ir import Int, Value
from jaxconv.cpu.codegen.views import View
from jaxconv.cpu.layer import Layer

_MOST_TAPS = 16  # Each is unrolled.


def suits(layer: Layer) -> bool:
    """Returns whether packing would not pay, as no input is read twice, and none is padding."""
    spec, (_, time, *others) = layer.spec, layer.slides
    is_depthwise = layer.has_narrow_groups and layer.inputs == layer.outputs == 1
    is_inside = -time.history <= time.offsets[0] and time.offsets[-1] < time.size
    return (
        is_depthwise
        and not (others or spec.is_transposed or layer.is_integer)
        and time.steps == 1
        and time.kernel <= _MOST_TAPS
        and is_inside
        and spec.operand_formats == (spec.x_dtype, spec.w_dtype)
    )


def write(
    layer: Layer,
    buffers: Mapping[str, Value],
    sums: View,
    first: Sequence[Int],
    extents: Sequence[Extent],
    lanes: int,
) -> None:
    """Stores a block of sums. Each is the micro-kernel's chain of FMAs, and so has its bits."""
    spec, time = layer.spec, layer.slides[1]
    w = View.of(buffers["w"], spec.w_dtype, (0, 0, layer.w_strides.group, 0)).moved(*first)
    sources = []
    for tap in time.taps:
        name, strides = (
            ("x", layer.x_strides) if tap.offset >= 0 else ("history", layer.history_strides)
        )
        frames = View.of(buffers[name], spec.x_dtype, strides).moved(*first)
        frame = tap.offset if tap.offset >= 0 else tap.offset + time.history
        sources += [frames.moved(0, frame), w.shifted(tap.number * layer.w_strides.tap)]

    def chain(values: list[Value], _: Int) -> list[Value]:
        total = values[0].function.typed(0, values[0].type)
        for value, weight in zip(values[::2], values[1::2], strict=True):
            total = value.intrinsic("fma", weight, total)
        return [total]

    elementwise(sums.base.address.function, [sums], sources, extents, lanes, chain)
