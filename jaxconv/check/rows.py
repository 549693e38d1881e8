"""`Rows`: an output as a matrix, so that a sample of its rows can be checked."""

import dataclasses
import math

import numpy as np

from jaxconv.check import data


@dataclasses.dataclass(frozen=True)
class Rows:
    """A row is the channels at one position, or one element if there is no channel axis.

    Methods take `chosen`, a sorted array of row numbers.
    """

    shape: tuple[int, ...]
    channel_axis: int | None
    axis_names: tuple[str, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        """The sizes of the axes that tell rows apart."""
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.channel_axis)

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @property
    def columns(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    def positions(self, chosen: np.ndarray) -> np.ndarray:
        """Returns each row's coordinates, as (row, axis)."""
        return np.stack(np.unravel_index(chosen, self.extents), axis=-1)

    def indices(self, chosen: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns each element's coordinate on each axis of the output, as (row, column)."""
        coordinates = list(self.positions(chosen).T[:, :, None])
        if self.channel_axis is not None:
            coordinates.insert(self.channel_axis, np.arange(self.columns))
        return np.broadcast_arrays(*coordinates)

    def gather(self, output: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Returns these rows of a whole output."""
        output = np.asarray(output).reshape(self.shape)
        if self.channel_axis is None:
            return output[*self.positions(chosen).T, None]
        return np.moveaxis(output, self.channel_axis, -1)[*self.positions(chosen).T]

    def assemble(self, every_row: np.ndarray) -> np.ndarray:
        """Returns the output that has these rows."""
        if self.channel_axis is None:
            return every_row.reshape(self.shape)
        return np.moveaxis(every_row.reshape(*self.extents, -1), -1, self.channel_axis)

    def sample(self, count: int, *seed: int) -> np.ndarray:
        """Returns about `count` rows: random ones and the corners, or evenly spaced elements."""
        if self.channel_axis is not None:
            positions = data.sample_positions(self.extents, count, data.stream(*seed or (0,)))
            return np.ravel_multi_index(tuple(positions.T), self.extents)
        step = max(self.count // max(count, 1), 1)
        while math.gcd(step, self.count) > 1:  # So that it visits every column of a matrix.
            step -= 1
        return np.arange(0, self.count, step)
