"""Whole sums on a tensor core: which block each term is in, and how partial sums are joined."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxconv.oracle.tensor_cores.arrays import Operand, add_block
from jaxconv.oracle.terms import Terms
from jaxconv.spec.accumulate.order import SumOrder
from jaxconv.spec.accumulate.tensor_cores import Unit, read_as
from jaxconv.spec.numerics import Numerics, unit_formats, unit_of

_PRODUCTS_AT_ONCE = 2**18


@dataclasses.dataclass(frozen=True)
class Factors:
    """The terms of some sums, along the first axis of arrays that broadcast together.

    Attributes:
      is_term: Whether each sum has the term at all.
      places: For each term: its tap on each spatial axis, how many earlier terms have the same tap
        and channel, and its channel.
      extents: The number of values in each column of `places`.
    """

    left: np.ndarray
    right: np.ndarray
    is_term: np.ndarray
    places: np.ndarray
    extents: tuple[int, ...]

    @classmethod
    def without_taps(
        cls, left: np.ndarray, right: np.ndarray, is_term: np.ndarray | None = None
    ) -> "Factors":
        """Returns the factors of sums that go up one index."""
        is_term = np.ones((len(left), *[1] * (left.ndim - 1)), bool) if is_term is None else is_term
        places = np.stack([np.zeros(len(left), int), np.arange(len(left))], axis=1)
        return cls(left, right, is_term, places, (1, len(left)))

    @classmethod
    def of(cls, terms: Terms) -> "Factors":
        """Returns the factors of a (row, group, column) array of sums."""
        (rows, groups, columns), blocks = terms.shape, list(terms.blocks())
        count = sum(block.left.shape[-1] for block in blocks)
        left, right = np.zeros((count, rows, groups, 1)), np.zeros((count, 1, groups, columns))
        is_term, places = np.zeros((count, rows, 1, 1), bool), []
        first, repeats = 0, collections.Counter[tuple[int, ...]]()
        for block in blocks:
            own = np.s_[first : (first := first + block.left.shape[-1])]
            left[own, block.rows] = np.moveaxis(block.left, -1, 0)[..., None]
            right[own, 0], is_term[own, block.rows] = block.right.swapaxes(0, 1), True
            places += [(*block.tap, repeats[block.tap], i) for i in range(own.stop - own.start)]
            repeats[block.tap] += 1
        if not (blocks and blocks[0].tap):
            return cls.without_taps(left, right, is_term)
        return cls(left, right, is_term, np.array(places), tuple(np.max(places, axis=0) + 1))

    def among(self, channels: np.ndarray, count: int) -> "Factors":
        """Returns the same terms as these channels of longer sums, whose others are absent."""
        places = np.column_stack([self.places[:, :-1], channels])
        return dataclasses.replace(self, places=places, extents=(*self.extents[:-1], count))

    def at(self, *index: np.ndarray) -> "Factors":
        """Returns the factors of the sums at these coordinates."""

        def picked(array: np.ndarray) -> np.ndarray:
            return array[:, *(i % size for i, size in zip(index, array.shape[1:], strict=True))]

        arrays = map(picked, (self.left, self.right, self.is_term))
        return Factors(next(arrays), next(arrays), next(arrays), self.places, self.extents)

    def _index(self, columns: Sequence[int]) -> tuple[np.ndarray, int]:
        """Returns each term's row-major index over some columns of `places`, and its extent."""
        index = np.zeros(len(self.places), int)
        for column in columns:
            index = index * self.extents[column] + self.places[:, column]
        return index, math.prod(self.extents[column] for column in columns)

    def blocks(self, order: SumOrder, block: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the terms in each (accumulator, block, lane), and each accumulator's slice.

        An empty lane holds -1.
        """
        *axes, repeat = range(len(self.extents) - 1)
        inside = {"hopper": axes[-2:-1], "inside": axes, "outside": []}[order.taps]
        outer, outers = self._index([axis for axis in axes if axis not in inside])
        inner, inners = self._index([*inside, repeat])
        middle, within = np.divmod(self.places[:, -1], order.channel_block)
        middles = math.ceil(self.extents[-1] / order.channel_block)
        if order.interleave:
            turn, part = np.divmod(middle, order.split_k)
            step = (outer * math.ceil(middles / order.split_k) + turn) * inners + inner
        else:
            length = math.ceil(outers * middles * inners / order.split_k)
            part, step = np.divmod((outer * middles + middle) * inners + inner, length)
        slot = step * order.channel_block + within
        run, slot = np.divmod(slot, order.promote_every or slot.max() + 1)
        runs, accumulator = np.unique(part * (run.max() + 1) + run, return_inverse=True)
        used, number = np.unique(slot // block, return_inverse=True)
        table = np.full((len(runs), len(used), block), -1)
        table[accumulator, number, slot % block] = np.arange(len(slot))
        return table, runs // (run.max() + 1)


class OrderedSums:
    """Adds up the same factors, of these formats, on any unit and in any order."""

    def __init__(self, factors: Factors, formats: Sequence[str]) -> None:
        self.factors, self._formats = factors, read_as(formats)
        self._shape = np.broadcast_shapes(factors.left.shape[1:], factors.right.shape[1:])

    @functools.cached_property
    def _operands(self) -> tuple[Operand, Operand, np.ndarray]:
        """The factors and `is_term`, with one more term for the empty lanes."""
        left, right, is_term = (
            np.concatenate([each, np.zeros_like(each[:1])])
            for each in (self.factors.left, self.factors.right, self.factors.is_term)
        )
        return Operand.of(left, self._formats[0]), Operand.of(right, self._formats[1]), is_term

    def _accumulators(self, table: np.ndarray, unit: Unit) -> np.ndarray:
        (left, right, is_term), c = self._operands, np.zeros((len(table), *self._shape))
        for lanes in table.transpose(1, 2, 0):
            c = add_block(c, left.at(lanes), right.at(lanes), unit, is_term[lanes])
        return c.astype(np.float32)

    @np.errstate(all="ignore")
    def __call__(self, unit: Unit, table: np.ndarray, slices: np.ndarray) -> np.ndarray:
        """Returns the sums in float64, given the result of `Factors.blocks`."""
        step = max(_PRODUCTS_AT_ONCE // (unit.block * max(math.prod(self._shape), 1)), 1)
        parts = np.zeros((slices[-1] + 1, *self._shape), np.float32)
        for first in range(0, len(table), step):
            own = np.s_[first : first + step]
            np.add.at(parts, slices[own], self._accumulators(table[own], unit))
        return np.add.accumulate(parts)[-1].astype(np.float64)


def sums_of(factors: Factors, numerics: Numerics) -> np.ndarray:
    """Returns the sums that resolved numerics define, before any `round_sum`."""
    if not len(factors.places):
        return (factors.left * factors.right).sum(axis=0)
    unit = unit_of(numerics)
    blocks = factors.blocks(numerics.order or SumOrder(), unit.block)
    return OrderedSums(factors, unit_formats(numerics))(unit, *blocks)


def sums_of_terms(terms: Terms, numerics: Numerics) -> np.ndarray:
    return terms.wanted(sums_of(Factors.of(terms), numerics))
