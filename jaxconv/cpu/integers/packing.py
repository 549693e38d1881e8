"""Packs integers so that neighbouring input channels share a 32-bit word."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence

from jaxconv.cpu.blocking import Blocking
from jaxconv.cpu.codegen.elementwise import Extent, elementwise, whole
from jaxconv.cpu.codegen.ir import Function, Int, Type, Value
from jaxconv.cpu.codegen.views import READABLE, View
from jaxconv.cpu.integers.dots import Dot

_PACKED_TYPES = {4: "uint8", 2: "int16", 1: "int32"}


@dataclasses.dataclass(frozen=True)
class Window:
    """How x is packed.

    Attributes:
      offset: What is added to each value.
      padding: The byte that the real value zero is then made of.
    """

    blocking: Blocking
    offset: Value
    padding: Value

    @classmethod
    def of(cls, f: Function, blocking: Blocking, buffers: Mapping[str, Value]) -> "Window":
        zero = zero_point = f.typed(0, Type("i32"))
        if "x_zero_point" in buffers:
            zero_point = View.of(buffers["x_zero_point"], blocking.layer.spec.x_dtype, ()).load(
                0, 1
            )
        if blocking.tile.integers is not Dot.BYTES:
            return cls(blocking, zero - zero_point, zero.cast("trunc", "i8"))
        # VNNI takes unsigned bytes. The micro-kernel takes off the zero point's products.
        offset = f.typed(128 if blocking.layer.spec.x_dtype == "int8" else 0, zero.type)
        return cls(blocking, offset, (zero_point + offset).cast("trunc", "i8"))

    def copy(self, target: View, source: View, extents: Sequence[Extent], lanes: int) -> None:
        """Copies a block whose last axis is the input channels. The target's strides are words."""
        depth = self.blocking.depth
        dtype, (*others, channel) = _PACKED_TYPES[depth], target.strides
        strides = (*(depth * each for each in others), channel)
        packed = View(target.pointer.to(READABLE[dtype]), strides, 0, dtype)

        def shifted(values: list[Value], _: Int) -> list[Value]:
            return [values[0] + self.offset.broadcast(values[0].type.lanes)]

        f = self.offset.function
        elementwise(f, [packed], [source], extents, depth * lanes, shifted, source)


def pack_weights(
    blocking: Blocking, target: View, w: View, extents: Sequence[Extent], lanes: int
) -> None:
    """Copies a panel of (tap, group, input, output). The target's inputs count words."""
    f, depth = target.base.address.function, blocking.depth
    taps, groups, inputs, outputs = extents
    target = View(target.base.to("i32"), target.strides, target.offset, "int32")
    bits = 8 if blocking.tile.integers is Dot.BYTES else 16

    def merged(values: list[Value], _: Int) -> list[Value]:
        fields = ((each & (2**bits - 1)) << (bits * i) for i, each in enumerate(values))
        return [functools.reduce(operator.or_, fields)]

    def copy(first: Int, words: Extent, count: int) -> None:
        strides = (*w.strides[:2], depth * w.strides[2], w.strides[3])
        sources = [w.moved(0, 0, depth * first + i).with_strides(strides) for i in range(count)]
        sizes = [taps, groups, words, outputs]
        elementwise(f, [target.moved(0, 0, first)], sources, sizes, lanes, merged, sources[0])

    full, rest = inputs.length // depth, blocking.layer.inputs % depth
    if blocking.layer.inputs >= depth:
        copy(0, Extent(full, inputs.most // depth), depth)
    for has_rest in f.cases(full * depth < inputs.length) if rest else ():
        if has_rest:
            copy(full, whole(1), rest)


def words_of(channels: Extent, depth: int) -> Extent:
    """Returns the extent of the words that hold these channels."""
    if depth == 1:
        return channels
    return Extent((channels.length + (depth - 1)) // depth, -(-channels.most // depth))
