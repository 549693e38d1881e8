"""The micro-kernel's tables, which locate positions and taps in a packed window.

Their masks let it skip products with zero padding. Each tap along an outer axis has a bit. A tap's
mask holds its own bits, and a position's holds those of the taps that it finds in the padding.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxconv.cpu import ir
from jaxconv.cpu.blocking import Blocking
from jaxconv.cpu.ir import Function, Int, Pointer
from jaxconv.cpu.microkernel import TableWriter
from jaxconv.cpu.views import dense_strides

_MASK_BITS = 63


def _bits(blocking: Blocking) -> dict[tuple[int, int], int]:
    """Returns the bit of each axis and tap offset that may fall in zero padding."""
    pairs = (
        (axis, offset)
        for axis, slide in enumerate(blocking.slides[:-1])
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


def _padding_mask(f: Function, blocking: Blocking, steps: Sequence[Int]) -> Int:
    mask: Int = 0
    for (axis, offset), bit in _bits(blocking).items():
        slide = blocking.slides[axis]
        index = f.typed(steps[axis] * slide.stride + offset, ir.INDEX)
        mask = mask | ir.select((index < -slide.history) | (index >= slide.size), bit, 0)
    return mask


def positions(
    blocking: Blocking,
    place: Pointer,
    box: list[Int],
    counts: Sequence[Int],
    strides: Sequence[int],
) -> TableWriter:
    """Lists the first `counts` positions of a box, with their offsets by these other strides."""
    f, writer, origin = place.address.function, TableWriter(place), blocking.origin(box)
    for outer in f.grid(counts[:-1]):
        mask = _padding_mask(f, blocking, [a + b for a, b in zip(origin, outer, strict=False)])
        for inner in f.range(counts[-1]):
            index = (*outer, inner)
            writer.append(ir.dot(index, window_steps(blocking)), ir.dot(index, strides), mask)
    return writer
