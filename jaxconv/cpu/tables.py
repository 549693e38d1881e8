"""The micro-kernel's tables, which locate positions and taps in a packed window.

Their masks let it skip products with zero padding. Each tap along each axis has a bit. A tap's
mask holds its own bits, and a position's holds those of the taps that it finds in the padding.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxconv.cpu.blocking import Blocking
from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.ir import Function, Int, Pointer
from jaxconv.cpu.codegen.views import dense_strides
from jaxconv.cpu.layer import cdiv
from jaxconv.cpu.microkernel import TableWriter

_MASK_BITS = 63


def _bits(blocking: Blocking) -> dict[tuple[int, int], int]:
    """Returns the bit of each axis and tap offset that may fall in zero padding."""
    pairs = (
        (axis, offset)
        for axis, slide in enumerate(blocking.slides)
        for offset in slide.offsets
        if slide.mode == "zeros"
        and (offset < -slide.history or (slide.steps - 1) * slide.stride + offset >= slide.size)
    )
    return {pair: 1 << bit for bit, pair in zip(range(_MASK_BITS), pairs, strict=False)}


class PlacedTap(NamedTuple):
    """A tap of the whole kernel: its phase, its row-major number, and its place in a window."""

    phase: tuple[int, ...]
    number: int
    offset: int
    mask: int


def taps(blocking: Blocking) -> list[PlacedTap]:
    """Returns the taps by phase, and within a phase in row-major order."""
    bits, numbering = _bits(blocking), dense_strides([slide.kernel for slide in blocking.slides])
    placed = []
    for chosen in itertools.product(*(slide.taps for slide in blocking.slides)):
        slots = (each.slot(tap.offset) for each, tap in zip(blocking.windows, chosen, strict=True))
        placed.append(
            PlacedTap(
                tuple(tap.phase for tap in chosen),
                int(math.sumprod((tap.number for tap in chosen), numbering)),
                int(math.sumprod(slots, blocking.window_strides[:-2])),
                sum(bits.get((axis, tap.offset), 0) for axis, tap in enumerate(chosen)),
            )
        )
    return sorted(placed)


def window_steps(blocking: Blocking) -> list[int]:
    """Returns how far one step along each axis moves in the packed window."""
    return [w.step * s for w, s in zip(blocking.windows, blocking.window_strides, strict=False)]


def _padding_mask(f: Function, blocking: Blocking, steps: Mapping[int, Int]) -> Int:
    """Returns the bits of the taps that find padding, from these steps along some of the axes."""
    mask: Int = 0
    for (axis, offset), bit in _bits(blocking).items():
        if axis in steps:
            slide = blocking.slides[axis]
            index = f.typed(steps[axis] * slide.stride + offset, ir.INDEX)
            mask = mask | ir.select((index < -slide.history) | (index >= slide.size), bit, 0)
    return mask


def _list(
    writer: TableWriter,
    blocking: Blocking,
    origin: Sequence[Int],
    counts: Sequence[Int],
    strides: Sequence[int],
    columns: tuple[Int, Int],
    mask: Int = 0,
) -> None:
    """Appends the positions whose last index is in the range `columns`."""
    f = writer.function
    for outer in f.grid(counts[:-1]):
        steps = {axis: origin[axis] + index for axis, index in enumerate(outer)}
        both = mask | _padding_mask(f, blocking, steps)
        for inner in f.range(columns[1], start=columns[0]):
            index = (*outer, inner)
            writer.append(ir.dot(index, window_steps(blocking)), ir.dot(index, strides), both)


def row_starts(
    blocking: Blocking,
    place: Pointer,
    box: list[Int],
    counts: Sequence[Int],
    strides: Sequence[int],
) -> TableWriter:
    """Lists the first position in each row of a box, with its offset by these other strides."""
    _list(writer := TableWriter(place), blocking, blocking.origin(box), counts, strides, (0, 1))
    return writer


def positions(
    blocking: Blocking,
    place: Pointer,
    box: list[Int],
    counts: Sequence[Int],
    strides: Sequence[int],
) -> TableWriter:
    """Lists every position in a box, with its offset by these other strides.

    The columns that touch the padding are listed one by one, so that tiles share their masks.
    """
    f, writer, origin = place.address.function, TableWriter(place), blocking.origin(box)
    slide, last = blocking.slides[-1], len(counts) - 1
    inside = (
        cdiv(-slide.history - slide.offsets[0], slide.stride),
        cdiv(slide.size - slide.offsets[-1], slide.stride),
    )
    low = ir.minimum(ir.maximum(inside[0] - origin[-1], 0), counts[-1])
    high = ir.minimum(ir.maximum(inside[1] - origin[-1], low), counts[-1])
    if not any(axis == last for axis, _ in _bits(blocking)):
        low, high = 0, counts[-1]
    for start, stop in ((0, low), (high, counts[-1])):
        for column in f.range(stop, start=start):
            mask = _padding_mask(f, blocking, {last: origin[-1] + column})
            _list(writer, blocking, origin, counts, strides, (column, column + 1), mask)
    _list(writer, blocking, origin, counts, strides, (low, high))
    return writer
