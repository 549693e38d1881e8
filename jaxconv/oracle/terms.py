"""`Terms`: the products that some sums add up, held as the factors of matrix products."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxconv.oracle.rounding import least_normal

type Elementwise = Callable[[np.ndarray], np.ndarray]


class Block(NamedTuple):
    """Consecutive terms, such as one tap's, for those `rows` that have them."""

    rows: np.ndarray | slice
    left: np.ndarray  # (row, group, term)
    right: np.ndarray  # (group, term, column)
    tap: tuple[int, ...] = ()  # If it has one, its terms are that tap's channels.


@dataclasses.dataclass(frozen=True)
class Terms:
    """The terms of a (row, group, column) array of sums, of which some are wanted.

    Attributes:
      places: The flat index of each wanted sum. Results have its shape.
      formats: Those of the left and right factors.
      count: The most terms that one sum has.
      taps: If above one, the terms go by tap and then by channel.
    """

    blocks: Callable[[], Iterator[Block]]
    shape: tuple[int, int, int]
    places: np.ndarray
    dtype: np.dtype
    formats: tuple[str, str]
    count: int
    taps: int = 1

    def wanted(self, sums: np.ndarray) -> np.ndarray:
        return sums.ravel()[self.places]

    @np.errstate(all="ignore")
    def total(self, of: tuple[Elementwise, Elementwise] = (np.asarray, np.asarray)) -> np.ndarray:
        """Returns the sums in 64 bits, with a function applied to each factor."""
        total = of[0](np.zeros(self.shape, self.dtype))
        for rows, left, right, _ in self.blocks():
            total[rows] += (of[0](left).swapaxes(0, 1) @ of[1](right)).swapaxes(0, 1)
        return self.wanted(total)

    @property
    def sizes(self) -> tuple[Elementwise, Elementwise]:
        """The `size_in` of each factor."""
        return size_in(self.formats[0]), size_in(self.formats[1])

    def magnitude(self) -> np.ndarray:
        """Returns the sums of the terms' sizes."""
        return self.total(self.sizes)

    def products(self, elements: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Returns every term of these wanted sums, which are numbered flat, as (sum, term)."""
        parts = [self.products_in(block, elements) for block in self.blocks()]
        return np.hstack(parts) if parts else np.zeros((self.places.ravel()[elements].size, 0))

    @np.errstate(all="ignore")
    def products_in(self, block: Block, elements: np.ndarray | slice) -> np.ndarray:
        row, group, column = np.unravel_index(self.places.ravel()[elements], self.shape)
        in_block = np.full(self.shape[0], -1)
        in_block[block.rows] = np.arange(len(block.left))
        products = np.zeros((len(row), block.left.shape[-1]), self.dtype)
        has = in_block[row] >= 0
        left = block.left[in_block[row[has]], group[has]]
        products[has] = left * block.right[group[has], :, column[has]]
        return products


def size_in(*formats: str) -> Elementwise:
    """Returns `abs` for factors in any of these formats, as a tensor core sees them.

    It aligns products by their factors' exponents, so a subnormal counts as the least normal value.
    """
    least = min(0.0 if "int" in name else least_normal(name) for name in formats)

    def size(values: np.ndarray) -> np.ndarray:
        sizes = np.abs(values)
        return np.maximum(sizes, least * (sizes > 0))

    return size
