"""The steps of an epilogue that read or make integers."""

from collections.abc import Mapping

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.ir import Element, Pointer, Value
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


class Requantizer:
    """Rounds real values to integers, to nearest. It reads its scalars once."""

    def __init__(self, format: str, buffers: Mapping[str, Value]) -> None:
        def scalar(name: str, element: Element) -> Value | None:
            return Pointer(buffers[name], element).load() if name in buffers else None

        self._scale, self._zero_point = scalar("y_scale", "float"), scalar("y_zero_point", "i32")
        self._range = INTEGER_FORMATS[format]

    def __call__(self, value: Value) -> Value:
        lanes, (least, most) = value.type.lanes, self._range
        steps = value if self._scale is None else value / self._scale.broadcast(lanes)
        steps = ir.select(steps.equals(steps), steps, 0)
        # Any integer beyond this is clamped anyway, and the conversion needs a bound.
        steps = ir.select(steps < 2.0**15, steps, 2.0**15)
        whole = ir.select(steps > -(2.0**15), steps, -(2.0**15)).intrinsic("roundeven")
        whole = whole.cast("fptosi", "i32")
        if self._zero_point is not None:
            whole += self._zero_point.broadcast(lanes)
        return whole.intrinsic("smax", least).intrinsic("smin", most)
