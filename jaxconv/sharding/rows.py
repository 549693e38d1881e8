"""Which rows of a split spatial axis each shard needs, computed in NumPy while tracing.

A table has a line for each shard. Its entries are row indices on the unsplit axis, or `ZERO`.
"""

import dataclasses

import numpy as np

from jaxconv.spec.geometry import Axis
from jaxconv.xla.padding import NUMPY_MODES

ZERO = -1


def _sources(axis: Axis) -> np.ndarray:
    """Returns the row of x at each position of the padded axis."""
    rows, widths = np.arange(axis.size), (max(axis.low, 0), max(axis.high, 0))
    if axis.mode == "zeros":
        rows = np.pad(rows, widths, constant_values=ZERO)
    else:
        rows = np.pad(rows, widths, NUMPY_MODES[axis.mode])  # type: ignore[call-overload]
    return rows[max(-axis.low, 0) :][: axis.padded]


def windows(axis: Axis, shards: int) -> tuple[Axis, np.ndarray]:
    """Returns the unpadded axis that gives one shard of the outputs, and the table of x's rows."""
    outputs = -(-axis.out // shards)
    window = axis.window(outputs)
    places = np.arange(shards)[:, None] * outputs * axis.stride + np.arange(window.size)
    return window, np.append(_sources(axis), ZERO)[np.minimum(places, axis.padded)]


@dataclasses.dataclass(frozen=True)
class Shortened:
    """An axis with whole strides cut from its middle, for a shard's input gradient.

    It keeps both ends and their padding, so every shard runs the same program, and yet each of its
    own rows has just the terms that it has on the whole axis, in the same order.

    Attributes:
      starts: Where each shard's own rows begin on it.
      outputs: The table of its outputs. Those that read none of a shard's rows are `ZERO`.
    """

    axis: Axis
    starts: np.ndarray
    outputs: np.ndarray


def _margins(axis: Axis) -> tuple[int, int]:
    """Returns how many rows at each end miss a tap, or have a copy in the padding."""
    low, high = max(axis.low, 0), max(axis.high, 0)
    wrapped = max(low, high, axis.span - 1)  # No output reads one row and another's copy.
    copied = {
        "zeros": (0, 0),
        "replicate": (1, 1),
        "reflect": (low + 1, high + 1),
        "circular": (wrapped, wrapped),
    }[axis.mode]
    short = axis.span - 1 - axis.low, axis.size + axis.low - axis.out * axis.stride
    return max(copied[0], short[0]), max(copied[1], short[1])


def shortened(axis: Axis, shards: int) -> Shortened:
    own, (low_margin, high_margin) = -(-axis.size // shards), _margins(axis)
    firsts = np.arange(shards) * own
    ends = np.minimum(firsts + own, axis.size)
    # The strides that can be cut on each side of a shard.
    before = np.maximum(firsts - low_margin, 0) // axis.stride
    after = np.maximum(axis.size - high_margin - ends, 0) // axis.stride
    cut = int(min(*(before + after)[firsts < ends], axis.out - 1))
    short = dataclasses.replace(axis, size=axis.size - cut * axis.stride)
    shifts, sources = np.minimum(before, cut), _sources(axis)
    places = np.arange(axis.padded) - axis.low

    table = np.full((shards, short.out), ZERO)
    for line, first, end, shift in zip(table, firsts, ends, shifts, strict=True):
        is_own = (first <= sources) & (sources < end)
        for part, moved in (
            (places < 0, 0),
            ((places >= 0) & (places < axis.size), shift),
            (places >= axis.size, cut),
        ):
            if (found := np.flatnonzero(is_own & part)).size:
                lowest = max(-(-(found[0] - axis.span + 1) // axis.stride), moved)
                readers = np.arange(lowest, min(found[-1] // axis.stride + 1, short.out + moved))
                line[readers - moved] = readers
    return Shortened(short, np.minimum(firsts - shifts * axis.stride, short.size), table)
