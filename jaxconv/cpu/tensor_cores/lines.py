"""`Lines`: x's rows and w's columns, packed in the order of a tensor core's slots."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

from jaxconv.cpu.codegen import ir, scalar_jax
from jaxconv.cpu.codegen.ir import Int, Pointer, Value
from jaxconv.cpu.codegen.views import View
from jaxconv.cpu.indices import Locator
from jaxconv.cpu.layer import cdiv, round_up
from jaxconv.cpu.sum_tile import SumTile
from jaxconv.cpu.tensor_cores import arithmetic
from jaxconv.numerics import rounding
from jaxconv.spec import formats
from jaxconv.spec.accumulate.tensor_cores import read_as
from jaxconv.spec.numerics import unit_formats
from jaxconv.sums.slots import BLOCK, LANE, BlockedSum, Slots

CHUNK_SLOTS = 128
_NO_TERM = -(2**31)  # The bits of -0. A real zero is packed as +0.


@dataclasses.dataclass(frozen=True)
class Lines:
    """The lines of a tile, for vectors of `lanes` outputs.

    A packed line has the significands of a chunk of the blocks, their exponents, and a flag for
    whether it has inf or NaN. If its operand varies along the vectors, each slot holds a vector.
    """

    tile: SumTile
    lanes: int

    @property
    def slots(self) -> Slots:
        assert isinstance(self.tile.spec.sum, BlockedSum)
        return self.tile.spec.sum.slots

    @functools.cached_property
    def across(self) -> tuple[str, int]:
        """The label that vectors run along, with its size. It is the last that fills them well."""
        sizes = zip(self.tile.spec.sum.y, self.tile.tile, strict=True)
        linear = [("", 1), *(pair for pair in sizes if self.tile.is_linear(pair[0]))]
        return max(reversed(linear), key=lambda a: round(4 * a[1] / round_up(a[1], self.lanes), 0))

    def _extents(self, side: str) -> dict[str, int]:
        sizes = self.tile.labels(side).items()
        return {a: cdiv(size, self.lanes) if a == self.across[0] else size for a, size in sizes}

    def count(self, side: str) -> int:
        return math.prod(self._extents(side).values())

    def coordinates(self, side: str, line: Int) -> dict[str, Int]:
        """Returns the coordinates in the tile of a line, or of its first lane."""
        extents = self._extents(side)
        found = zip(extents, ir.unravel(line, list(extents.values())), strict=True)
        return {a: index * self.lanes if a == self.across[0] else index for a, index in found}

    def used_lanes(self, within: Mapping[str, Int]) -> Int:
        """Returns how many lanes of the vector at these coordinates are in the tile."""
        label, size = self.across
        if size < self.lanes or size % self.lanes == 0:
            return min(size, self.lanes)
        return ir.minimum(size - within[label], self.lanes)

    def width(self, side: str) -> int:
        """Returns the number of values in a slot."""
        return self.lanes if self.across[0] in getattr(self.tile.spec.sum, side) else 1

    @property
    def chunk_blocks(self) -> int:
        return min(CHUNK_SLOTS // self.slots.lanes, self.slots.blocks)

    def _values(self, side: str) -> int:
        return round_up(self.chunk_blocks * self.slots.lanes * self.width(side), self.lanes)

    def pitch(self, side: str) -> int:
        """Returns the length of a packed line."""
        return 2 * self._values(side) + self.lanes

    def special_flag(self, side: str, line: Pointer) -> Pointer:
        return (line + 2 * self._values(side)).to("i32")

    def read(self, side: str, line: Pointer, slot: Int) -> arithmetic.Split:
        """Returns a slot of a packed line, as vectors."""
        width = self.width(side)
        place = line + slot * width
        parts = place.load(width), (place + self._values(side)).to("i32").load(width)
        return arithmetic.Split(*(each.broadcast(self.lanes // width) for each in parts))

    def pack(
        self,
        side: str,
        array: View,
        within: Mapping[str, Int],
        starts: Value,
        first_block: Int,
        line: Pointer,
    ) -> None:
        """Packs the chunk that starts at a block, of the line at these coordinates."""
        f, slots, width = starts.function, self.slots, self.width(side)
        looped, axes = self.tile.in_whole(within, starts), getattr(self.tile.spec.sum, side)
        strides = dict(zip(axes, array.strides, strict=True))
        channel_stride = strides.get(slots.channels[0][0], 0) if slots.channels else 0
        vector = strides.get(self.across[0], 0), width, self.used_lanes(within) if width > 1 else 1
        for i in f.range(ir.minimum(slots.blocks - first_block, self.chunk_blocks)):
            block = f.typed(first_block + i, ir.INDEX)
            for lane, length in self._runs(block):
                locator = Locator(f, self.tile.spec.sum, looped | {BLOCK: block, LANE: lane})
                first = array.moved(*map(locator.index, axes))
                place = line + (i * slots.lanes + lane) * width
                if width == 1:
                    _store_marked(place, first.load(channel_stride, length), locator)
                    continue
                for step in f.range(length):
                    values = first.shifted(step * channel_stride).load(*vector)
                    _store_marked(place + step * width, values, locator)
        self._split(side, line)

    def _runs(self, block: Value) -> Iterator[tuple[Int, int]]:
        """Loops over a block's evenly spaced slots. Yields the first of each run, and how many."""
        f, slots, is_one_run = block.function, self.slots, False
        is_linear = len(slots.channels) == 1 and self.tile.is_linear(slots.channels[0][0])
        if is_linear and slots.order.channel_block % slots.lanes == 0:
            is_one_run = slots.locate(block, slots.lanes - 1)[1]
        for is_whole in f.cases(is_one_run):
            if is_whole:
                yield 0, slots.lanes
            else:
                yield from ((lane, 1) for lane in f.range(slots.lanes))

    def _split(self, side: str, line: Pointer) -> None:
        """Rounds a line's values to their format, and replaces them with their parts."""
        spec, position, half = self.tile.spec, "xw".index(side), self._values(side)
        names = unit_formats(spec.numerics)
        target, format = names[position], read_as(names)[position]
        (flag := self.special_flag(side, line)).store(0)
        for i in line.address.function.range(half, step=self.lanes):
            values = (line + i).load(self.lanes)
            is_term = values.cast("bitcast", "i32").differs(_NO_TERM)
            if not formats.fits(getattr(spec, f"{side}_dtype"), target):
                values = scalar_jax.apply(rounding.round_to, values, target=target)
            significand, exponent = parts = arithmetic.split(values, format)
            flag.store(flag.load() | arithmetic.has_special(parts).cast("zext", "i32"))
            (line + i).store(significand)
            (line + half + i).to("i32").store(ir.select(is_term, exponent, arithmetic.NO_TERM))


def _store_marked(place: Pointer, values: Value, locator: Locator) -> None:
    """Stores values, or zeros if they lie in the padding, or the mark of no term."""
    bits, f = values.cast("bitcast", "i32"), values.function
    real = ir.select(locator.is_stored, ir.select(bits.equals(_NO_TERM), 0, bits), 0)
    place.to("i32").store(ir.select(locator.is_term, real, f.typed(_NO_TERM, bits.type)))
