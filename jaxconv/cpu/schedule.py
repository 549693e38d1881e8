"""Chooses a layer's register tile and blocking, by a rough model of the cycles that each takes.

What decides the order of a sum is found from the layer alone: the kind of product, the forward
kernel's block of input channels, and the weight gradient's boxes and shares. The rest may follow
the host, the batch and the workspace limit, and changes no bit.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from jaxconv.cpu import forward, weight_gradient, winograd
from jaxconv.cpu.blocking import LINE, Blocking, scratch_bytes, window
from jaxconv.cpu.host import Host
from jaxconv.cpu.layer import Layer, Slide, cdiv, round_up
from jaxconv.cpu.microkernel import DOT_LANES, Product, Tile
from jaxconv.spec.layout import Layout
from jaxconv.spec.plan import ALLOCATION_SLACK

_MOST_ROWS = 8  # Each needs a general register.
_TERMS_PER_BLOCK = 432
_MOST_INPUTS = 256
_POSITIONS_PER_BOX = 448
_CACHE_BYTES, _MOST_BYTES = 2**19, 2**20
_WINOGRAD_SCALE = 8  # Its buffers may be this much larger, as it streams them one point at a time.
_WINOGRAD_TERMS = 144
_TASKS_WANTED = 256
_MOST_SHARE_BYTES = 2**23
_CYCLES_PER_WORKER = 40_000  # Less work than this does not repay waking a thread.
_CYCLES_PER_PACKED_FLOAT = 0.4


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A blocking, with what it asks of the runtime.

    Attributes:
      shares: How many parts a weight gradient's positions are summed in.
      cycles: The model's estimate of the time.
    """

    blocking: Blocking
    tasks: int
    workers: int
    scratch_bytes: int
    cycles: float
    shares: int = 1

    @property
    def workspace_bytes(self) -> int:
        shared = _share_bytes(self.blocking.layer, self.shares)
        return self.workers * self.scratch_bytes + shared + 2 * ALLOCATION_SLACK


def _share_bytes(layer: Layer, shares: int) -> int:
    return 4 * shares * weight_gradient.elements(layer) if shares > 1 else 0


def _winograd_axes(layer: Layer) -> int:
    """Returns how many of the last axes use Winograd's method: none unless asked, and it pays."""

    def suits(slide: Slide) -> bool:
        is_dense = slide.kernel == winograd.TAPS == slide.offsets[-1] - slide.offsets[0] + 1
        return is_dense and slide.stride == 1 and slide.steps >= winograd.OUTPUTS - 1

    slides = layer.slides
    if layer.spec.numerics.accumulate != "winograd" or min(layer.inputs, layer.outputs) < LINE:
        return 0
    if any(slide.phases > 1 or len(slide.taps) < slide.kernel for slide in slides):
        return 0
    axes = 0 if not suits(slides[-1]) else 1 + suits(slides[-2])
    # Too few tiles would not repay transforming the weights.
    return next((n for n in range(axes, 0, -1) if layer.steps >= 10 * winograd.OUTPUTS**n), 0)


def _product(layer: Layer, host: Host, winograd_axes: int, may_dot: bool) -> Product:
    if layer.is_depthwise:
        return Product.DEPTHWISE
    if may_dot and layer.outputs <= 4 and layer.inputs >= 2 * DOT_LANES:
        return Product.DOT
    if host.has_bfloat16_dot and layer.has_bfloat16_operands and not winograd_axes:
        return Product.BFLOAT16_PAIRS
    return Product.OUTER


def _step_cycles(tile: Tile) -> float:
    """Returns the time for one term of a whole tile, on a core with two 256-bit FMA units."""
    unit, accumulators = max(tile.lanes / 16, 0.5), tile.rows * tile.vectors
    left = accumulators * unit if tile.product is Product.DEPTHWISE else tile.rows / 2
    loads, latency = left + tile.vectors * unit, 6 if tile.product is Product.BFLOAT16_PAIRS else 4
    return max(accumulators * unit, loads, latency) + 0.1 * left + 0.3 * tile.vectors * unit


def _tile_cycles(tile: Tile, terms: float, starts: int = 1) -> float:
    return terms * _step_cycles(tile) + starts * (20 + 2 * tile.rows * tile.vectors)


def _tile(product: Product, host: Host, columns: int, rows: int, terms: int) -> Tile:
    """Returns the tile that covers a matrix of sums soonest."""

    def fits(tile: Tile) -> bool:
        # Arm multiplies by a lane of a register, so every row holds one.
        vectors = (tile.rows + 1) * tile.vectors * cdiv(tile.lanes, host.lanes)
        return vectors + (tile.rows if host.is_arm else 1) <= host.registers

    def cycles(tile: Tile) -> float:
        return cdiv(columns, tile.columns) * cdiv(rows, tile.rows) * _tile_cycles(tile, terms)

    widths = [DOT_LANES] if product is Product.DOT else [n for n in (16, 8, 4) if n <= host.lanes]
    tiles = (
        Tile(product, height, vectors, lanes)
        for lanes in widths
        for vectors in (range(1, 7) if lanes in (widths[0], columns) else [1])
        for height in range(1, _MOST_ROWS + 1)
    )
    return min(filter(fits, tiles), key=cycles)


def _with_rows(blocking: Blocking, host: Host, rows: int) -> Blocking:
    tile = blocking.tile
    heights = (dataclasses.replace(tile, rows=n) for n in range(1, tile.rows + 1))
    best = min(heights, key=lambda each: cdiv(rows, each.rows) * _step_cycles(each))
    return dataclasses.replace(blocking, tile=best)


def _input_block(layer: Layer, product: Product, winograd_axes: int) -> int:
    """Returns how many input channels one chain of FMAs covers."""
    axes, is_transposed = layer.spec.geometry.axes, layer.spec.is_transposed
    taps = math.prod(cdiv(axis.kernel, axis.stride if is_transposed else 1) for axis in axes)
    terms, multiple = _TERMS_PER_BLOCK, DOT_LANES if product is Product.DOT else 1
    if winograd_axes:
        taps, terms, multiple = taps // winograd.TAPS**winograd_axes, _WINOGRAD_TERMS, LINE
    elif product is Product.DOT:
        terms *= DOT_LANES
    channels = cdiv(layer.inputs, 2 if product is Product.BFLOAT16_PAIRS else 1)
    # A panel holds the taps of every phase.
    most = min(3 * terms // (2 * taps), 4 * terms // layer.spec.geometry.taps, _MOST_INPUTS)
    most = max(3 * terms // (2 * taps) if winograd_axes else most, LINE)

    def cycles(size: int) -> float:
        return cdiv(channels, size) * (taps * size + 4 + 4 * bool(size % LINE))

    return min(range(multiple, min(most, round_up(channels, multiple)) + 1, multiple), key=cycles)


def _smaller(size: int, total: int, multiple: int = 1) -> int:
    """Returns the next size down that cuts `total` into nearly equal blocks."""
    units = min(size // multiple - 1, size * 7 // (8 * multiple))
    return multiple * cdiv(cdiv(total, multiple), cdiv(cdiv(total, multiple), max(units, 1)))


def _sizes(total: int, multiple: int) -> Iterator[int]:
    yield (size := round_up(total, multiple))
    while size > multiple:
        yield (size := _smaller(size, total, multiple))


def _row_overhead(layer: Layer) -> int:
    """Returns what the ends of a row cost, in positions. Channels-first, they split cache lines."""
    return 8 if layer.spec.layout is Layout.CHANNELS_LAST else 2 * LINE


def _boxes(layer: Layer, winograd_axes: int) -> Iterator[tuple[int, ...]]:
    """Yields ever smaller boxes, each cut along the axis where that adds least packing."""
    slides = layer.slides
    multiples = [1] * (len(slides) - winograd_axes) + [winograd.OUTPUTS] * winograd_axes

    def packed(axis: int, size: int) -> int:
        row_overhead = _row_overhead(layer) if axis == len(slides) - 1 else 0
        return cdiv(slides[axis].steps, size) * (window(slides[axis], size).slots + row_overhead)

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


def _channel_blocks(layer: Layer, tile: Tile) -> list[tuple[int, int]]:
    """Returns the choices of how many groups a task has, and how many output channels of each."""
    if layer.is_depthwise:
        return [(groups, 1) for groups in _sizes(layer.groups, tile.columns)]
    outputs = list(_sizes(layer.outputs, tile.columns))
    return [(n, outputs[0]) for n in _sizes(layer.groups, 1)] + [(1, n) for n in outputs[1:]]


def _cycles_per_float(floats: int, stride: int) -> float:
    """Returns the time to pack from an array, which is longer if it is large or transposed."""
    return min(0.25 * max(floats / 2**17, 1) ** 0.4, 0.8) + (0.3 if stride > 1 else 0)


def _window_cycles(blocking: Blocking) -> float:
    slots = math.prod(each.slots for each in blocking.windows)
    channels = blocking.groups * blocking.inputs
    layer = blocking.layer
    per_float = _cycles_per_float(math.prod(layer.spec.geometry.x_shape), layer.x_strides[-1])
    row_ends = 1 + _row_overhead(layer) / blocking.windows[-1].length
    cycles = slots * (3 + channels * per_float) * row_ends
    if blocking.winograd_axes:
        cycles += blocking.points * blocking.transformed.window_floats * _CYCLES_PER_PACKED_FLOAT
    return blocking.halves * cycles


def _product_cycles(
    blocking: Blocking, rows: int, terms: float, per_float: float, tiles: int = 1
) -> float:
    """Returns the time to multiply one packed window by every panel, and to pack those."""
    tile = blocking.tile
    one_tile = _tile_cycles(tile, terms, tiles)
    packing = blocking.halves * terms * tile.vectors * tile.lanes * per_float
    return blocking.points * blocking.panels * (max(rows / tile.rows + 0.3, 1) * one_tile + packing)


def _scheduled(
    blocking: Blocking,
    host: Host,
    tasks: int,
    cycles: float,
    floats: dict[str, int],
    shares: int = 1,
) -> Schedule:
    size, limit = scratch_bytes(floats), blocking.layer.spec.workspace_limit
    workers = min(host.cores, tasks, int(tasks * cycles / _CYCLES_PER_WORKER) + 1)
    if limit is not None:
        room = limit - _share_bytes(blocking.layer, shares) - 2 * ALLOCATION_SLACK
        workers = max(min(workers, room // size), 1)
    cache = _CACHE_BYTES * (_WINOGRAD_SCALE // 2 if blocking.winograd_axes else 1)
    if blocking.layer.is_depthwise:
        cache //= 8
    cycles = (cycles + 1000) * (1 + 0.01 * max(math.log2(size / cache), 0))
    # Threads do not run equally fast, so the last to finish is about a quarter of a task late.
    rounds = cdiv(tasks, workers) + (0.25 if workers > 1 else 0)
    return Schedule(blocking, tasks, workers, size, rounds * cycles, shares)


def _best(schedules: Sequence[Schedule]) -> Schedule:
    """Returns the fastest that fits, or else the smallest."""
    blocking = schedules[0].blocking
    limit = blocking.layer.spec.workspace_limit
    most = _MOST_BYTES * (_WINOGRAD_SCALE if blocking.winograd_axes else 1)
    most = max(most, 2 * min(each.scratch_bytes for each in schedules))
    fitting = [
        each
        for each in schedules
        if each.scratch_bytes <= most and (limit is None or each.workspace_bytes <= limit)
    ]
    if not fitting:
        return min(schedules, key=lambda each: each.workspace_bytes)
    best = min(fitting, key=lambda each: each.cycles)
    # A large layer reserves the most, so that its memory is the same for any length of input.
    reserved = dataclasses.replace(best, scratch_bytes=most)
    is_large = best.tasks * best.scratch_bytes >= 16 * most
    return reserved if is_large and (limit is None or reserved.workspace_bytes <= limit) else best


def _with_best_rows(schedule: Schedule, host: Host, rows: int) -> Schedule:
    """A shorter tile needs no more scratch."""
    return dataclasses.replace(schedule, blocking=_with_rows(schedule.blocking, host, rows))


@functools.lru_cache(maxsize=1024)
def for_forward(layer: Layer, host: Host) -> Schedule:
    winograd_axes = _winograd_axes(layer)
    product = _product(layer, host, winograd_axes, may_dot=True)
    columns = layer.groups if layer.is_depthwise else layer.outputs
    inputs = _input_block(layer, product, winograd_axes)
    tile = _tile(product, host, columns, min(layer.steps, 840), layer.spec.geometry.taps * inputs)
    phases = math.prod(slide.phases for slide in layer.slides)
    per_weight = _cycles_per_float(weight_gradient.elements(layer), layer.w_strides.output)

    def schedule(box: tuple[int, ...], groups: int, outputs: int) -> Schedule:
        blocking = Blocking(layer, layer.slides, tile, box, groups, inputs, outputs, winograd_axes)
        inner = blocking.transformed
        terms = inner.taps * inputs / (DOT_LANES if product is Product.DOT else 1)
        block = _window_cycles(blocking) + _product_cycles(
            blocking, math.prod(inner.box), terms, per_weight, phases
        )
        cycles = cdiv(layer.inputs, blocking.halves * inputs) * block + 10 * math.prod(box)
        cycles += math.prod(box) * phases * groups * outputs * _CYCLES_PER_PACKED_FLOAT
        tasks = math.prod(forward.task_grid(blocking))
        return _scheduled(blocking, host, tasks, cycles, forward.scratch_floats(blocking))

    blocks = _channel_blocks(layer, tile)[: 1 if layer.spec.norm else None]
    best = _best([schedule(box, *each) for box in _boxes(layer, winograd_axes) for each in blocks])
    return _with_best_rows(best, host, math.prod(best.blocking.transformed.box))


def _shares(layer: Layer, boxes: int) -> int:
    """Returns enough shares to give many cores a task each, where their sums take little memory."""
    elements, limit = weight_gradient.elements(layer), layer.spec.workspace_limit
    blocks = layer.groups // 32 if layer.is_depthwise else elements // (48 * _TERMS_PER_BLOCK)
    room = _MOST_SHARE_BYTES if limit is None else min(_MOST_SHARE_BYTES, limit // 2)
    wanted = min(_TASKS_WANTED // max(blocks, 1), layer.steps // 768, room // (4 * elements), boxes)
    return 1 << (max(wanted, 1).bit_length() - 1)


@functools.lru_cache(maxsize=1024)
def for_weight_gradient(layer: Layer, host: Host) -> Schedule:
    # The transposed layer's taps are in reverse, which the transform of the sums does not undo.
    winograd_axes = 0 if layer.spec.is_transposed else _winograd_axes(layer)
    product = _product(layer, host, winograd_axes, may_dot=False)
    positions = _POSITIONS_PER_BOX * (2**winograd_axes)
    if (limit := layer.spec.workspace_limit) is not None:
        positions = min(positions, limit // 2**13)

    def count(box: tuple[int, ...]) -> int:
        return math.prod(cdiv(slide.steps, n) for slide, n in zip(layer.slides, box, strict=True))

    every = list(_boxes(layer, winograd_axes))
    small = [box for box in every if math.prod(box) <= positions] or every[-1:]
    box = small[0]
    if product is Product.BFLOAT16_PAIRS:  # Boxes are multiplied two at a time.
        even = [box for box in small[:8] if count(box) % 2 == 0]
        box, product = (even[0], product) if even else (box, Product.OUTER)
    shares = _shares(layer, count(box) // (2 if product is Product.BFLOAT16_PAIRS else 1))
    taps = layer.spec.geometry.taps // winograd.TAPS**winograd_axes
    columns = layer.groups if layer.is_depthwise else layer.outputs
    tile = _tile(product, host, columns, taps * layer.inputs, math.prod(box))
    per_cotangent = _cycles_per_float(math.prod(layer.spec.geometry.y_shape), layer.y_strides[-1])

    def schedule(inputs: int, groups: int, outputs: int) -> Schedule:
        blocking = Blocking(layer, layer.slides, tile, box, groups, inputs, outputs, winograd_axes)
        terms = math.prod(blocking.transformed.box)
        one_box = _window_cycles(blocking) + _product_cycles(
            blocking, taps * inputs, terms, per_cotangent
        )
        floats = weight_gradient.scratch_floats(blocking)
        cycles = cdiv(count(box), shares * blocking.halves) * one_box + floats["sums"]
        tasks = math.prod(weight_gradient.task_grid(blocking, shares))
        return _scheduled(blocking, host, tasks, cycles, floats, shares)

    sizes = list(_sizes(layer.inputs, LINE if winograd_axes or layer.inputs % LINE == 0 else 1))
    best = _best([schedule(n, *each) for n in sizes for each in _channel_blocks(layer, tile)])
    return _with_best_rows(best, host, taps * best.blocking.inputs)
