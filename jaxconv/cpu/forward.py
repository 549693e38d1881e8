"""The forward kernel, which also runs transposed convolutions and input gradients.

A task makes one box of outputs for one block of output channels:

    for each block of input channels:
        pack the box's window
        for each panel of output channels, as wide as the register tile:
            pack its weights
            add the products to the sums
    finish and store the sums

So an output adds up blocks of input channels in order, each a chain over taps and then channels.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from jaxconv.cpu import epilogue, microkernel, packing, prefetch, tables, winograd
from jaxconv.cpu.blocking import LINE, Blocking, allocate, plane, spread, table_floats
from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.elementwise import Extent, part, whole
from jaxconv.cpu.codegen.ir import Function, Int, Pointer, Value
from jaxconv.cpu.codegen.views import View, dense_strides
from jaxconv.cpu.decode import sums as decode
from jaxconv.cpu.integers import packing as integer_packing
from jaxconv.cpu.layer import cdiv, round_up
from jaxconv.cpu.microkernel import DOT_LANES, ENTRY, Product, Run, Table, TableWriter

# With so few steps, or with rows of weights so short, they stay in cache without being packed.
_FEW_STEPS, _SOME_STEPS, _SHORT_ROW = 16, 64, 128
_LARGE_ARRAY = 2**19  # In elements. Little of such an array stays in a core's caches.


def _sums_in_place(blocking: Blocking) -> bool:
    """Returns whether sums can go straight into the output: no epilogue, and whole tiles fit."""
    layer, spec = blocking.layer, blocking.layer.spec
    is_plain = spec.numerics == spec.numerics.unrounded("float32") and not spec.numerics.round_sum
    groups, outputs = blocking.panel_shape
    return (
        is_plain
        and not layer.is_integer
        and spec == spec.without_epilogue()
        and blocking.slides == layer.slides  # Not those of Winograd's products.
        and not (blocking.winograd_axes or decode.suits(layer))
        and layer.y_strides[-1] == 1
        and (groups == 1 or layer.outputs == 1)
        and layer.groups % groups == layer.outputs % outputs == 0
        and all(slide.outputs % slide.phases == 0 for slide in layer.slides)
    )


def _sums_strides(blocking: Blocking) -> tuple[int, ...]:
    """Returns the strides of a box's outputs along each axis, then of its groups and channels."""
    if _sums_in_place(blocking):
        return blocking.layer.y_strides
    sizes = [n * slide.phases for n, slide in zip(blocking.box, blocking.slides, strict=True)]
    pitch = spread(blocking.groups * blocking.outputs)
    return (*dense_strides([*sizes, pitch])[:-1], *blocking.channel_strides(blocking.outputs))


def _sums_floats(blocking: Blocking) -> int:
    return 0 if _sums_in_place(blocking) else blocking.box[0] * _sums_strides(blocking)[0]


def _panel_floats(blocking: Blocking) -> int:
    return round_up(blocking.taps * blocking.inputs * blocking.tile.columns, LINE)


def _reads_weights_in_place(blocking: Blocking) -> bool:
    """Returns whether each weight is used so few times that packing would not pay."""
    layer, tile, spec = blocking.layer, blocking.tile, blocking.layer.spec
    is_as_packed = (
        tile.product is Product.OUTER
        and spec.operand_formats[1] == spec.w_dtype == "float32"
        and layer.w_strides.output == 1
        and layer.outputs % tile.columns == layer.inputs % blocking.inputs == 0
    )
    most = _SOME_STEPS if layer.w_strides.input <= _SHORT_ROW else _FEW_STEPS
    return is_as_packed and layer.steps <= most and not blocking.winograd_axes


def _run(blocking: Blocking) -> Run:
    """Returns the micro-kernel's run of terms: one tap of every channel in the block."""
    tile = blocking.tile
    if tile.product is Product.DOT:
        return Run(blocking.inputs // DOT_LANES, DOT_LANES, DOT_LANES, blocking.inputs)
    b_step = blocking.layer.w_strides.input if _reads_weights_in_place(blocking) else tile.columns
    return Run(blocking.inputs, blocking.window_strides[-1], b_step, tile.lanes)


def _prefetched(blocking: Blocking) -> list[str]:
    """Returns the operands that are large, and are packed from many short rows."""
    layer, geometry = blocking.layer, blocking.layer.spec.geometry
    if blocking.channels >= layer.inputs or layer.spec.workspace_limit is not None:
        return []
    if _reads_weights_in_place(blocking):
        return []
    is_x_scattered = layer.x_strides[-1] == 1 and blocking.inputs <= 2 * LINE
    wanted = {
        "w": math.prod(geometry.w_shape) > _LARGE_ARRAY and layer.w_strides.tap > 1,
        "x": math.prod(geometry.x_shape) > _LARGE_ARRAY and is_x_scattered,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def scratch_floats(blocking: Blocking) -> dict[str, int]:
    inner, has_norm = blocking.transformed, blocking.layer.spec.norm is not None
    floats = {
        "window": blocking.halves * blocking.window_floats,
        "panel": blocking.halves * _panel_floats(blocking),
        "sums": _sums_floats(blocking),
        "upcoming": prefetch.FLOATS if _prefetched(blocking) else 0,
        "rows": table_floats(math.prod(inner.box), blocking.tile),
        "scales": _sums_floats(blocking) // _sums_strides(blocking)[-3] if has_norm else 0,
        "factors": blocking.groups * blocking.outputs if blocking.layer.is_integer else 0,
    }
    if decode.suits(blocking.layer):
        return {name: floats[name] for name in ("sums", "scales")}
    if blocking.winograd_axes:
        sizes = inner.window_floats, _panel_floats(inner), _sums_floats(inner)
        for name, size in zip(("window", "panel", "sums"), sizes, strict=True):
            floats[f"transformed {name}"] = blocking.points * plane(size)
    return floats


def task_grid(blocking: Blocking) -> tuple[int, ...]:
    """Returns the number of boxes along each axis, and of blocks of groups and of channels."""
    layer = blocking.layer
    channels = cdiv(layer.groups, blocking.groups), cdiv(layer.outputs, blocking.outputs)
    return (*blocking.boxes, *channels)


@dataclasses.dataclass
class _Task:
    """Writes the code of one task."""

    blocking: Blocking
    lanes: int
    f: Function
    buffers: Mapping[str, Value]
    scratch: Mapping[str, Pointer]
    box: list[Int]
    group: Int
    output: Int
    integers: integer_packing.Window | None

    def _prefetch(self, block: Int) -> prefetch.Queue | None:
        """Queues the operands of the block of input channels that follows this one."""
        blocking, layer, inner = self.blocking, self.blocking.layer, self.blocking.transformed
        if not (names := _prefetched(blocking)):
            return None
        spec, size = layer.spec, blocking.channels
        queue, following = prefetch.Queue(self.scratch["upcoming"]), block + size
        groups, outputs = blocking.output_channels(self.group, self.output)
        queue.clear()
        with self.f.when(following < layer.inputs):
            inputs = part(following, size, layer.inputs)
            if "w" in names:
                w = View.of(self.buffers["w"], spec.w_dtype, layer.w_strides)
                w = w.moved(0, self.group, following, self.output)
                queue.add(w, [whole(blocking.taps), groups, inputs, outputs])
            if "x" in names:
                x = View.of(self.buffers["x"], spec.x_dtype, layer.x_strides)
                first, extents = blocking.inputs_of(self.box)
                queue.add(x.moved(*first, self.group, following), [*extents, groups, inputs])
        tiles = blocking.points * blocking.panels * cdiv(math.prod(inner.box), inner.tile.rows)
        queue.spread_over(tiles * (inner.taps if _run(inner).is_long else 1))
        return queue

    def _inputs(self, first: Int) -> Extent:
        blocking, total = self.blocking, self.blocking.layer.inputs
        size = blocking.depth * blocking.inputs
        if total % blocking.channels == 0:
            return whole(size)
        return Extent(ir.maximum(ir.minimum(total - first, size), 0), size)

    def _pack_window(self, block: Int, buffer: Pointer, half: Int) -> None:
        blocking, layer = self.blocking, self.blocking.layer
        first = block + half * blocking.inputs
        start = (*[0] * len(layer.slides), self.group, first)
        x, history = (
            View.of(self.buffers[name], layer.spec.x_dtype, strides).moved(*start)
            if name in self.buffers
            else None
            for name, strides in (("x", layer.x_strides), ("history", layer.history_strides))
        )
        assert x is not None
        channels = [part(self.group, blocking.groups, layer.groups), self._inputs(first)]
        packing.pack_window(
            blocking, buffer, x, history, self.box, channels, self.lanes, self.integers
        )

    def _pack_panel(self, block: Int, group: Int, output: Int, buffer: Pointer, half: Int) -> None:
        blocking, layer, spec = self.blocking, self.blocking.layer, self.blocking.layer.spec
        first, (groups, outputs) = block + half * blocking.inputs, blocking.panel_shape
        shape = (blocking.taps, groups, blocking.inputs, outputs)
        extents = [
            whole(blocking.taps),
            part(group, groups, layer.groups),
            self._inputs(first),
            part(output, outputs, layer.outputs),
        ]
        strides = (blocking.inputs * blocking.tile.columns, 1, blocking.tile.columns, 1)
        if blocking.tile.product is Product.DOT:
            strides = (*strides[:2], 1, blocking.inputs)
        words = [*extents[:2], integer_packing.words_of(extents[2], blocking.depth), extents[3]]
        packing.clear_if_short(buffer, _panel_floats(blocking), words, shape)
        w = View.of(self.buffers["w"], spec.w_dtype, layer.w_strides).moved(0, group, first, output)
        if layer.is_integer:
            target = View(buffer, strides)
            return integer_packing.pack_weights(blocking, target, w, extents, self.lanes)
        to = packing.needed_rounding(spec.w_dtype, spec.numerics.operands[1])
        packing.copy(View(buffer, strides), w, extents, self.lanes, to)

    def _transform_panel(self) -> None:
        inner, rank = self.blocking.transformed, self.blocking.winograd_axes
        tap = inner.inputs * inner.tile.columns
        taps = dense_strides([inner.taps, *[winograd.TAPS] * rank, tap])
        source = View(self.scratch["panel"], (taps[0], 1, *taps[1:-1]))
        if self.blocking.layer.spec.is_transposed:  # Its taps read the input backwards.
            backwards = (-stride for stride in taps[1:-1])
            source = View(source.base, (taps[0], 1, *backwards), taps[0] - tap)
        points = packing.point_strides(rank, _panel_floats(inner))
        target = View(self.scratch["transformed panel"], (tap, 1, *points))
        winograd.transform(self.f, winograd.FILTER, target, source, [inner.taps, tap], self.lanes)

    def _transform_sums(self) -> None:
        blocking, inner = self.blocking, self.blocking.transformed
        rank, strides = blocking.winograd_axes, _sums_strides(blocking)[:-2]
        tiles = (*strides[:-rank], *(stride * winograd.OUTPUTS for stride in strides[-rank:]))
        points = packing.point_strides(rank, _sums_floats(inner))
        winograd.transform(
            self.f,
            winograd.OUTPUT,
            View(self.scratch["sums"], (*tiles, 1, *strides[-rank:])),
            View(self.scratch["transformed sums"], (*_sums_strides(inner)[:-2], 1, *points)),
            [*(each.length for each in inner.steps_of(self.box)), inner.groups * inner.outputs],
            blocking.tile.lanes,
        )

    def _panel(self, block: Int, group: Int, output: Int) -> tuple[Pointer, Value | bool]:
        """Returns where a panel's weights are, and whether their products may skip padding."""
        blocking, scratch, floats = self.blocking, self.scratch, _panel_floats(self.blocking)
        group, output = self.group + group, self.output + output
        if _reads_weights_in_place(blocking):
            w = View.of(self.buffers["w"], "float32", blocking.layer.w_strides)
            return w.moved(0, group, block, output).pointer, False
        pack = functools.partial(self._pack_panel, block, group, output)
        packing.pack_halves(blocking, scratch["panel"], floats, pack)
        if self.integers:
            return scratch["panel"], self.integers.padding.equals(0)
        # Zero times inf is NaN, so only finite weights may skip the padding.
        may_skip = packing.is_finite(blocking, scratch["panel"], floats, self.positions.has_masks())
        if not blocking.winograd_axes:
            return scratch["panel"], may_skip
        self._transform_panel()
        return scratch["transformed panel"], may_skip

    def _runs_by_phase(self) -> Iterator[tuple[Sequence[Int], Table]]:
        """Loops over the phases of the strides, each with the table of its taps."""
        f, inner = self.f, self.blocking.transformed
        taps, tap_floats = tables.taps(inner), inner.inputs * inner.tile.columns
        if _reads_weights_in_place(self.blocking):
            tap_floats = inner.layer.w_strides.tap
        runs = f.table([n for tap in taps for n in (tap.offset, tap.number * tap_floats, tap.mask)])
        phases = [slide.phases for slide in inner.slides]
        counts = collections.Counter(tap.phase for tap in taps)
        in_order = (counts[phase] for phase in itertools.product(*map(range, phases)))
        bounds = f.table(list(itertools.accumulate(in_order, initial=0)))
        for phase in f.grid(phases):
            place = bounds + ir.dot(phase, dense_strides(phases))
            first, stop = place.load(), (place + 1).load()
            yield phase, Table(runs + first * ENTRY, stop - first)

    def _add_block(self, rows: Table, block: Int) -> None:
        """Adds the products of the input channels from `block` on."""
        f, blocking, inner = self.f, self.blocking, self.blocking.transformed
        pack = functools.partial(self._pack_window, block)
        window, upcoming = (
            packing.ready_window(blocking, self.scratch, pack, self.lanes),
            self._prefetch(block),
        )
        sums = self.scratch["transformed sums" if blocking.winograd_axes else "sums"]
        if _sums_in_place(blocking):
            y = View.of(self.buffers["y"], "float32", blocking.layer.y_strides)
            sums = y.moved(*blocking.outputs_of(self.box)[0], self.group, self.output).pointer
        padding = self.integers.padding if self.integers else 0
        for group, output in blocking.panels_of(f, self.group, self.output):
            panel, may_skip = self._panel(block, group, output)
            for point in f.range(blocking.points):
                a = window + point * plane(inner.window_floats) + group * inner.window_strides[-2]
                b = panel + point * plane(_panel_floats(inner))
                for phase, runs in self._runs_by_phase():
                    c = sums + point * plane(_sums_floats(inner))
                    c += ir.dot((*phase, group, output), _sums_strides(inner))
                    arguments = (a, b, c), upcoming, rows, runs, may_skip, block < 1
                    microkernel.multiply(blocking.tile, _run(inner), *arguments, padding)

    @functools.cached_property
    def positions(self) -> TableWriter:
        inner = self.blocking.transformed
        pairs = zip(_sums_strides(inner), inner.slides, strict=False)
        steps = [stride * slide.phases for stride, slide in pairs]
        counts = [extent.length for extent in inner.steps_of(self.box)]
        return tables.positions(inner, self.scratch["rows"], self.box, counts, steps)

    def write(self) -> None:
        blocking, layer = self.blocking, self.blocking.layer
        corner, sizes = blocking.outputs_of(self.box)
        first = [*corner, self.group, self.output]
        extents = [*sizes, *blocking.output_channels(self.group, self.output)]
        sums = View(self.scratch["sums"], _sums_strides(blocking))
        if decode.suits(layer):
            decode.write(layer, self.buffers, sums, first, extents, self.lanes)
        else:
            rows = self.positions.padded(blocking.tile)
            for block in self.f.range(layer.inputs, step=blocking.channels):
                self._add_block(rows, block)
        if _sums_in_place(blocking):
            return
        if blocking.winograd_axes:
            self._transform_sums()
        epilogue.finish(layer, self.buffers, sums, self.scratch, first, extents, self.lanes)


def write_task(
    blocking: Blocking,
    lanes: int,
    f: Function,
    buffers: Mapping[str, Value],
    index: Value,
    scratch: Pointer,
) -> None:
    geometry, grid = blocking.layer.spec.geometry, task_grid(blocking)
    # A thread runs neighbouring tasks, so the threads divide the larger operand between them.
    is_by_channel = blocking.layer.groups > 1 and blocking.layer.x_strides[-3] == 1
    if is_by_channel or math.prod(geometry.w_shape) > math.prod(geometry.x_shape):
        groups, outputs, *box = ir.unravel(index, (*grid[-2:], *grid[:-2]))
    else:
        *box, groups, outputs = ir.unravel(index, grid)
    places = allocate(scratch, scratch_floats(blocking))
    first = groups * blocking.groups, outputs * blocking.outputs
    integers = integer_packing.Window.of(f, blocking, buffers) if blocking.tile.integers else None
    _Task(blocking, lanes, f, buffers, places, box, *first, integers).write()
