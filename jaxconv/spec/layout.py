"""Memory layouts, as permutations of the channels-last order that the library computes in."""

import enum
from collections.abc import Sequence
from typing import Literal

from jaxconv.spec import checks

type LayoutName = Literal["channels_last", "channels_first"]


class Layout(enum.Enum):
    CHANNELS_LAST = "channels_last"
    CHANNELS_FIRST = "channels_first"

    def data_axes(self, ndim: int) -> tuple[int, ...]:
        """Returns the positions of the axes (N, *S, C) in an input or output of this layout."""
        return tuple(range(ndim)) if self is Layout.CHANNELS_LAST else (0, *range(2, ndim), 1)

    def weight_axes(self, ndim: int) -> tuple[int, ...]:
        """Returns the positions of the axes (*K, Cin/groups, Cout) in weights of this layout."""
        return tuple(range(ndim)) if self is Layout.CHANNELS_LAST else (*range(2, ndim), 1, 0)

    def stored[T](self, values: Sequence[T]) -> tuple[T, ...]:
        """Returns one value for each of (N, *S, C), reordered into this layout."""
        return tuple(values[axis] for axis in inverse(self.data_axes(len(values))))

    def stored_weights[T](self, values: Sequence[T]) -> tuple[T, ...]:
        """Returns one value for each of (*K, Cin/groups, Cout), reordered into this layout."""
        return tuple(values[axis] for axis in inverse(self.weight_axes(len(values))))

    @property
    def description(self) -> str:
        if self is Layout.CHANNELS_LAST:
            return "layout='channels_last' reads x as (N, *S, C) and w as (*K, Cin/groups, Cout)"
        return "layout='channels_first' reads x as (N, C, *S) and w as (Cout, Cin/groups, *K)"


LAYOUTS = tuple(layout.value for layout in Layout)


def parse_layout(value: object) -> Layout:
    return Layout(checks.choice("layout", value, LAYOUTS))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(permutation.index(axis) for axis in range(len(permutation)))
