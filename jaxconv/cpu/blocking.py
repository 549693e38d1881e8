"""`Blocking`: how a layer is cut into pieces that fit in cache, and how their input is laid out.

A *box* is a block of positions. Its *window* is the part of the padded input that it reads, which
is packed into scratch memory, channels-last, for one block of input channels at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxconv.cpu import winograd
from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.elementwise import Extent, part
from jaxconv.cpu.codegen.ir import Function, Int, Pointer
from jaxconv.cpu.codegen.views import dense_strides
from jaxconv.cpu.layer import Layer, Slide, cdiv, round_up
from jaxconv.cpu.microkernel import ENTRY, Product, Tile

LINE = 16  # The floats in a cache line.


class Window(NamedTuple):
    """What a box reads along one axis: from each start, `length` inputs that are `spacing` apart.

    Attributes:
      starts: Relative to the box's first step. There are several where taps are far apart.
      step: How many slots of the packed window a step moves by.
    """

    starts: tuple[int, ...]
    length: int
    spacing: int
    step: int

    @property
    def slots(self) -> int:
        return len(self.starts) * self.length

    def slot(self, offset: int) -> int:
        """Returns where the first step finds the tap with this offset."""
        if len(self.starts) > 1:
            return self.starts.index(offset) * self.length
        return (offset - self.starts[0]) // self.spacing


def window(slide: Slide, steps: int) -> Window:
    offsets = slide.offsets
    spacing = math.gcd(slide.stride, *(offset - offsets[0] for offset in offsets))
    length = ((steps - 1) * slide.stride + offsets[-1] - offsets[0]) // spacing + 1
    if length <= len(offsets) * steps:
        return Window((offsets[0],), length, spacing, slide.stride // spacing)
    return Window(tuple(offsets), steps, slide.stride, 1)


def spread(floats: int) -> int:
    """Returns a distance between rows at which they do not all compete for a few cache sets."""
    return floats + LINE if floats % (8 * LINE) == 0 else floats


@dataclasses.dataclass(frozen=True)
class Blocking:
    """The sizes of the pieces that a layer is cut into.

    Attributes:
      slides: The layer's, or in `transformed` those of Winograd's products.
      box: The steps along each of them.
      groups, inputs, outputs: The groups in a piece, and the channels of each.
      winograd_axes: How many of the last axes use Winograd's method.
    """

    layer: Layer
    slides: tuple[Slide, ...]
    tile: Tile
    box: tuple[int, ...]
    groups: int
    inputs: int
    outputs: int
    winograd_axes: int = 0

    @functools.cached_property
    def windows(self) -> tuple[Window, ...]:
        return tuple(map(window, self.slides, self.box))

    @functools.cached_property
    def boxes(self) -> tuple[int, ...]:
        """The number of boxes along each axis."""
        return tuple(cdiv(slide.steps, n) for slide, n in zip(self.slides, self.box, strict=True))

    @property
    def taps(self) -> int:
        return math.prod(slide.kernel for slide in self.slides)

    @property
    def halves(self) -> int:
        """How many packed blocks are merged into one, for an instruction that takes pairs."""
        return 2 if self.tile.product is Product.BFLOAT16_PAIRS else 1

    @property
    def depth(self) -> int:
        """How many neighbouring input channels share a word. `inputs` counts words."""
        return self.tile.depth

    @property
    def channels(self) -> int:
        """The input channels that are multiplied at once."""
        return self.halves * self.depth * self.inputs

    @property
    def panel_shape(self) -> tuple[int, int]:
        """The groups and the output channels that a register tile spans."""
        columns = self.tile.columns
        return (columns, 1) if self.tile.product is Product.BY_GROUP else (1, columns)

    def channel_strides(self, channels: int) -> tuple[int, int]:
        """Returns the strides of the groups and of their channels, at one position."""
        return (1, self.groups) if self.tile.product is Product.BY_GROUP else (channels, 1)

    @property
    def panels(self) -> int:
        return self.groups * self.outputs // self.tile.columns

    @functools.cached_property
    def window_strides(self) -> tuple[int, ...]:
        """The strides of the packed window's axes, then of its groups and its channels."""
        pitch = spread(self.groups * self.inputs)
        slots = dense_strides([*(each.slots for each in self.windows), pitch])[:-1]
        return (*slots, *self.channel_strides(self.inputs))

    @property
    def window_floats(self) -> int:
        return round_up(self.windows[0].slots * self.window_strides[0], LINE)

    @functools.cached_property
    def transformed(self) -> "Blocking":
        """The blocking of the products: this one, or that of one of Winograd's `points`.

        There a tile of outputs is one position, and the layer is pointwise along those axes.
        """
        if not (count := self.winograd_axes):
            return self
        tiles = [cdiv(slide.steps, winograd.OUTPUTS) for slide in self.slides[-count:]]
        return dataclasses.replace(
            self,
            slides=(*self.slides[:-count], *(Slide(n, n) for n in tiles)),
            box=(*self.box[:-count], *(n // winograd.OUTPUTS for n in self.box[-count:])),
            winograd_axes=0,
        )

    @property
    def points(self) -> int:
        return winograd.POINTS**self.winograd_axes

    def origin(self, box: list[Int]) -> list[Int]:
        """Returns the first step of the box with these coordinates."""
        return [index * steps for index, steps in zip(box, self.box, strict=True)]

    def steps_of(self, box: list[Int]) -> list[Extent]:
        return list(map(part, self.origin(box), self.box, (slide.steps for slide in self.slides)))

    def outputs_of(self, box: list[Int]) -> tuple[list[Int], list[Extent]]:
        """Returns a box's first output, and how many it has along each axis."""
        sizes = [n * slide.phases for n, slide in zip(self.box, self.slides, strict=True)]
        first = [index * size for index, size in zip(box, sizes, strict=True)]
        return first, list(map(part, first, sizes, (slide.outputs for slide in self.slides)))

    def inputs_of(self, box: list[Int]) -> tuple[list[Int], list[Extent]]:
        """Returns the first input of a box's window, and how many it spans along each axis."""
        first, extents = [], []
        for origin, steps, slide in zip(self.origin(box), self.box, self.slides, strict=True):
            start, most = (
                origin * slide.stride + slide.offsets[0],
                slide.end(steps) - slide.offsets[0],
            )
            first.append(ir.maximum(start, 0))
            extents.append(Extent(ir.minimum(start + most, slide.size) - first[-1], most))
        return first, extents

    def output_channels(self, group: Int, output: Int) -> list[Extent]:
        """Returns the extents of the piece that starts at this group and output channel."""
        layer = self.layer
        return [part(group, self.groups, layer.groups), part(output, self.outputs, layer.outputs)]

    def panels_of(self, f: Function, group: Int, output: Int) -> Iterator[tuple[Int, Int]]:
        """Loops over that piece's panels, as the group and the channel where each starts in it."""
        groups, outputs = self.output_channels(group, output)
        for first_group in f.range(groups.length, step=self.panel_shape[0]):
            for first_output in f.range(outputs.length, step=self.panel_shape[1]):
                yield first_group, first_output


def plane(floats: int) -> int:
    """Returns the distance between two of Winograd's points' buffers: an odd number of lines."""
    return (cdiv(floats, LINE) | 1) * LINE


def scratch_bytes(floats: Mapping[str, int]) -> int:
    return 4 * sum(round_up(each, LINE) for each in floats.values())


def allocate(scratch: Pointer, floats: Mapping[str, int]) -> dict[str, Pointer]:
    """Returns where each buffer lies in a worker's scratch."""
    places, offset = {}, 0
    for name, size in floats.items():
        places[name], offset = scratch + offset, offset + round_up(size, LINE)
    return places


def table_floats(entries: int, tile: Tile) -> int:
    """Returns the room for a table of the micro-kernel's, with its padding."""
    return 2 * ENTRY * (entries + tile.rows)
