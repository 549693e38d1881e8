"""The tables of rows that shards exchange, against a list of every term of the convolution."""

import collections
import itertools

import numpy as np
from absl.testing import absltest, parameterized

from jaxconv.sharding import rows
from jaxconv.spec.geometry import PADDING_MODES, Axis


def source(axis, place):
    """Returns the row at a position counted from the first real row, or None for a zero."""
    if 0 <= place < axis.size:
        return place
    folded = place % max(2 * axis.size - 2, 1)
    return {
        "zeros": None,
        "replicate": min(max(place, 0), axis.size - 1),
        "reflect": min(folded, 2 * axis.size - 2 - folded),
        "circular": place % axis.size,
    }[axis.mode]


def terms(axis):
    """Returns each term's (output, tap, row), in the order of their padded positions."""
    found = [
        (output * axis.stride + tap * axis.dilation - axis.low, output, tap)
        for output, tap in itertools.product(range(axis.out), range(axis.kernel))
    ]
    return [(output, tap, source(axis, place)) for place, output, tap in sorted(found)]


def by_row(axis):
    readers = collections.defaultdict(list)
    for output, tap, row in terms(axis):
        readers[row].append((output, tap))
    return readers


def random_splits(mode):
    rng = np.random.default_rng(PADDING_MODES.index(mode))
    for _ in range(300):
        kernel, stride, dilation = map(int, rng.integers(1, [6, 4, 4]))
        low, high = map(int, rng.integers(-3, 8, 2))
        size = max((kernel - 1) * dilation + 1 - low - high, 1) + int(rng.integers(40))
        yield Axis(size, kernel, stride, dilation, low, high, mode), int(rng.integers(2, 9))


class RowsTest(parameterized.TestCase):
    @parameterized.parameters(*PADDING_MODES)
    def test_a_window_holds_what_its_outputs_read(self, mode):
        for axis, shards in random_splits(mode):
            window, table = rows.windows(axis, shards)
            for output, tap, row in terms(axis):
                shard, own = divmod(output, window.out)
                held = table[shard, own * axis.stride + tap * axis.dilation]
                self.assertEqual(held, rows.ZERO if row is None else row, (axis, shards))

    @parameterized.parameters(*PADDING_MODES)
    def test_a_shortened_axis_gives_each_row_its_terms_in_order(self, mode):
        for axis, shards in random_splits(mode):
            short, own = rows.shortened(axis, shards), -(-axis.size // shards)
            whole, local = by_row(axis), by_row(short.axis)
            for row in range(axis.size):
                shard, offset = divmod(row, own)
                found = local[short.starts[shard] + offset]
                moved = [(short.outputs[shard, output], tap) for output, tap in found]
                self.assertEqual(moved, whole[row], (axis, shards, row))

    @parameterized.parameters(*PADDING_MODES)
    def test_a_shard_of_a_long_axis_stays_short(self, mode):
        axis = Axis(4096, 5, 2, 1, 2, 1, mode)
        self.assertLess(rows.windows(axis, 8)[0].size, 512 + axis.span)
        self.assertLess(rows.shortened(axis, 8).axis.size, 512 + 3 * axis.span)


if __name__ == "__main__":
    absltest.main()
