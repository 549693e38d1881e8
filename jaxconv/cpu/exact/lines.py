"""`Lines`: a `Sum` seen as dots of x's rows with w's columns, which are packed as float64."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

from jaxconv.cpu.codegen import ir, scalar_jax
from jaxconv.cpu.codegen.ir import Function, Int, Pointer, Type, Value
from jaxconv.cpu.codegen.views import View
from jaxconv.cpu.indices import Locator
from jaxconv.cpu.layer import cdiv, round_up
from jaxconv.cpu.sum_tile import SumTile
from jaxconv.numerics import rounding

MOST_CHUNK_TERMS = 384
PACKED_LANES = 8
# The bits of -0, which marks a place that is no term. A real zero is packed as +0.
NO_TERM = -(2**63)


@dataclasses.dataclass(frozen=True)
class Lines(SumTile):
    """The sums of one tile of a spec's output. Their terms come in runs along one label."""

    def count(self, side: str) -> int:
        return math.prod(self.labels(side).values())

    @functools.cached_property
    def _run(self) -> str:
        """The longest summed label, where one that vectors can load counts eight times."""
        sizes = self.spec.sum.sizes
        return max(self.spec.sum.summed, key=lambda a: sizes[a] * (8 if self.is_linear(a) else 1))

    @property
    def _others(self) -> list[str]:
        return [label for label in self.spec.sum.summed if label != self._run]

    @functools.cached_property
    def _chunk(self) -> tuple[int, int]:
        """How many runs a chunk of the terms has, and how much of each."""
        length = self.spec.sum.sizes[self._run]
        runs, piece = self.spec.sum.terms // length, cdiv(length, cdiv(length, MOST_CHUNK_TERMS))
        return cdiv(runs, cdiv(runs, MOST_CHUNK_TERMS // piece)), piece

    @property
    def chunk_grid(self) -> tuple[int, int]:
        length = self.spec.sum.sizes[self._run]
        return cdiv(self.spec.sum.terms // length, self._chunk[0]), cdiv(length, self._chunk[1])

    @property
    def chunk_terms(self) -> int:
        """The length of a packed line, with the padding that fills its last vector."""
        return round_up(math.prod(self._chunk), PACKED_LANES)

    @property
    def pitch(self) -> int:
        """The distance between packed lines. The padding may be stored past their ends."""
        return (self.chunk_terms // PACKED_LANES + 1 | 1) * PACKED_LANES

    def pack(
        self,
        side: str,
        address: Value,
        looped: Mapping[str, Int],
        chunk: tuple[Int, ...],
        line: Pointer,
    ) -> None:
        """Packs a chunk of the terms of one of x's rows or w's columns, rounded to its format."""
        f, problem, (runs, piece) = address.function, self.spec.sum, self._chunk
        axes, length = getattr(problem, side), problem.sizes[self._run]
        array = self.operand(side, address)
        is_linear = self.is_linear(self._run) or self._run not in problem.looped(
            axis for axis in axes if problem.rule(axis)
        )
        stride = array.strides[axes.index(self._run)] if self._run in axes else 0
        first_run, first = chunk[0] * runs, chunk[1] * piece
        count = ir.minimum(length - first, piece)
        run_count = ir.minimum(problem.terms // length - first_run, runs)
        for run in f.range(run_count):
            outer = ir.unravel(first_run + run, problem.shape(self._others))
            known = {**looped, **dict(zip(self._others, outer, strict=True))}
            for start in f.range(1 if is_linear else count):
                locator = Locator(f, problem, known | {self._run: first + start})
                element = array.moved(*map(locator.index, axes))
                blank = ir.select(locator.is_term, 0, NO_TERM).cast("bitcast", "double")
                for i, values in _loads(f, element, stride, count if is_linear else 1):
                    if target := self.spec.numerics.operands["xw".index(side)]:
                        values = scalar_jax.apply(rounding.round_to, values, target=target)
                    is_read, lanes = locator.is_term & locator.is_stored, values.type.lanes
                    values = ir.select(is_read, _widened(values), blank.broadcast(lanes))
                    (line + run * count + start + i).store(values)
        padding = f.typed(NO_TERM, Type("i64", PACKED_LANES))
        for i in f.range(self.chunk_terms, start=run_count * count, step=PACKED_LANES):
            (line + i).to("i64").store(padding)


def _loads(f: Function, first: View, stride: int, count: Int) -> Iterator[tuple[Int, Value]]:
    """Loops over evenly spaced elements, in whole vectors and then one by one."""
    whole = count // PACKED_LANES * PACKED_LANES
    for i in f.range(whole, step=PACKED_LANES):
        yield i, first.shifted(i * stride).load(stride, PACKED_LANES)
    for i in f.range(count, start=whole):
        yield i, first.shifted(i * stride).load(1, 1)


def _widened(values: Value) -> Value:
    """Returns float32 values as float64. XLA's threads would read subnormals as zero."""
    bits = values.cast("bitcast", "i32")
    magnitude = bits & 0x7FFFFFFF
    units = ir.select(bits < 0, 0 - magnitude, magnitude).cast("sitofp", "double")
    return ir.select(magnitude < 0x800000, units * 2.0**-149, values.cast("fpext", "double"))
