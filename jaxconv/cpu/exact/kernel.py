"""The kernel that gives a tile of exact sums. docs/cpu.md explains why they are exact.

A task makes a block of rows by a block of columns:

    for each chunk of the terms:
        pack the columns
        for each few rows: pack them, and add their dots with the columns to float64 sums
    for each sum: round both ends of its error bound, and if they differ, sum again in integers
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxconv.cpu import indices
from jaxconv.cpu.codegen import ir, scalar_jax
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.codegen.ir import ADDRESS, INDEX, Function, Int, Pointer, Type, Value
from jaxconv.cpu.exact import wide_sum
from jaxconv.cpu.exact.lines import MOST_CHUNK_TERMS, NO_TERM, Lines
from jaxconv.cpu.exact.wide_sum import WideSum
from jaxconv.cpu.layer import cdiv, round_up
from jaxconv.cpu.runtime import Kernel
from jaxconv.cpu.sum_tile import BUFFERS
from jaxconv.numerics import rounding
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums.summer import Summer

_REGISTER_TILE = {"x": 4, "w": 3}  # With their operands, these fill AVX2's 16 registers.
_MOST_LINES = {"x": 256, "w": 96}
_PRODUCTS_PER_WORKER = 2**17


def summer(spec: ContractSpec) -> Summer:
    lines = sum(_MOST_LINES.values())
    scratch = 8 * (math.prod(_MOST_LINES.values()) + lines * (MOST_CHUNK_TERMS + 32))
    name = "an exact kernel: float64 dots, and integers where their rounding is in doubt"
    return Lines.summer(spec, build, name, scratch)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """How many lines of "x" and of "w" a register tile and a task have."""

    lines: Lines
    cores: int

    def registers(self, side: str) -> int:
        return min(_REGISTER_TILE[side], self.lines.count(side))

    def size(self, side: str) -> int:
        count = self.lines.count(side)
        parts = cdiv(count, _MOST_LINES[side])
        if side == "x":  # Smaller blocks, if some cores would have no task.
            parts = max(parts, cdiv(2 * self.cores, self.lines.count("batch") * self.tasks("w")))
        return round_up(cdiv(count, parts), self.registers(side))

    def tasks(self, side: str) -> int:
        return cdiv(self.lines.count(side), self.size(side))

    @property
    def scratch(self) -> dict[str, int]:
        """The float64 elements of each of a worker's buffers."""
        return {
            "x": self.registers("x") * self.lines.pitch,
            "w": self.size("w") * self.lines.pitch,
            "norms of x": self.size("x"),
            "norms of w": self.size("w"),
            "least of x": self.size("x"),
            "least of w": self.size("w"),
            "sums": self.size("x") * self.size("w"),
        }


def build(lines: Lines, machine: Host) -> Kernel:
    blocks = _Blocks(lines, machine.cores)
    grid = lines.count("batch"), blocks.tasks("w"), blocks.tasks("x")

    def write(f: Function, buffers: Mapping[str, Value], index: Value, scratch: Pointer) -> None:
        offsets = itertools.accumulate(blocks.scratch.values(), initial=0)
        places = {
            n: scratch.to("double") + i for n, i in zip(blocks.scratch, offsets, strict=False)
        }
        batch, column, row = ir.unravel(index, grid)
        first = {"x": row * blocks.size("x"), "w": column * blocks.size("w")}
        _Task(blocks, machine.lanes // 2, f, buffers, places, batch, first).write()

    products = math.prod(lines.tile) * lines.spec.sum.terms
    workers = min(machine.cores, math.prod(grid), cdiv(products, _PRODUCTS_PER_WORKER))
    size = round_up(8 * sum(blocks.scratch.values()), 64)
    return Kernel(BUFFERS, [(math.prod(grid), write)], workers, size)


def _dots(left: Sequence[Pointer], right: Sequence[Pointer], count: int, lanes: int) -> list[Value]:
    """Returns the dot of each left line with each right one."""
    f = left[0].address.function
    totals = [f.variable(0, Type("double", lanes)) for _ in itertools.product(left, right)]
    for i in f.range(count, step=lanes):
        vectors = ([(line + i).load(lanes) for line in side] for side in (left, right))
        for total, (a, b) in zip(totals, itertools.product(*vectors), strict=True):
            total.set(a.intrinsic("fma", b, total.get()))
    return [total.get().lane_sum() for total in totals]


def _least_binade(line: Pointer, count: int, lanes: int, before: Value) -> Value:
    """Returns the least exponent field of a line's values that are not zero, negated.

    It is negated so that the least is a maximum, and cleared scratch means that there is none.
    """
    f = line.address.function
    most = f.variable(before.broadcast(2 * lanes), Type("i32", 2 * lanes))
    for i in f.range(count, step=lanes):
        words = (line + i).to("i32").load(2 * lanes)
        # Zero stays zero. The odd lanes, which are the upper words, hold the exponents.
        most.set(most.get().intrinsic("umax", 0 - (words & 0x7FF00000)))
    upper = most.get().shuffle(range(1, 2 * lanes, 2))
    while (half := upper.type.lanes // 2) > 1:
        upper = upper.shuffle(range(half)).intrinsic("umax", upper.shuffle(range(half, 2 * half)))
    return upper.lane(0).intrinsic("umax", upper.lane(1))


def _accumulate(place: Pointer, value: Value) -> None:
    place.store(place.load() + value)


@dataclasses.dataclass
class _Task:
    """Writes the code of one task. `first` has its first line of "x" and of "w"."""

    blocks: _Blocks
    lanes: int
    f: Function
    buffers: Mapping[str, Value]
    scratch: Mapping[str, Pointer]
    batch: Int
    first: Mapping[str, Int]

    @property
    def _has_short_products(self) -> bool:
        """Whether many sums are exact in float64. Those are often ties, which no bound settles."""
        return "float32" not in self.blocks.lines.spec.operand_formats

    def _unit(self, side: str, line: Int) -> Value | float:
        """Returns a power of two that each of a line's values is a multiple of."""
        own = formats.FORMATS[self.blocks.lines.spec.operand_formats["xw".index(side)]]
        if not self._has_short_products:
            return own.smallest
        field = 0 - (self.scratch[f"least of {side}"] + line).to("i32").load()
        least = (field.cast("zext", "i64") << 32).cast("bitcast", "double")
        return (least * 2.0**-own.fraction_bits).intrinsic("maximum", own.smallest)

    def _count(self, side: str) -> Int:
        return ir.minimum(self.blocks.lines.count(side) - self.first[side], self.blocks.size(side))

    def _coordinates(self, side: str, index: Int) -> dict[str, Int]:
        labels = self.blocks.lines.labels(side)
        return dict(zip(labels, ir.unravel(index, list(labels.values())), strict=True))

    def _pack(self, side: str, line: Int, chunk: Sequence[Int], place: Pointer) -> None:
        """Packs a chunk of one of the task's lines. Past the last line, it packs that again."""
        lines, name = self.blocks.lines, f"pack_{side}"
        if name not in self.f.module.definitions:
            with self.f.module.function(name, *[ADDRESS] * 3, *[INDEX] * 4) as f:
                array, starts, target, batch, index, *at = f.arguments
                within = self._coordinates("batch", batch) | self._coordinates(side, index)
                looped = lines.in_whole(within, starts)
                lines.pack(side, array, looped, tuple(at), Pointer(target, "double"))
        last = ir.minimum(self.first[side] + line, lines.count(side) - 1)
        addresses = self.buffers[side], self.buffers["starts"], place.address
        self.f.call(name, ADDRESS, *addresses, self.batch, last, *chunk)

    def _packed(self, side: str, line: Int, chunk: Sequence[Int], start: Pointer) -> list[Pointer]:
        """Packs a register tile's lines, adds up their squares, and returns where they are."""
        lines, count = self.blocks.lines, self.blocks.registers(side)
        for i in self.f.range(count):
            self._pack(side, line + i, chunk, place := start + i * lines.pitch)
            # Two vectors at once, as one chain of FMAs would wait for itself.
            (squares,) = _dots([place], [place], lines.chunk_terms, min(2 * self.lanes, 8))
            _accumulate(self.scratch[f"norms of {side}"] + line + i, squares)
            if self._has_short_products:
                least = (self.scratch[f"least of {side}"] + line + i).to("i32")
                least.store(_least_binade(place, lines.chunk_terms, self.lanes, least.load()))
        return [start + i * lines.pitch for i in range(count)]

    def _add_chunk(self, chunk: Sequence[Int]) -> None:
        f, blocks, lines, scratch = self.f, self.blocks, self.blocks.lines, self.scratch
        height, width = blocks.registers("x"), blocks.registers("w")
        for column in f.range(self._count("w"), step=width):
            self._packed("w", column, chunk, scratch["w"] + column * lines.pitch)
        for row in f.range(self._count("x"), step=height):
            left = self._packed("x", row, chunk, scratch["x"])
            for column in f.range(self._count("w"), step=width):
                right = [scratch["w"] + (column + j) * lines.pitch for j in range(width)]
                corner = scratch["sums"] + row * blocks.size("w") + column
                for n, total in enumerate(_dots(left, right, lines.chunk_terms, self.lanes)):
                    _accumulate(corner + (n // width * blocks.size("w") + n % width), total)

    def _in_integers(self, row: Int, column: Int) -> Value:
        f, lines, total = self.f, self.blocks.lines, WideSum(self.f)
        for chunk in f.grid(lines.chunk_grid):
            self._pack("x", row, chunk, self.scratch["x"])
            self._pack("w", column, chunk, self.scratch["w"])
            for i in f.range(lines.chunk_terms):
                a, b = ((self.scratch[side] + i).load() for side in "xw")
                left, right = (each.cast("bitcast", "i64").differs(NO_TERM) for each in (a, b))
                total.add(ir.select(left & right, a * b, 0))
        return total.total()

    def _rounded(self, value: Value) -> Value:
        """Returns the bits of the float32 that holds the value, rounded once."""
        numerics = self.blocks.lines.spec.numerics
        target = numerics.round_sum or numerics.accumulator
        if formats.fits("float32", target):
            return wide_sum.narrowed(value, to_odd=False).cast("bitcast", "i32")
        odd = wide_sum.narrowed(value, to_odd=True)
        return scalar_jax.apply(rounding.round_to, odd, target=target).cast("bitcast", "i32")

    def _error(self, row: Int, column: Int) -> Value:
        """Returns a bound on a float64 sum's error, from the norms of its two lines."""
        lines = self.blocks.lines
        norms = self.scratch["norms of x"] + row, self.scratch["norms of w"] + column
        # By the Cauchy-Schwarz inequality, this is at least the sum of the products' sizes.
        size = norms[0].load() * norms[1].load()
        # Each product meets this many additions. Twice their error covers the bound's own.
        additions = lines.chunk_terms // self.lanes + 4 + math.prod(lines.chunk_grid)
        unit = self._unit("x", row) * self._unit("w", column)
        return ir.select(size < 2.0**52 * unit, 0, size * (additions * 2.0**-52))

    def _store(self, row: Int, column: Int) -> None:
        f, lines = self.f, self.blocks.lines
        total = (self.scratch["sums"] + row * self.blocks.size("w") + column).load()
        is_finite = total.intrinsic("fabs") < np.inf
        error = ir.select(is_finite, self._error(row, column), 0)
        result = f.variable(self._rounded(total - error), Type("i32"))
        is_in_doubt = result.get().differs(self._rounded(total + error))
        if indices.may_lack_terms(lines.spec.sum):  # An inf may have met a place that is no term.
            is_in_doubt |= total.differs(total)
        with f.when(is_in_doubt):
            result.set(self._rounded(self._in_integers(row, column)))
        at = self._coordinates("batch", self.batch)
        for side, line in (("x", row), ("w", column)):
            at |= self._coordinates(side, self.first[side] + line)
        (Pointer(self.buffers["sums"], "i32") + lines.offset(at)).store(result.get())

    def write(self) -> None:
        f = self.f
        for name in ("norms of x", "norms of w", "least of x", "least of w", "sums"):
            self.scratch[name].clear(self.blocks.scratch[name])
        for chunk in f.grid(self.blocks.lines.chunk_grid):
            self._add_chunk(chunk)
        for side in "xw":
            for line in f.range(self._count(side)):
                place = self.scratch[f"norms of {side}"] + line
                place.store(place.load().intrinsic("sqrt"))
        for row, column in f.grid([self._count("x"), self._count("w")]):
            self._store(row, column)
