"""Terms that a sum lacks or has twice: a tail, a tap, or any other run of them."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from jaxconv.check.diagnosis import implied_sums
from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.diagnosis.implied_sums import ImpliedSums

_TILES = (1, 8, 16, 32, 64, 128)
_SPLITS = (*range(2, 33), 48, 64, 128, 256)
_MOST_FITS = 256
_GRID = 128  # Any run between two of this many places is tried.
# Where several fit, the first is named.
_KINDS = ("empty sum", "dropped tap", "dropped tail", "dropped block", "repeated block")


@dataclasses.dataclass(frozen=True)
class _Run:
    """Terms `start` to `stop` of `count`, in an order that goes by "tap" or by "channel"."""

    order: str
    start: int
    stop: int
    sign: int
    count: int
    taps: int

    @property
    def _is_one_tap(self) -> bool:
        channels = self.count // self.taps
        is_whole = (self.start % channels, self.stop - self.start) == (0, channels)
        return self.taps > 1 and self.order == "tap" and is_whole

    @property
    def kind(self) -> str:
        if self.sign > 0:
            return "repeated block"
        if self.stop - self.start == self.count:
            return "empty sum"
        if self._is_one_tap:
            return "dropped tap"
        return "dropped tail" if self.stop == self.count else "dropped block"

    def __str__(self) -> str:
        length, channels = self.stop - self.start, self.count // self.taps
        if length == self.count:
            which = "every term"
        elif self._is_one_tap:
            which = f"tap {self.start // channels} of {self.taps}, counted row-major from 0"
        elif self.order == "channel" and not (self.start % self.taps or length % self.taps):
            span = _span("channel", self.start // self.taps, self.stop // self.taps)
            which = f"{span} of {channels:,}"
        else:
            which = f"{_span('term', self.start, self.stop)} of {self.count:,}"
            if self.kind == "dropped tail":
                which = f"the last {length:,} of {self.count:,} terms"
            if 1 < self.taps < self.count:
                which += f", counted by {self.order} first"
        return f"the wrong sums {'count twice' if self.sign > 0 else 'lack'} {which}"


def _span(noun: str, start: int, stop: int) -> str:
    return f"{noun} {start:,}" if stop - start == 1 else f"{noun}s {start:,} to {stop - 1:,}"


@functools.lru_cache(maxsize=2)
def splits(count: int, inner: int) -> list[np.ndarray]:
    """Returns the ends of the parts, for each usual way to split a sum between workers."""
    found = {}
    for tile in dict.fromkeys((*_TILES, inner)):
        tiles = -(-count // tile)
        for parts in (
            each for each in dict.fromkeys((*_SPLITS, count // inner)) if 1 < each <= 256
        ):
            part, (even, extra) = np.arange(parts + 1), divmod(tiles, parts)
            longer_first, longer_last = even * part + np.minimum(part, extra), even * part
            longer_last[-1] = tiles
            for ends in (
                -(-tiles // parts) * part,
                tiles * part // parts,
                longer_first,
                longer_last,
            ):
                ends = np.minimum(ends * tile, count)
                ends = ends[np.diff(ends, prepend=-1) > 0]
                found[ends.tobytes()] = ends
    for size in 2 ** np.arange(max(count.bit_length() - 8, 0), count.bit_length()):
        found[(ends := np.append(np.arange(0, count, size), count)).tobytes()] = ends
    return [ends for ends in found.values() if len(ends) > 2]


@functools.lru_cache(maxsize=2)
def _runs(count: int, inner: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and stops of the runs to try. The terms come `inner` at a time."""
    places, sizes = np.arange(count + 1), 2 ** np.arange(count.bit_length())
    ends = [np.append(places[:-1:size], count) for size in (*sizes, *(inner * sizes), 3 * inner)]
    ends += [
        np.append(np.add.outer(places[:-1:inner], places[:inner:size]), count)
        for size in sizes[1:]
        if size < inner
    ]
    pairs = [(each[:-1], each[1:]) for each in (*ends, *splits(count, inner))]
    pairs += [(places[:-1], np.full(count, count)), (np.zeros(count, int), places[1:])]
    for step in (1, inner):
        grid = places[:: step << ((count // step - 1) // _GRID).bit_length()]
        first, second = np.triu_indices(len(grid), 1)
        pairs.append((grid[first], grid[second]))
    starts, stops = map(np.concatenate, zip(*pairs, strict=True))
    return starts, stops


def _fitting(sample: ImpliedSums, low: np.ndarray, high: np.ndarray) -> Iterator[tuple[_Run, int]]:
    """Yields some runs that fit every element, each with the number that were tried."""
    count, taps = sample.products.shape[1], sample.taps
    for order, running in sample.running_sums.items():
        every_run = _runs(count, count // taps if order == "tap" else taps)
        for sign in (-1, 1):
            starts, stops = every_run
            for element in np.argsort((high - low) / np.maximum(low, -high).clip(1e-300)):
                change = sign * (running[element, stops] - running[element, starts])
                fits = (change >= low[element]) & (change <= high[element])
                starts, stops = starts[fits], stops[fits]
            # Zero terms let many runs fit. The tails, and then the others in order, are enough.
            kept = np.argsort(stops < count, kind="stable")[:_MOST_FITS]
            for start, stop in sorted({*zip(starts[kept], stops[kept], strict=True)}):
                yield _Run(order, int(start), int(stop), sign, count, taps), 4 * len(every_run[0])


def find(sample: ImpliedSums, low: np.ndarray, high: np.ndarray) -> Cause | None:
    """Returns the cause if the same run of terms explains every element, and chance does not."""
    if not sample.smallest_term:
        return None
    # Short values can fit only to within the smallest term.
    coarser = np.maximum(sample.smallest_term - (high - low), 0) / 2
    believed = []
    for run, tried in _fitting(sample, low, high):
        spread = sample.term_spread * (run.stop - run.start) ** 0.5
        bits = implied_sums.evidence(low - coarser, high + coarser, spread) @ sample.independence
        if implied_sums.is_believable(bits, tried):
            running = sample.running_sums[run.order]
            change = run.sign * (running[:, run.stop] - running[:, run.start])
            misfit = np.square((change - (low + high) / 2) / (high - low)).sum()
            believed.append((_KINDS.index(run.kind), round(misfit, 6), run.stop - run.start, run))
    if not believed:
        return None
    run = min(believed, key=lambda each: each[:3])[-1]
    return Cause(run.kind, str(run), is_local=True)
