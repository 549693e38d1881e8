"""The weight gradient's kernel.

A task makes one block of the gradient, for every tap, from one share of the positions:

    for each box of the share:
        pack the box's window of x
        for each panel of output channels, as wide as the register tile:
            pack its cotangents
            add the products to the sums

Where there are several shares, a second stage adds their sums in order. Boxes and shares depend on
the layer alone, so the bits do not depend on the number of threads or the width of a vector.

The layer's spec gives the cotangent's type as `w_dtype`, and the gradient's as `out_dtype`.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping

from jaxconv.cpu import microkernel, packing, tables, winograd
from jaxconv.cpu.blocking import LINE, Blocking, allocate, plane, spread, table_floats
from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.elementwise import Extent, elementwise, part, whole
from jaxconv.cpu.codegen.ir import Function, Int, Pointer, Value
from jaxconv.cpu.codegen.views import View, dense_strides
from jaxconv.cpu.layer import Layer, cdiv, round_up
from jaxconv.cpu.microkernel import Product, Run, Table, TableWriter

# The elements of the gradient that one task of the second stage adds up.
REDUCED_AT_ONCE = 4096


def elements(layer: Layer) -> int:
    return math.prod(layer.spec.geometry.w_shape)


def _sums_strides(blocking: Blocking) -> tuple[int, ...]:
    """Returns the strides of the taps, the groups, the input channels and the output channels."""
    pitch = spread(blocking.groups * blocking.outputs)
    group, output = blocking.channel_strides(blocking.outputs)
    return blocking.inputs * pitch, group, pitch, output


def _sums_floats(blocking: Blocking) -> int:
    return blocking.taps * _sums_strides(blocking)[0]


def _panel_strides(blocking: Blocking) -> tuple[int, ...]:
    return dense_strides([*blocking.box, *blocking.panel_shape])


def _panel_floats(blocking: Blocking) -> int:
    return round_up(math.prod(blocking.box) * blocking.tile.columns, LINE)


def scratch_floats(blocking: Blocking) -> dict[str, int]:
    inner = blocking.transformed
    floats = {
        "window": blocking.halves * blocking.window_floats,
        "panel": blocking.halves * _panel_floats(blocking),
        "sums": _sums_floats(blocking),
        "rows": table_floats(inner.taps * inner.inputs, blocking.tile),
        "runs": table_floats(math.prod(inner.box[:-1]), blocking.tile),
    }
    if blocking.winograd_axes:
        sizes = inner.window_floats, _panel_floats(inner), _sums_floats(inner)
        for name, size in zip(("window", "panel", "sums"), sizes, strict=True):
            floats[f"transformed {name}"] = blocking.points * plane(size)
    return floats


def task_grid(blocking: Blocking, shares: int) -> tuple[int, ...]:
    """Returns the number of shares, and of blocks of groups, input channels and output channels."""
    layer = blocking.layer
    totals = layer.groups, layer.inputs, layer.outputs
    return shares, *map(cdiv, totals, (blocking.groups, blocking.inputs, blocking.outputs))


@dataclasses.dataclass
class _Task:
    """Writes the code of one task of the first stage."""

    blocking: Blocking
    lanes: int
    f: Function
    buffers: Mapping[str, Value]
    scratch: Mapping[str, Pointer]
    group: Int
    input: Int
    output: Int

    def _box(self, number: Int) -> list[Int]:
        return ir.unravel(number, self.blocking.boxes)

    def _input_channels(self) -> list[Extent]:
        blocking, layer = self.blocking, self.blocking.layer
        groups = part(self.group, blocking.groups, layer.groups)
        return [groups, part(self.input, blocking.inputs, layer.inputs)]

    def _pack_window(self, number: Int, buffer: Pointer, half: Int) -> None:
        blocking, layer = self.blocking, self.blocking.layer
        x = View.of(self.buffers["x"], layer.spec.x_dtype, layer.x_strides)
        x = x.moved(*[0] * len(layer.slides), self.group, self.input)
        channels = self._input_channels()
        box = self._box(number + half)
        packing.pack_window(blocking, buffer, x, None, box, channels, self.lanes)

    def _pack_panel(self, number: Int, group: Int, output: Int, buffer: Pointer, half: Int) -> None:
        blocking, layer, spec = self.blocking, self.blocking.layer, self.blocking.layer.spec
        first, extents = blocking.outputs_of(self._box(number + half))
        extents += map(part, (group, output), blocking.panel_shape, (layer.groups, layer.outputs))
        shape = (*blocking.box, *blocking.panel_shape)
        packing.clear_if_short(buffer, _panel_floats(blocking), extents, shape)
        g = View.of(self.buffers["g"], spec.w_dtype, layer.y_strides).moved(*first, group, output)
        to = packing.needed_rounding(spec.w_dtype, spec.numerics.operands[1])
        packing.copy(View(buffer, _panel_strides(blocking)), g, extents, self.lanes, to)

    def _transform_panel(self) -> None:
        blocking, inner = self.blocking, self.blocking.transformed
        rank, strides = blocking.winograd_axes, _panel_strides(blocking)[:-2]
        tiles = (*strides[:-rank], *(stride * winograd.OUTPUTS for stride in strides[-rank:]))
        points = packing.point_strides(rank, _panel_floats(inner))
        winograd.transform(
            self.f,
            winograd.transposed(winograd.OUTPUT),
            View(self.scratch["transformed panel"], (*_panel_strides(inner)[:-2], 1, *points)),
            View(self.scratch["panel"], (*tiles, 1, *strides[-rank:])),
            [*inner.box, blocking.tile.columns],
            blocking.tile.lanes,
        )

    def _transform_sums(self) -> None:
        inner, rank = self.blocking.transformed, self.blocking.winograd_axes
        tap = _sums_strides(inner)[0]
        taps = dense_strides([inner.taps, *[winograd.TAPS] * rank, tap])
        target = View(self.scratch["sums"], (taps[0], 1, *taps[1:-1]))
        points = packing.point_strides(rank, _sums_floats(inner))
        source = View(self.scratch["transformed sums"], (tap, 1, *points))
        matrix = winograd.transposed(winograd.FILTER)
        winograd.transform(self.f, matrix, target, source, [inner.taps, tap], inner.tile.lanes)

    def _rows(self) -> Table:
        inner, writer = self.blocking.transformed, TableWriter(self.scratch["rows"])
        tap_stride, _, input_stride, _ = _sums_strides(inner)
        taps = tables.taps(inner)
        listed = self.f.table([n for tap in taps for n in (tap.offset, tap.number, tap.mask)])
        for tap, channel in self.f.grid([len(taps), inner.inputs]):
            offset, number, mask = ((listed + (3 * tap + field)).load() for field in range(3))
            writer.append(
                offset + channel * inner.window_strides[-1],
                number * tap_stride + channel * input_stride,
                mask,
            )
        return writer.padded(inner.tile)

    def _runs(self, number: Int) -> TableWriter:
        """Lists the box's rows as runs. Two boxes that are packed together share all their rows."""
        inner, box = self.blocking.transformed, self._box(number)
        counts = inner.box if inner.halves > 1 else [each.length for each in inner.steps_of(box)]
        strides = _panel_strides(inner)[:-2]
        return tables.row_starts(inner, self.scratch["runs"], box, counts, strides)

    def _add_box(self, rows: Table, number: Int, is_first: Value | bool) -> None:
        f, blocking, scratch = self.f, self.blocking, self.scratch
        inner, tile, floats = blocking.transformed, blocking.tile, _panel_floats(blocking)
        pack = functools.partial(self._pack_window, number)
        window, runs = packing.ready_window(blocking, scratch, pack, self.lanes), self._runs(number)
        run = Run(inner.box[-1], tables.window_steps(inner)[-1], tile.columns, tile.lanes)
        # Paired boxes have different padding, and narrow groups would not repay the check.
        wants_to_skip = runs.has_masks() & (tile.product is Product.OUTER)
        prefix = "transformed " if blocking.winograd_axes else ""
        for group, output in blocking.panels_of(f, self.group, self.output):
            pack = functools.partial(
                self._pack_panel, number, self.group + group, self.output + output
            )
            packing.pack_halves(blocking, scratch["panel"], floats, pack)
            may_skip = packing.is_finite(blocking, scratch["panel"], floats, wants_to_skip)
            if blocking.winograd_axes:
                self._transform_panel()
            for point in f.range(blocking.points):
                a = window + point * plane(inner.window_floats) + group * inner.window_strides[-2]
                b = scratch[f"{prefix}panel"] + point * plane(_panel_floats(inner))
                c = scratch[f"{prefix}sums"] + point * plane(_sums_floats(inner))
                c += ir.dot((0, group, 0, output), _sums_strides(inner))
                microkernel.multiply(
                    tile, run, (a, b, c), None, rows, runs.table(), may_skip, is_first
                )

    def write(self, first_box: Int, stop: Int, target: View) -> None:
        blocking, layer, rows = self.blocking, self.blocking.layer, self._rows()
        for number in self.f.range(stop, start=first_box, step=blocking.halves):
            self._add_box(rows, number, number <= first_box)
        if blocking.winograd_axes:
            self._transform_sums()
        extents = [
            whole(blocking.taps),
            *self._input_channels(),
            part(self.output, blocking.outputs, layer.outputs),
        ]
        target = target.moved(0, self.group, self.input, self.output)
        sums = View(self.scratch["sums"], _sums_strides(blocking))
        elementwise(self.f, [target], [sums], extents, self.lanes)


def write_task(
    blocking: Blocking,
    shares: int,
    lanes: int,
    f: Function,
    buffers: Mapping[str, Value],
    index: Value,
    scratch: Pointer,
) -> None:
    layer, boxes = blocking.layer, math.prod(blocking.boxes)
    share, *blocks = ir.unravel(index, task_grid(blocking, shares))
    sizes = blocking.groups, blocking.inputs, blocking.outputs
    group, input, output = (block * size for block, size in zip(blocks, sizes, strict=True))
    target = View.of(buffers["dw"], layer.spec.numerics.out_dtype, layer.w_strides)
    if shares > 1:
        target = View(Pointer(buffers["shares"], "float"), layer.w_strides, share * elements(layer))
    packed = boxes // blocking.halves
    first, stop = (each * packed // shares * blocking.halves for each in (share, share + 1))
    places = allocate(scratch, scratch_floats(blocking))
    _Task(blocking, lanes, f, buffers, places, group, input, output).write(first, stop, target)


def write_reduction(
    layer: Layer,
    shares: int,
    lanes: int,
    f: Function,
    buffers: Mapping[str, Value],
    index: Value,
    _: Pointer,
) -> None:
    """Adds the shares' sums to the first one's, and stores the total."""
    first, size = index * REDUCED_AT_ONCE, elements(layer)
    extents = [part(first, REDUCED_AT_ONCE, size)]
    total = View(Pointer(buffers["shares"], "float"), (1,), first)
    for share in f.range(shares, start=1):
        terms = [total, total.moved(share * size)]
        elementwise(f, [total], terms, extents, lanes, lambda pair, _: [pair[0] + pair[1]])
    dw = View.of(buffers["dw"], layer.spec.numerics.out_dtype, (1,)).moved(first)
    elementwise(f, [dw], [total], extents, lanes)
