"""`Blocks`: x as (item, position, channel), cut into a block for each task."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.elementwise import Compute, Extent, elementwise, part, whole
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.codegen.ir import Function, Int, Pointer, Type, Value
from jaxconv.cpu.codegen.views import View
from jaxconv.cpu.layer import cdiv
from jaxconv.cpu.runtime import Kernel, TaskWriter
from jaxconv.spec.layout import Layout
from jaxconv.spec.norm import NormCallSpec

LEAST_POSITIONS = 16  # With fewer, combining the channels' sums would be most of the work.
_LANES = 16  # The same on every CPU, so that the bits are.
_TASK_ELEMENTS = 2**16
_TABLES = ("mean", "rest of the mean", "scale", "mean cotangent", "cotangent along x")


@dataclasses.dataclass(frozen=True)
class Blocks:
    spec: NormCallSpec

    @property
    def channels(self) -> int:
        return self.spec.norm.channels

    @property
    def groups(self) -> int:
        return self.spec.norm.groups or 1

    @property
    def positions(self) -> int:
        return math.prod(self.spec.out_shape[axis] for axis in self.spec.norm.axes)

    @property
    def items(self) -> int:
        return self.spec.rows // self.positions

    @property
    def is_first(self) -> bool:
        return self.spec.layout is Layout.CHANNELS_FIRST

    @property
    def size(self) -> tuple[int, int]:
        """A block's positions and channels."""
        if self.is_first:
            return _TASK_ELEMENTS, cdiv(_TASK_ELEMENTS, self.positions)
        return max(_TASK_ELEMENTS // self.channels, LEAST_POSITIONS), self.channels

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.items, cdiv(self.positions, self.size[0]), cdiv(self.channels, self.size[1])

    @property
    def scratch(self) -> list[jax.ShapeDtypeStruct]:
        """Two float64 sums for each block and channel, and a table for each statistic."""
        return [
            jax.ShapeDtypeStruct((*self.grid[:2], 2, self.channels, 8), np.uint8),
            jax.ShapeDtypeStruct((len(_TABLES), self.items, self.channels), np.float32),
        ]

    def kernel(self, arrays: Sequence[str], stages: Sequence["Stage"], machine: Host) -> Kernel:
        def writer(write: Callable[[Task], None]) -> TaskWriter:
            return lambda f, buffers, index, _: write(Task(self, machine.lanes, f, buffers, index))

        workers = min(machine.cores, cdiv(math.prod(self.spec.out_shape), _TASK_ELEMENTS))
        written = [(tasks, writer(write)) for tasks, write in stages]
        return Kernel((*arrays, "sums", "tables"), written, workers, 64)


@dataclasses.dataclass(frozen=True)
class Task:
    """What the code of one task is written with. `index` numbers a block or a group."""

    blocks: Blocks
    lanes: int
    f: Function
    buffers: Mapping[str, Value]
    index: Value

    def view(self, name: str) -> View:
        """Returns an array, a vector or a table, with a stride for item, position and channel."""
        blocks, spec = self.blocks, self.blocks.spec
        if name in _TABLES:
            tables = View.of(self.buffers["tables"], "float32", (blocks.channels, 0, 1))
            return tables.shifted(_TABLES.index(name) * blocks.items * blocks.channels)
        if (vector := name.removeprefix("d")) in ("gamma", "beta"):
            return View.of(self.buffers[name], getattr(spec.norm, f"{vector}_dtype"), (0, 0, 1))
        inner = (1, blocks.positions) if blocks.is_first else (blocks.channels, 1)
        dtype = spec.x_dtype if name in ("x", "dx") else spec.out_dtype
        return View.of(self.buffers[name], dtype, (blocks.positions * blocks.channels, *inner))

    def read(self, name: str, item: Int, channel: Int) -> Value:
        """Returns a channel's value at the first position, as float64."""
        return self.view(name).moved(item, 0, channel).load(1, 1).cast("fpext", "double")

    def _places(self, item: Int, block: Int, channel: Int) -> list[Pointer]:
        blocks = self.blocks
        first = (item * blocks.grid[1] + block) * 2 * blocks.channels + channel
        return [
            Pointer(self.buffers["sums"], "double") + first + i * blocks.channels for i in (0, 1)
        ]

    def channel_sums(self, item: Int, channel: Int) -> Iterator[list[Value]]:
        """Loops over the two sums that `add_up` left for each of a channel's blocks."""
        for block in self.f.range(self.blocks.grid[1]):
            yield [place.load() for place in self._places(item, block, channel)]

    @functools.cached_property
    def group(self) -> tuple[Int, Int]:
        """The item and the first channel of this task's group."""
        item, group = ir.unravel(self.index, (self.blocks.items, self.blocks.groups))
        return item, group * (self.blocks.channels // self.blocks.groups)

    def group_channels(self) -> Iterator[Int]:
        first = self.group[1]
        return self.f.range(first + self.blocks.channels // self.blocks.groups, start=first)

    def set_for_group(self, tables: Mapping[str, Value]) -> None:
        for channel in self.group_channels():
            for name, value in tables.items():
                self.view(name).moved(self.group[0], 0, channel).store(
                    value.cast("fptrunc", "float")
                )

    def _block(self) -> tuple[list[Int], list[Extent]]:
        """Returns the first element of this task's block, and its positions and channels."""
        blocks = self.blocks
        item, *index = ir.unravel(self.index, blocks.grid)
        first = [i * size for i, size in zip(index, blocks.size, strict=True)]
        return [item, *first], list(
            map(part, first, blocks.size, (blocks.positions, blocks.channels))
        )

    def write(self, target: str, sources: Sequence[str], compute: Compute) -> None:
        """Stores a function of each element of the block."""
        first, extents = self._block()
        y, *views = (self.view(name).moved(*first) for name in (target, *sources))
        elementwise(self.f, [y], views, [whole(1), *extents], self.lanes, compute)

    def add_up(self, views: Sequence[View], terms: Callable[..., Sequence[Value]]) -> None:
        """Sums, for each channel of the block, two float64 functions of the views' elements."""
        f, blocks, along = self.f, self.blocks, 1 if self.blocks.is_first else 2
        (item, position, first), (positions, channels) = self._block()
        block = position // blocks.size[0]

        def sums(
            channel: Int, start: Int, stop: Int, step: int, lanes: int, count: int | None = None
        ) -> list[Value]:
            totals = [f.variable(0, Type("double", lanes)) for _ in range(2)]
            for i in f.range(stop, start=start, step=step):
                here = (view.moved(item, position + i, channel) for view in views)
                values = terms(*(each.load(each.strides[along], lanes, count) for each in here))
                for total, value in zip(totals, values, strict=True):
                    total.set(total.get() + value)
            return [total.get() for total in totals]

        if blocks.is_first:
            full = positions.length - positions.length % _LANES
            for channel in f.range(first + channels.length, start=first):
                parts = (
                    sums(channel, 0, full, _LANES, _LANES),
                    sums(channel, full, positions.length, 1, 1),
                )
                for place, most, rest in zip(
                    self._places(item, block, channel), *parts, strict=True
                ):
                    place.store(most.lane_sum() + rest)
            return
        last = blocks.channels - (rest_count := blocks.channels % _LANES)
        for start, stop, count in ((0, last, None), (last, blocks.channels, rest_count)):
            for channel in f.range(stop, start=start, step=_LANES):
                totals = sums(channel, 0, positions.length, 1, _LANES, count)
                for place, total in zip(self._places(item, block, channel), totals, strict=True):
                    place.store(total, count)


type Stage = tuple[int, Callable[[Task], None]]  # How many tasks it has, and their code.
