"""Seeded shapes whose sizes lie at the edges of tiles."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from jaxconv.check import data
from jaxconv.check.errors import InputError
from jaxconv.sweep.search.space import OPTIONS, Shape, Space, Variable, least

# One to three tiles, and one element either side. Repeated values are drawn more often.
EDGES = tuple(
    tiles * tile + offset
    for tile in (4, 8, 16, 32, 64, 128, 256)
    for tiles in (1, 1, 2, 3)
    for offset in (-1, 0, 1)
)
_MIDDLE_EDGES = tuple(each for each in EDGES if 32 <= each <= 129)
_USUAL = {
    "groups": (1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 8, 32),
    "stride": (1, 1, 1, 1, 2, 2, 3, 4),
    "dilation": (1, 1, 1, 1, 2, 3),
    "padding": (0, 0, 1, 1, 2, 3),
    "output_padding": (0, 0, 1, 2),
    "kernel": (1, 1, 2, 3, 3, 3, 4, 5, 7),
}
_ATTEMPTS = 1000  # To draw a new valid shape, before concluding that there is none.


def draw(space: Space, seed: int) -> Iterator[Shape]:
    """Yields different shapes, the smallest first. Raises `InputError` if none is valid."""
    source, seen, misses = _Source(seed), set(), 0
    try:
        first = smallest(space)
    except InputError as error:  # Fixed sizes may need some padding, so others are still tried.
        why_none = error
    else:
        seen.add(tuple(first.values()))
        yield first
    while space.variables and misses < _ATTEMPTS:
        misses += 1
        with contextlib.suppress(InputError):
            if (shape := source.shape(space)) and tuple(shape.values()) not in seen:
                space.check(shape)
                seen.add(tuple(shape.values()))
                misses = 0
                yield shape
    if not seen:
        raise why_none


def smallest(space: Space) -> Shape:
    """Returns the shape with default options and one output. Raises `InputError` if invalid."""
    shape = {variable: least(variable) for variable in space.variables}
    try:
        space.problem(shape)
    except InputError:  # The input may be shorter than a fixed kernel.
        shape = space.output_to_input(shape)
    space.check(shape)
    return shape


class _Source:
    """Random choices from PCG64's raw stream, which is the same with every NumPy."""

    def __init__(self, seed: int) -> None:
        self._stream = data.stream(seed, 3)

    def _pick[T](self, values: Sequence[T]) -> T:
        return values[self._stream.random_raw() % len(values)]

    def _one_in(self, count: int) -> bool:
        return self._pick(range(count)) == 0

    def shape(self, space: Space) -> Shape | None:
        """Returns a shape, which may be invalid or too large, or None if it plainly is."""
        # Many kernels take only square filters and even padding, so those are the most common.
        shared = {key: self._pick(values) for key, values in _USUAL.items() if not self._one_in(4)}
        if self._one_in(4):  # With default options, the most products are left for the sizes.
            shared |= {key: least((key, 0)) for key in OPTIONS}
        shape = {each: shared.get(each[0], self._value(each[0])) for each in space.variables}
        if self._one_in(4):  # Some faults need several tiles along more than one axis at once.
            sizes = [each for each in shape if each[0] not in _USUAL]
            shape |= {each: 1 if self._one_in(3) else self._pick(_MIDDLE_EDGES) for each in sizes}
        elif space.factors and self._one_in(2):
            shape |= self._factored(self._pick(EDGES), self._pick(space.factors))
        counted = (n for (key, _), n in shape.items() if key == "groups" or key not in OPTIONS)
        if math.prod(counted) > space.most_products:  # Building the problem would take longer.
            return None
        return shape if self._one_in(3) else space.output_to_input(shape)

    def _value(self, key: str) -> int:
        return self._pick(_USUAL.get(key) or self._pick([(1,), (2, 3, 5, 6), EDGES, EDGES]))

    def _factored(self, product: int, variables: list[Variable]) -> Shape:
        """Returns values for these variables that multiply to `product`."""
        values = dict.fromkeys(variables, 1)
        for prime in range(2, product + 1):
            while product % prime == 0:
                product //= prime
                values[self._pick(variables)] *= prime
        return values
