"""The oracle's form of a transposed convolution."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxconv.spec.layout import Layout
from jaxconv.testing.convolution import Problem
from jaxconv.testing.rounding import round_to


class TransposedProblem(Problem):
    """A row that a tap does not land on has no term there, not a term of zero."""

    @staticmethod
    def _weights_last(w: np.ndarray, groups: int) -> np.ndarray:
        return _exchange_channels(Problem._weights_last(w, groups), groups)

    def _weights_first(self, w: np.ndarray) -> np.ndarray:
        return super()._weights_first(_exchange_channels(w, self.spec.geometry.groups))

    def reads(self) -> Iterator[tuple[tuple[int, ...], Any, tuple[np.ndarray, ...]]]:
        batch, *outputs = self.positions.T
        for tap in itertools.product(*map(range, self.w.shape[:-2])):
            lands, where = np.ones(len(batch), bool), []
            for output, offset, axis, size in zip(
                outputs, tap, self.spec.geometry.axes, self.x.shape[1:-1], strict=True
            ):
                source, rest = np.divmod(output + axis.low - offset * axis.dilation, axis.stride)
                lands &= (rest == 0) & (source >= 0) & (source < size)
                where.append(source)
            yield tap, lands, tuple(index[lands] for index in (batch, *where))

    def _portable_operand_gradients(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """They are an ordinary convolution of the cotangent, and its weight gradient."""
        numerics, groups = self.spec.numerics, self.spec.geometry.groups
        x, w = map(round_to, (self.x, self.w), numerics.operands)
        wide = dataclasses.replace(numerics.for_tangents(), operands=None)
        adjoint = Problem(
            self.spec.adjoint().replace(numerics=wide, layout=Layout.CHANNELS_LAST),
            round_to(self.scattered(rows), wide.accumulator),
            _exchange_channels(w, groups),
            np.indices(x.shape[:-1]).reshape(x.ndim - 1, -1).T,
        )
        _, dw = adjoint._portable_operand_gradients(x.reshape(-1, x.shape[-1]))
        return adjoint.rounded_sums.reshape(x.shape), _exchange_channels(dw, groups)


def _exchange_channels(w: np.ndarray, groups: int) -> np.ndarray:
    """(*K, A/groups, B) as (*K, B/groups, A)."""
    return np.concatenate([part.swapaxes(-1, -2) for part in np.split(w, groups, -1)], axis=-1)
