"""The micro-kernel: sums of products for a tile of results that stays in vector registers.

It computes `c[row, :] += a[row + term] * b[term, :]`. Two tables say where rows and terms are, so
the one loop serves the forward pass, where rows are positions and terms are taps and channels, and
the weight gradient, where it is the other way round. Terms come in runs of equal length.

Each result is one chain of FMAs in the table's order, whatever the tile's shape. The chain starts
from zero and is then added to `c`.
"""

import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Sequence

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.ir import (
    ADDRESS,
    FLAG,
    INDEX,
    Element,
    Function,
    Int,
    Module,
    Operand,
    Pointer,
    Type,
    Value,
    Variable,
)
from jaxconv.cpu.integers import dots
from jaxconv.cpu.integers.dots import Dot
from jaxconv.cpu.prefetch import Queue

# An entry of either table is an offset into `a`, one into `c` or `b`, and a bit mask. A run is
# skipped if its mask shares a bit with those of all the tile's rows: its products are then zeros.
ENTRY = 3
# The lanes of a dot product are partial sums, so their number is the same on every CPU.
DOT_LANES = 8
_UNROLL = 4
_BYTE = Type("i8")


class Product(enum.Enum):
    """What the lanes of a vector hold."""

    OUTER = "one input times a vector of output channels"
    BFLOAT16_PAIRS = "the same, with two bfloat16 terms in each 32 bits"
    BY_GROUP = "one channel of neighbouring groups, times a weight of each"
    DOT = "a vector of input channels, for layers with few outputs"


@dataclasses.dataclass(frozen=True)
class Tile:
    """A register tile: `rows` by `vectors` accumulators, of `lanes` lanes each.

    Attributes:
      integers: The instruction, if the operands are integers and the sums int32.
    """

    product: Product
    rows: int
    vectors: int
    lanes: int
    integers: Dot | None = None

    @property
    def depth(self) -> int:
        """The integers of one operand in each lane."""
        return self.integers.value if self.integers and self.product is Product.OUTER else 1

    @property
    def columns(self) -> int:
        return self.vectors * (1 if self.product is Product.DOT else self.lanes)


@dataclasses.dataclass(frozen=True)
class Run:
    """A run of evenly spaced terms: its length, and how far `a` and `b` move at each step.

    Attributes:
      vector_stride: The distance between the vectors of `b` at one step.
    """

    length: int
    a_step: int
    b_step: int
    vector_stride: int

    @property
    def is_long(self) -> bool:
        """Whether the prefetch queue gets a turn at each run, rather than at each tile."""
        return self.length >= 32


def _add_pairs(a: Value, b: Value, total: Value) -> Value:
    halves = Type("bfloat", 2 * total.type.lanes)
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.type.lanes}"
    pairs = (each.cast("bitcast", halves) for each in (a, b))
    return total.function.call(name, total.type, total, *pairs)


def _step(
    tile: Tile, a: Sequence[Pointer], b: Sequence[Pointer], totals: list[list[Value]]
) -> None:
    right = [each.load(tile.lanes) for each in b]
    for row, sums in zip(a, totals, strict=True):
        if tile.product is Product.BY_GROUP:
            left = [(row + i * tile.lanes).load(tile.lanes) for i in range(tile.vectors)]
        elif tile.product is Product.DOT:
            left = [row.load(tile.lanes)] * tile.vectors
        else:
            left = [row.load().broadcast(tile.lanes)] * tile.vectors
        for i, (x, y) in enumerate(zip(left, right, strict=True)):
            if tile.integers:
                sums[i] = dots.add(tile.integers, x, y, sums[i])
            elif tile.product is Product.BFLOAT16_PAIRS:
                sums[i] = _add_pairs(x, y, sums[i])
            else:
                sums[i] = x.intrinsic("fma", y, sums[i])


def _lane_sums(vectors: Sequence[Value]) -> list[Value]:
    """Returns the sum of each vector's lanes. Neighbours are added first, eight vectors at once."""
    level = [*vectors, *[vectors[0]] * (-len(vectors) % DOT_LANES)]
    even = (0, 2, 8, 10, 4, 6, 12, 14)
    for picks in (even, even, (0, 1, 2, 3, 8, 9, 10, 11)):
        others = [pick + (1 if picks is even else 4) for pick in picks]
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [a.shuffle(picks, b) + a.shuffle(others, b) for a, b in pairs]
    return [level[i // DOT_LANES].lane(i % DOT_LANES) for i in range(len(vectors))]


def _add_terms(
    tile: Tile, run: Run, a: Sequence[Pointer], b: Pointer, totals: Sequence[Sequence[Variable]]
) -> None:
    """Adds one run, given where it starts for each row of `a`, and in `b`."""

    def unrolled(first: Int, count: int) -> None:
        values = [[each.get() for each in row] for row in totals]
        left, right = [each + first * run.a_step for each in a], b + first * run.b_step
        for i in range(count):
            vectors = [
                right + (i * run.b_step + j * run.vector_stride) for j in range(tile.vectors)
            ]
            _step(tile, [each + i * run.a_step for each in left], vectors, values)
        for total, value in zip(itertools.chain(*totals), itertools.chain(*values), strict=True):
            total.set(value)

    # LLVM would regroup the integer additions of unrolled steps, and run out of registers.
    steps = 1 if tile.integers is Dot.PAIRS and run.length >= _UNROLL else _UNROLL
    rest = run.length % steps
    for first in b.address.function.range(run.length - rest, step=steps):
        unrolled(first, steps)
    unrolled(run.length - rest, rest)


def _store(tile: Tile, rows: Sequence[Pointer], sums: list[Value], is_first: Value) -> None:
    sums = _lane_sums(sums) if tile.product is Product.DOT else sums
    width = sums[0].type.lanes
    places = [row + i * width for row in rows for i in range(tile.vectors)]
    for overwrites in is_first.function.cases(is_first):
        for place, total in zip(places, sums, strict=True):
            place.store(total if overwrites else place.load(width) + total)


def _starting_sums(tile: Tile, run: Run, b: Pointer, runs: "Table", byte: Value) -> list[Operand]:
    """Returns zeros, or for bytes minus the products of the weights with x's zero point."""
    if tile.integers is not Dot.BYTES:
        return [0] * tile.vectors
    f, one_row = byte.function, dataclasses.replace(tile, rows=1)
    totals = [f.variable(0, Type("i32", tile.lanes)) for _ in range(tile.vectors)]
    (word := f.stack("i32", 1)).clear(1, byte)
    for index in f.range(ir.select(byte.equals(0), 0, runs.count)):
        weights = b + (runs.entries + index * ENTRY + 1).load()
        _add_terms(one_row, dataclasses.replace(run, a_step=0), [word], weights, [totals])
    return [0 - each.get() for each in totals]


def _write(f: Function, tile: Tile, run: Run, prefetches: bool) -> None:
    element: Element = "i32" if tile.integers else "float"
    a, b, c = (Pointer(each, element) for each in f.arguments[:3])
    upcoming = Pointer(f.arguments[3], "float")
    rows, runs = (Pointer(each, "i64") for each in f.arguments[4:6])
    row_count, run_count, may_skip, is_first, padding = f.arguments[6:]
    vector, spare = Type(element, tile.lanes), f.stack(element, tile.columns).address
    Pointer(spare, element).clear(tile.columns)
    starting = _starting_sums(tile, run, b, Table(runs, run_count), padding)
    for first_row in f.range(row_count, step=tile.rows):
        entries = [rows + (first_row + row) * ENTRY for row in range(tile.rows)]
        starts = [a + entry.load() for entry in entries]
        shared = functools.reduce(operator.and_, ((entry + 2).load() for entry in entries))
        mask = ir.select(may_skip, shared, 0)
        totals = [[f.variable(each, vector) for each in starting] for _ in starts]
        if prefetches and not run.is_long:
            Queue(upcoming).take_turn()
        for index in f.range(run_count):
            entry = runs + index * ENTRY
            if prefetches and run.is_long:
                Queue(upcoming).take_turn()
            with f.when(((entry + 2).load() & mask).equals(0)):
                offset = entry.load()
                _add_terms(
                    tile, run, [each + offset for each in starts], b + (entry + 1).load(), totals
                )
        targets = [
            Pointer(
                ir.select(first_row + row < row_count, (c + (entry + 1).load()).address, spare),
                element,
            )
            for row, entry in enumerate(entries)
        ]
        _store(tile, targets, [each.get() for row in totals for each in row], is_first)


@dataclasses.dataclass(frozen=True)
class Table:
    """The address of a table's entries, and their number."""

    entries: Pointer
    count: Int


def multiply(
    tile: Tile,
    run: Run,
    arrays: tuple[Pointer, Pointer, Pointer],
    upcoming: Queue | None,
    rows: Table,
    runs: Table,
    may_skip: Value | bool,
    is_first: Value | bool,
    padding: Int = 0,
) -> None:
    """Adds the products of a and b to c, or with `is_first` overwrites c.

    The table of rows must be `padded`. The results of the extra rows are thrown away.
    `padding` is the byte that stands for zero in `a`, if that holds bytes.
    """
    f = rows.entries.address.function
    module: Module = f.module
    if "multiply" not in module.definitions:
        with module.function("multiply", *[ADDRESS] * 6, INDEX, INDEX, FLAG, FLAG, _BYTE) as inner:
            _write(inner, tile, run, upcoming is not None)
    queue = upcoming.place if upcoming else Pointer(f.typed(0, ADDRESS), "float")
    addresses = (each.address for each in (*arrays, queue, rows.entries, runs.entries))
    flags = (f.typed(each, FLAG) for each in (may_skip, is_first))
    f.call("multiply", ADDRESS, *addresses, rows.count, runs.count, *flags, f.typed(padding, _BYTE))


class TableWriter:
    """Fills a table at run time."""

    def __init__(self, place: Pointer) -> None:
        self._entries, self.function = place.to("i64"), place.address.function
        self._count, self._masks = self.function.variable(0), self.function.variable(0)

    def append(self, a_offset: Int, other_offset: Int, mask: Int) -> None:
        entry = self._entries + self._count.get() * ENTRY
        for field, value in enumerate((a_offset, other_offset, mask)):
            (entry + field).store(value)
        self._count.set(self._count.get() + 1)
        self._masks.set(self._masks.get() | mask)

    def has_masks(self) -> Value:
        return self._masks.get().differs(0)

    def table(self) -> Table:
        return Table(self._entries, self._count.get())

    def padded(self, tile: Tile) -> Table:
        """Returns a table of rows, with entries past its end for the last tile to read."""
        table = self.table()
        for extra in self.function.range(tile.rows - 1):
            entry = self._entries + (table.count + extra) * ENTRY
            for field, value in enumerate((0, 0, -1)):
                (entry + field).store(value)
        return table
