"""One loop nest for every copy and epilogue: target = compute(*sources), in any layouts.

Vectors run along the target's contiguous axis. A source that is contiguous along another axis is
read in small blocks, which are transposed in registers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.ir import Function, Int, Value
from jaxconv.cpu.codegen.views import View

# A transposed block has this many vectors, of this many lanes.
_BLOCK_ROWS, _BLOCK_LANES = 4, 8

# Takes a vector from each source, and for each target the offset of its first lane.
type Compute = Callable[[list[Value], Int], list[Value]]


class Extent(NamedTuple):
    """The length of an axis, and a bound on it that is known when the code is written."""

    length: Int
    most: int


def whole(count: int) -> Extent:
    return Extent(count, count)


def part(start: Int, size: int, total: int) -> Extent:
    """Returns the extent of the block at `start`, when `total` is cut into blocks of `size`."""
    if total % size == 0 or total <= size:
        return whole(min(size, total))
    return Extent(ir.minimum(total - start, size), size)


class _Axis(NamedTuple):
    length: Int
    most: int
    strides: tuple[int, ...]  # One for each target, and then for each source.


def merged_axes(extents: Sequence[Extent], views: Sequence[View], leader: int) -> list[_Axis]:
    """Returns the fewest axes that cover the extents, in the memory order of view `leader`."""
    axes = (
        _Axis(*extent, tuple(view.strides[index] for view in views))
        for index, extent in enumerate(extents)
        if not (isinstance(extent.length, int) and extent.length == 1)
    )
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -axis.strides[leader]):
        is_whole = isinstance(axis.length, int) and axis.length == axis.most
        if merged and is_whole and merged[-1].strides == tuple(s * axis.most for s in axis.strides):
            outer = merged.pop()
            axis = _Axis(outer.length * axis.length, outer.most * axis.most, axis.strides)
        merged.append(axis)
    return merged


def _blocks(f: Function, count: Int, size: int) -> Iterator[tuple[Int, Int]]:
    """Loops over full blocks and then the rest, as (start, length)."""
    full = count - count % size
    for start in f.range(full, step=size):
        yield start, size
    for has_rest in f.cases(full < count):
        if has_rest:
            yield full, count - full


def _transposed(view: View, stride: int, lanes: Int, rows: Int) -> list[Value]:
    """Reads a block whose lanes lie `stride` apart, and whose rows are neighbours in memory."""
    pieces = [
        (view.pointer + ir.minimum(lane, lanes - 1) * stride).load(_BLOCK_ROWS, rows)
        for lane in range(_BLOCK_LANES)
    ]
    a, b, c, d = (view.widen(pieces[i].shuffle(range(8), pieces[i + 4])) for i in range(4))
    # Each half of the four vectors is a 4x4 matrix.
    low, high = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
    pairs = [(a.shuffle(picks, b), c.shuffle(picks, d)) for picks in (low, high)]
    first, second = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
    return [ab.shuffle(picks, cd) for ab, cd in pairs for picks in (first, second)]


def elementwise(
    f: Function,
    targets: Sequence[View],
    sources: Sequence[View],
    extents: Sequence[Extent],
    lanes: int,
    compute: Compute = lambda values, _: values,
    follow: View | None = None,
) -> None:
    """Writes `compute` of the sources to the targets, and touches nothing outside the extents.

    The targets share their strides. Loops follow the memory order of `follow`, which is the first
    target by default, and should be the view that is least likely to be in cache.
    """
    views, first_source = [*targets, *sources], len(targets)
    leader = next((i for i, view in enumerate(views) if view is follow), 0)
    axes = merged_axes(extents, views, leader)
    contiguous = [axis for axis in axes if axis.strides[0] == 1]
    along = max(contiguous, key=lambda axis: axis.most, default=_Axis(1, 1, (1,) * len(views)))
    strided = [i for i in range(first_source, len(views)) if along.strides[i] > 2]
    across = next((a for a in axes for i in strided if a.strides[i] == 1 and a.most > 1), None)
    turned = [i for i in strided if across and across.strides[i] == 1]
    lanes = _BLOCK_LANES if turned else min(lanes, max(4, 1 << (along.most - 1).bit_length()))

    def moved(views: Sequence[View], axis: _Axis, index: Int) -> list[View]:
        steps = zip(views, axis.strides, strict=True)
        return [view.shifted(index * stride) for view, stride in steps]

    def finish(views: Sequence[View], count: Int, ready: dict[int, Value]) -> None:
        values = [
            ready[i] if i in ready else views[i].load(along.strides[i], lanes, count)
            for i in range(first_source, len(views))
        ]
        for view, value in zip(views, compute(values, views[0].offset), strict=False):
            view.store(value, count)

    def block(views: Sequence[View], count: Int, rows: Int) -> None:
        assert across is not None
        vectors = {i: _transposed(views[i], along.strides[i], count, rows) for i in turned}
        for row in range(rows if isinstance(rows, int) else _BLOCK_ROWS - 1):
            for is_inside in f.cases(row < rows):
                if is_inside:
                    finish(moved(views, across, row), count, {i: vectors[i][row] for i in turned})

    def nest(views: Sequence[View], rest: Sequence[_Axis], count: Int, rows: Int) -> None:
        if not rest:
            return block(views, count, rows) if turned else finish(views, count, {})
        axis, *rest = rest
        size = lanes if axis is along else _BLOCK_ROWS if axis is across else 1
        steps = zip(f.range(axis.length), itertools.repeat(1))
        for start, length in steps if size == 1 else _blocks(f, axis.length, size):
            here = moved(views, axis, start)
            nest(here, rest, length if axis is along else count, length if axis is across else rows)

    nest(views, axes, 1, 1)
