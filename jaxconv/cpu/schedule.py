"""Chooses a layer's register tile, blocking and threads, by the cost model.

These choices may depend on the host, the batch and the workspace limit, as none affects results.
Those that do are in `order`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jaxconv.cpu import boxes, cost, forward, order, weight_gradient, winograd
from jaxconv.cpu.blocking import LINE, Blocking, scratch_bytes
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.decode import sums as decode
from jaxconv.cpu.integers.dots import Dot
from jaxconv.cpu.layer import Layer, cdiv
from jaxconv.cpu.microkernel import DOT_LANES, Product, Tile
from jaxconv.spec.plan import ALLOCATION_SLACK

_MOST_ROWS = 8  # Each needs a general register.
_MOST_BYTES, _MOST_WINOGRAD_BYTES = 2**20, 2**23  # Of one worker's scratch.
_CYCLES_PER_WORKER = 40_000  # Less work than this does not repay waking a thread.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A blocking, with the tasks, threads and scratch that it needs.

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


def _tiles(layer: Layer, product: Product, host: Host, rows: int, terms: int) -> list[Tile]:
    """Returns the tile that covers the sums soonest, and under a workspace limit the smallest."""
    columns = layer.groups if layer.has_narrow_groups else layer.outputs
    dot = order.choose_dot(layer, host)
    spare = 1 + (dot is Dot.PAIRS)  # Without VNNI, the products need a register too.

    def fits(tile: Tile) -> bool:
        # Arm multiplies by a lane of a register, so every row holds one.
        vectors = (tile.rows + 1) * tile.vectors * cdiv(tile.lanes, host.lanes)
        return vectors + (tile.rows if host.is_arm else spare) <= host.registers

    def cycles(tile: Tile) -> float:
        count = cdiv(columns, tile.columns) * cdiv(rows, tile.rows)
        return count * cost.tile_cycles(tile, terms) * (1.03 if columns % tile.columns else 1)

    widths = [DOT_LANES] if product is Product.DOT else [n for n in (16, 8, 4) if n <= host.lanes]
    tiles = (
        Tile(product, height, vectors, lanes, dot)
        for lanes in widths
        for vectors in (range(1, 7) if lanes in (widths[0], columns) else [1])
        for height in range(1, _MOST_ROWS + 1)
    )
    best, smallest = min(filter(fits, tiles), key=cycles), Tile(product, 1, 1, widths[-1], dot)
    return [best] if layer.spec.workspace_limit is None else [best, smallest]


def _channel_blocks(layer: Layer, tile: Tile) -> list[tuple[int, int]]:
    """Returns the choices of how many groups a task has, and how many output channels of each."""
    if layer.has_narrow_groups:
        return [(groups, layer.outputs) for groups in boxes.block_sizes(layer.groups, tile.columns)]
    outputs = list(boxes.block_sizes(layer.outputs, tile.columns))
    return [(n, outputs[0]) for n in boxes.block_sizes(layer.groups, 1)] + [
        (1, n) for n in outputs[1:]
    ]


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
    cycles = (cycles + 1000) * cost.cache_factor(blocking, size)
    # Threads do not run equally fast, so the last to finish is about a quarter of a task late.
    rounds = cdiv(tasks, workers) + (0.25 if workers > 1 else 0)
    return Schedule(blocking, tasks, workers, size, rounds * cycles, shares)


def _best(schedules: Sequence[Schedule]) -> Schedule:
    """Returns the fastest that fits, or else the smallest."""
    blocking = schedules[0].blocking
    limit = blocking.layer.spec.workspace_limit
    most = _MOST_WINOGRAD_BYTES if blocking.winograd_axes else _MOST_BYTES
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


def _with_best_rows(schedule: Schedule, rows: int) -> Schedule:
    """Returns the schedule with a shorter tile, if that divides this many rows better."""
    tile = schedule.blocking.tile
    heights = (dataclasses.replace(tile, rows=n) for n in range(1, tile.rows + 1))
    best = min(heights, key=lambda each: cdiv(rows, each.rows) * cost.step_cycles(each))
    return dataclasses.replace(schedule, blocking=dataclasses.replace(schedule.blocking, tile=best))


@functools.lru_cache(maxsize=1024)
def for_forward(layer: Layer, host: Host) -> Schedule:
    winograd_axes = order.count_winograd_axes(layer)
    product = order.choose_product(layer, host, winograd_axes, may_dot=True)
    depth = Tile(product, 1, 1, 1, order.choose_dot(layer, host)).depth
    inputs = order.input_block(layer, product, winograd_axes, depth)
    tiles = _tiles(layer, product, host, min(layer.steps, 840), layer.spec.geometry.taps * inputs)
    phases = math.prod(slide.phases for slide in layer.slides)
    per_weight = cost.cycles_per_float(weight_gradient.elements(layer), layer.w_strides.output)
    per_weight *= (1 + depth) / 2

    def schedule(box: tuple[int, ...], tile: Tile, groups: int, outputs: int) -> Schedule:
        blocking = Blocking(layer, layer.slides, tile, box, groups, inputs, outputs, winograd_axes)
        inner = blocking.transformed
        terms = inner.taps * inputs / (DOT_LANES if product is Product.DOT else 1)
        block = cost.window_cycles(blocking) + cost.product_cycles(
            blocking, math.prod(inner.box), terms, per_weight, phases
        )
        if decode.suits(layer):
            block = math.prod(box) * groups * terms * cost.CYCLES_PER_DECODED_TERM
        cycles = cdiv(layer.inputs, blocking.channels) * block + 10 * math.prod(box)
        cycles += math.prod(box) * phases * groups * outputs * cost.CYCLES_PER_PACKED_FLOAT
        tasks = math.prod(forward.task_grid(blocking))
        return _scheduled(blocking, host, tasks, cycles, forward.scratch_floats(blocking))

    # A norm needs every channel in one task.
    blocks = [
        (t, *each)
        for t in tiles
        for each in _channel_blocks(layer, t)[: 1 if layer.spec.norm else None]
    ]
    best = _best(
        [schedule(box, *each) for box in boxes.shrinking(layer, winograd_axes) for each in blocks]
    )
    return _with_best_rows(best, math.prod(best.blocking.transformed.box))


@functools.lru_cache(maxsize=1024)
def for_weight_gradient(layer: Layer, host: Host) -> Schedule:
    # The transposed layer's taps are in reverse, which the transform of the sums does not undo.
    winograd_axes = 0 if layer.spec.is_transposed else order.count_winograd_axes(layer)
    product = order.choose_product(layer, host, winograd_axes, may_dot=False)

    def count(box: tuple[int, ...]) -> int:
        return math.prod(cdiv(slide.steps, n) for slide, n in zip(layer.slides, box, strict=True))

    small = order.weight_gradient_boxes(layer, winograd_axes)
    box = small[0]
    if product is Product.BFLOAT16_PAIRS:  # Boxes are multiplied two at a time.
        even = [box for box in small[:8] if count(box) % 2 == 0]
        box, product = (even[0], product) if even else (box, Product.OUTER)
    shares = order.count_shares(
        layer, count(box) // (2 if product is Product.BFLOAT16_PAIRS else 1)
    )
    taps = layer.spec.geometry.taps // winograd.TAPS**winograd_axes
    tiles = _tiles(layer, product, host, taps * layer.inputs, math.prod(box))
    per_cotangent = cost.cycles_per_float(
        math.prod(layer.spec.geometry.y_shape), layer.y_strides[-1]
    )

    def schedule(inputs: int, tile: Tile, groups: int, outputs: int) -> Schedule:
        blocking = Blocking(layer, layer.slides, tile, box, groups, inputs, outputs, winograd_axes)
        terms = math.prod(blocking.transformed.box)
        one_box = cost.window_cycles(blocking) + cost.product_cycles(
            blocking, taps * inputs, terms, per_cotangent
        )
        floats = weight_gradient.scratch_floats(blocking)
        cycles = cdiv(count(box), shares * blocking.halves) * one_box + floats["sums"]
        tasks = math.prod(weight_gradient.task_grid(blocking, shares))
        return _scheduled(blocking, host, tasks, cycles, floats, shares)

    sizes = list(
        boxes.block_sizes(layer.inputs, LINE if winograd_axes or layer.inputs % LINE == 0 else 1)
    )
    blocks = [(tile, *each) for tile in tiles for each in _channel_blocks(layer, tile)]
    best = _best([schedule(n, *each) for n in sizes for each in blocks])
    return _with_best_rows(best, taps * best.blocking.inputs)
