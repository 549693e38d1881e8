"""Axis orders. Everything is computed in the channels-last order; a layout maps to it."""

import enum
from collections.abc import Sequence
from typing import Any

from jaxconv.spec import checks


class Layout(enum.Enum):
    CHANNELS_LAST = "channels_last"
    CHANNELS_FIRST = "channels_first"

    def data_axes(self, ndim: int) -> tuple[int, ...]:
        """Where (N, *S, C) are found in an activation of this layout."""
        return tuple(range(ndim)) if self is Layout.CHANNELS_LAST else (0, *range(2, ndim), 1)

    def weight_axes(self, ndim: int) -> tuple[int, ...]:
        """Where (*K, Cin/groups, Cout) are found in weights of this layout."""
        return tuple(range(ndim)) if self is Layout.CHANNELS_LAST else (*range(2, ndim), 1, 0)

    def stored[T](self, values: Sequence[T]) -> tuple[T, ...]:
        """Reorders one value for each of (N, *S, C) into this layout's order."""
        return tuple(values[axis] for axis in inverse(self.data_axes(len(values))))

    def stored_weights[T](self, values: Sequence[T]) -> tuple[T, ...]:
        """As `stored`, for (*K, Cin/groups, Cout)."""
        return tuple(values[axis] for axis in inverse(self.weight_axes(len(values))))

    @property
    def description(self) -> str:
        if self is Layout.CHANNELS_LAST:
            return "layout='channels_last' reads x as (N, *S, C) and w as (*K, Cin/groups, Cout)"
        return "layout='channels_first' reads x as (N, C, *S) and w as (Cout, Cin/groups, *K)"


LAYOUTS = tuple(layout.value for layout in Layout)


def parse_layout(value: Any) -> Layout:
    return Layout(checks.choice("layout", value, LAYOUTS))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(permutation.index(axis) for axis in range(len(permutation)))
