"""The steps of an epilogue that read or make integers."""

import functools
import operator
from collections.abc import Mapping, Sequence

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.elementwise import Extent, elementwise
from jaxconv.cpu.codegen.ir import Int, Pointer, Type, Value
from jaxconv.cpu.codegen.views import View
from jaxconv.cpu.layer import Layer
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.formats import INTEGER_FORMATS


def in_int32(spec: ConvSpec, total: Value, *addends: Value) -> Value:
    """Returns the result of a layer with no scales. Its activation can only be ReLU."""
    total = sum(addends, total)
    return total.intrinsic("smax", 0) if spec.activation else total


def scaled(total: Value, integer_bias: Value | None = None, scale: Value | None = None) -> Value:
    """Returns int32 sums as real values."""
    real = (total if integer_bias is None else total + integer_bias).cast("sitofp", "float")
    return real if scale is None else real * scale


def write_factors(
    layer: Layer,
    buffers: Mapping[str, Value],
    place: Pointer,
    first: Sequence[Int],
    extents: Sequence[Extent],
    lanes: int,
) -> View | None:
    """Finds what the sums of a block of groups and channels are multiplied by, if anything."""
    scaling, (groups, outputs) = layer.scaling, extents
    names = [name for name in ("x_scale", "w_scale") if name in buffers]
    if not (names or scaling.is_folded):
        return None
    varying = {"w_scale": (layer.outputs, 1)} if scaling.is_per_channel else {}
    sources = [
        View.of(buffers[name], "float32", varying.get(name, (0, 0))).moved(*first)
        for name in (*names, *["y_scale"] * scaling.is_folded)
    ]

    def factor(values: list[Value], _: Int) -> list[Value]:
        one = values[0].function.typed(1.0, values[0].type)
        product = functools.reduce(operator.mul, values[: len(names)] or [one])
        return [product / values[-1] if scaling.is_folded else product]

    factors = View(place, (outputs.most, 1))
    elementwise(place.address.function, [factors], sources, [groups, outputs], lanes, factor)
    return factors.with_strides((*[0] * len(layer.slides), *factors.strides))


class Requantizer:
    """Rounds real values to integers, to nearest. It reads its scalars once."""

    def __init__(self, layer: Layer, buffers: Mapping[str, Value]) -> None:
        assert layer.scaling.format is not None
        scale = Pointer(buffers["y_scale"], "float").load()
        self._scale = None if layer.scaling.is_folded else scale
        self._zero_point = scale.function.typed(0, Type("i32"))
        if "y_zero_point" in buffers:
            self._zero_point = View.of(buffers["y_zero_point"], layer.out_dtype, ()).load(0, 1)
        ends = INTEGER_FORMATS[layer.scaling.format]
        self._range = [(end - self._zero_point).cast("sitofp", "float") for end in ends]

    def __call__(self, value: Value) -> Value:
        lanes = value.type.lanes
        least, most = (each.broadcast(lanes) for each in self._range)
        steps = value if self._scale is None else value / self._scale.broadcast(lanes)
        steps = ir.select(steps.equals(steps), steps, 0)
        steps = ir.select(steps < most, steps, most)
        whole = ir.select(steps > least, steps, least).intrinsic("roundeven").cast("fptosi", "i32")
        return whole + self._zero_point.broadcast(lanes)
