"""The candidate sizes of channel blocks and boxes of positions."""

import math
from collections.abc import Iterator

from jaxconv.cpu import cost, winograd
from jaxconv.cpu.blocking import window
from jaxconv.cpu.layer import Layer, cdiv, round_up
from jaxconv.spec.layout import Layout


def _smaller(size: int, total: int, multiple: int = 1) -> int:
    """Returns the next size down that cuts `total` into nearly equal blocks."""
    units = min(size // multiple - 1, size * 7 // (8 * multiple))
    return multiple * cdiv(cdiv(total, multiple), cdiv(cdiv(total, multiple), max(units, 1)))


def block_sizes(total: int, multiple: int) -> Iterator[int]:
    yield (size := round_up(total, multiple))
    while size > multiple:
        yield (size := _smaller(size, total, multiple))


def shrinking(layer: Layer, winograd_axes: int) -> Iterator[tuple[int, ...]]:
    """Yields ever smaller boxes, each cut along the axis where that adds least packing."""
    slides = layer.slides
    multiples = [1] * (len(slides) - winograd_axes) + [winograd.OUTPUTS] * winograd_axes

    overheads = [0] * (len(slides) - 1) + [cost.row_overhead(layer)]
    if layer.has_narrow_groups and layer.spec.layout is Layout.CHANNELS_FIRST:
        overheads[-1] *= 8  # Its time goes on moving data, which is fastest in whole rows.

    def packed(axis: int, size: int) -> int:
        return cdiv(slides[axis].steps, size) * (window(slides[axis], size).slots + overheads[axis])

    def growth(axis: int) -> float:
        size = _smaller(box[axis], slides[axis].steps, multiples[axis])
        return math.log(packed(axis, size) / packed(axis, box[axis])) / math.log(box[axis] / size)

    box = [round_up(slide.steps, n) for slide, n in zip(slides, multiples, strict=True)]
    while True:
        if math.prod(box) <= 2**14:
            yield tuple(box)
        if not (axes := [axis for axis, n in enumerate(multiples) if box[axis] > n]):
            return
        axis = min(axes, key=growth)
        box[axis] = _smaller(box[axis], slides[axis].steps, multiples[axis])
