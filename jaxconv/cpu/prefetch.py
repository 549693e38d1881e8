"""A queue of cache lines that the micro-kernel prefetches a few at a time, between products.

Packing a block would otherwise wait for memory with nothing to do, and its short strided rows
defeat the hardware's own prefetcher.
"""

import dataclasses
from collections.abc import Sequence

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.elementwise import Extent, merged_axes
from jaxconv.cpu.codegen.ir import Int, Pointer, Type
from jaxconv.cpu.codegen.views import View

_LINE_BYTES = 64
_MOST_LINES = 4096
# The 64-bit fields of a queue. Its addresses follow them.
_NEXT, _COUNT, _PER_TURN, _ADDRESSES = range(4)
FLOATS = 2 * (_ADDRESSES + _MOST_LINES + 1)


@dataclasses.dataclass(frozen=True)
class Queue:
    """A prefetch queue in scratch memory. Lines that it has no room for are dropped."""

    place: Pointer

    def _field(self, index: Int) -> Pointer:
        return self.place.to("i64") + index

    def clear(self) -> None:
        self._field(0).clear(_ADDRESSES)

    def add(self, view: View, extents: Sequence[Extent]) -> None:
        """Adds the lines of a block of an array."""
        f, per_line = self.place.address.function, 8 * _LINE_BYTES // Type(view.base.element).bits
        axes = merged_axes(extents, [view], 0)
        length = axes.pop().length if axes and axes[-1].strides == (1,) else 1
        count = f.variable(self._field(_COUNT).load())
        for index in f.grid([axis.length for axis in axes]):
            row = view.pointer + ir.dot(index, [axis.strides[0] for axis in axes])
            for element in f.range(length, step=per_line):
                self._field(_ADDRESSES + count.get()).to("ptr").store((row + element).address)
                count.set(ir.minimum(count.get() + 1, _MOST_LINES))
        self._field(_COUNT).store(count.get())

    def spread_over(self, turns: int) -> None:
        self._field(_PER_TURN).store((self._field(_COUNT).load() + (turns - 1)) // turns)

    def take_turn(self) -> None:
        f, first = self.place.address.function, self._field(_NEXT).load()
        stop = ir.minimum(first + self._field(_PER_TURN).load(), self._field(_COUNT).load())
        for_reading_into_l2 = [f.typed(each, Type("i32")) for each in (0, 2, 1)]
        for index in f.range(stop, start=first):
            address = self._field(_ADDRESSES + index).to("ptr").load()
            f.run("llvm.prefetch.p0", address, *for_reading_into_l2)
        self._field(_NEXT).store(stop)
