"""The loops of the kernel. A task makes a block of rows by a block of columns:

for each chunk of the blocks of terms:
    pack the columns
    for each few rows:
        pack them
        for each column, block of terms and row: add the block to that vector of accumulators
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping

from jaxconv.cpu.codegen import ir, scalar_jax
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.codegen.ir import ADDRESS, INDEX, Function, Int, Pointer, Value
from jaxconv.cpu.layer import cdiv, round_up
from jaxconv.cpu.runtime import Kernel
from jaxconv.cpu.sum_tile import BUFFERS, SumTile
from jaxconv.cpu.tensor_cores import arithmetic
from jaxconv.cpu.tensor_cores.arithmetic import Accumulator
from jaxconv.cpu.tensor_cores.lines import Lines
from jaxconv.numerics import ieee
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.numerics import unit_of
from jaxconv.sums.summer import Summer

_ROWS_AT_ONCE = 8  # Their additions are independent, so the CPU can overlap them.
_MOST_OUTPUTS = 128  # Along each side of a task.
_MOST_SCRATCH_BYTES = 2**23
_PRODUCTS_PER_WORKER = 2**15
# The vectors that are kept for each vector of outputs, after its `Accumulator`.
_SLICE, _WHOLE, _STATE = 3, 4, 5


def summer(spec: ContractSpec) -> Summer:
    name = f"a kernel that emulates the tensor cores of {spec.numerics.accumulate!r}"
    return SumTile.summer(spec, build, name, _MOST_SCRATCH_BYTES)


def _task_sizes(lines: Lines, cores: int) -> dict[str, int]:
    """Returns how many lines of "x" and of "w" a task has."""
    tasks = {side: cdiv(lines.count(side), _MOST_OUTPUTS // lines.width(side)) for side in "xw"}
    for side, other in ("xw", "wx"):  # Smaller tasks, if some cores would have none.
        tasks[side] = max(tasks[side], cdiv(2 * cores, lines.count("batch") * tasks[other]))
        tasks[side] = min(tasks[side], lines.count(side))
    return {side: cdiv(lines.count(side), tasks[side]) for side in "xw"}


def build(tile: SumTile, machine: Host) -> Kernel:
    lines = Lines(tile, machine.lanes)
    sizes = _task_sizes(lines, machine.cores)
    grid = lines.count("batch"), *(cdiv(lines.count(side), sizes[side]) for side in "wx")
    floats = {
        "x": _ROWS_AT_ONCE * lines.pitch("x"),
        "w": sizes["w"] * lines.pitch("w"),
        "state": sizes["x"] * sizes["w"] * _STATE * lines.lanes,
    }

    def write(f: Function, buffers: Mapping[str, Value], index: Value, scratch: Pointer) -> None:
        offsets = itertools.accumulate(floats.values(), initial=0)
        places = {name: scratch + offset for name, offset in zip(floats, offsets, strict=False)}
        batch, column, row = ir.unravel(index, grid)
        first = {"x": row * sizes["x"], "w": column * sizes["w"]}
        places["state"].clear(floats["state"])
        _Task(lines, sizes, f, buffers, places, batch, first).write()

    products = math.prod(tile.tile) * tile.spec.sum.terms
    workers = min(machine.cores, math.prod(grid), cdiv(products, _PRODUCTS_PER_WORKER))
    size = round_up(4 * sum(floats.values()), 64)
    assert size <= _MOST_SCRATCH_BYTES
    return Kernel(BUFFERS, [(math.prod(grid), write)], workers, size)


@dataclasses.dataclass
class _Task:
    """Writes the code of one task. `first` has its first line of "x" and of "w"."""

    lines: Lines
    sizes: Mapping[str, int]
    f: Function
    buffers: Mapping[str, Value]
    scratch: Mapping[str, Pointer]
    batch: Int
    first: Mapping[str, Int]

    def _count(self, side: str) -> Int:
        return ir.minimum(self.lines.count(side) - self.first[side], self.sizes[side])

    def _pack(self, side: str, line: Int, first_block: Int, place: Pointer) -> None:
        lines, name = self.lines, f"pack_{side}"
        with self.f.module.function(name, *[ADDRESS] * 3, *[INDEX] * 3) as f:
            address, starts, target, batch, index, block = f.arguments
            within = lines.coordinates("batch", batch) | lines.coordinates(side, index)
            array = lines.tile.operand(side, address)
            lines.pack(side, array, within, starts, block, Pointer(target, "float"))
        addresses = self.buffers[side], self.buffers["starts"], place.address
        self.f.call(name, ADDRESS, *addresses, self.batch, self.first[side] + line, first_block)

    def _state(self, row: Int, column: Int) -> list[Pointer]:
        first = (column * self.sizes["x"] + row) * _STATE
        places = [self.scratch["state"] + (first + i) * self.lines.lanes for i in range(_STATE)]
        return [places[0], places[1].to("i32"), *places[2:]]

    def _accumulator(self, state: list[Pointer]) -> Accumulator:
        return Accumulator(*(place.load(self.lines.lanes) for place in state[:_SLICE]))

    def _add_block(self, left: Pointer, right: Pointer, index: Int, state: list[Pointer]) -> None:
        lines, unit = self.lines, unit_of(self.lines.tile.spec.numerics)

        def read() -> arithmetic.Pairs:
            for lane in range(lines.slots.lanes):
                slot = index * lines.slots.lanes + lane
                yield lines.read("x", left, slot), lines.read("w", right, slot)

        flags = lines.special_flag("x", left).load() | lines.special_flag("w", right).load()
        sums = arithmetic.add_block(self._accumulator(state), read, flags.differs(0), unit)
        for place, value in zip(state, sums, strict=False):
            place.store(value)

    def _read_out(self, block: Int, state: list[Pointer]) -> None:
        """Adds the accumulator to its slice's sum, and at the end that to the whole sum."""
        f, lanes, slots = self.f, self.lines.lanes, self.lines.slots
        value = arithmetic.as_float32(
            self._accumulator(state), unit_of(self.lines.tile.spec.numerics)
        )
        if slots.has_one_accumulator:
            state[_WHOLE].store(value)
            return
        state[_SLICE].store(scalar_jax.apply(ieee.add, state[_SLICE].load(lanes), value))
        state[0].clear(_SLICE * lanes)
        with f.when(slots.ends_slice(block)):
            sums = state[_WHOLE].load(lanes), state[_SLICE].load(lanes)
            state[_WHOLE].store(scalar_jax.apply(ieee.add, *sums))
            state[_SLICE].clear(lanes)

    def _add_chunk(self, first_block: Int) -> None:
        f, lines, scratch = self.f, self.lines, self.scratch
        blocks = ir.minimum(lines.slots.blocks - first_block, lines.chunk_blocks)
        for column in f.range(self._count("w")):
            self._pack("w", column, first_block, scratch["w"] + column * lines.pitch("w"))
        for first_row in f.range(self._count("x"), step=_ROWS_AT_ONCE):
            rows = ir.minimum(self._count("x") - first_row, _ROWS_AT_ONCE)
            for row in f.range(rows):
                self._pack("x", first_row + row, first_block, scratch["x"] + row * lines.pitch("x"))
            for column, index in f.grid([self._count("w"), blocks]):
                right = scratch["w"] + column * lines.pitch("w")
                for row in f.range(rows):
                    left = scratch["x"] + row * lines.pitch("x")
                    self._add_block(left, right, index, self._state(first_row + row, column))
                with f.when(lines.slots.ends_run(first_block + index)):
                    for row in f.range(rows):
                        self._read_out(first_block + index, self._state(first_row + row, column))

    def write(self) -> None:
        f, lines, label = self.f, self.lines, self.lines.across[0]
        for first_block in f.range(lines.slots.blocks, step=lines.chunk_blocks):
            self._add_chunk(first_block)
        for row, column in f.grid([self._count("x"), self._count("w")]):
            at = lines.coordinates("batch", self.batch)
            for side, line in (("x", row), ("w", column)):
                at |= lines.coordinates(side, self.first[side] + line)
            for lane in f.range(lines.used_lanes(at)):
                offset = lines.tile.offset(at | {label: at.get(label, 0) + lane})
                total = (self._state(row, column)[_WHOLE] + lane).load()
                (Pointer(self.buffers["sums"], "float") + offset).store(total)
