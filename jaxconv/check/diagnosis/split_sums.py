"""Split-K sums whose parts pass through a half-precision workspace."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxconv.check.diagnosis import implied_sums, term_faults
from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.diagnosis.implied_sums import ImpliedSums
from jaxconv.check.diagnosis.rounding_faults import finish, products_of
from jaxconv.oracle.rounding import round_to
from jaxconv.spec import formats

# A partial sum near a tie may round the other way in the kernel, whose own sums are not exact.
_MOST_MISSES = 0.15
_LONGEST_STEP = 64  # Adding parts this short in half precision is a half-precision accumulator.


type _Split = Callable[[dict[str, np.ndarray]], np.ndarray]  # From running sums to (sum, part).


def _runs(order: str, ends: np.ndarray, running: dict[str, np.ndarray]) -> np.ndarray:
    return np.diff(running[order][:, ends])


def _interleaved(
    order: str, ends: np.ndarray, parts: int, running: dict[str, np.ndarray]
) -> np.ndarray:
    tiles = _runs(order, ends, running)
    return np.stack([tiles[:, first::parts].sum(axis=1) for first in range(parts)], axis=1)


def _splits(sample: ImpliedSums) -> Iterator[_Split]:
    """Yields each usual split: into runs of terms, or into interleaved tiles of them."""
    count, taps = sample.products.shape[1], sample.taps
    for order in sample.running_sums:
        for ends in term_faults.splits(count, count // taps if order == "tap" else taps):
            yield functools.partial(_runs, order, ends)
        for tile, parts in itertools.product((16, 32, 64), (2, 3, 4, 8, 16)):
            if parts < len(ends := np.append(np.arange(0, count, tile), count)) - 1:
                yield functools.partial(_interleaved, order, ends, parts)


def _total(parts: np.ndarray, dtype: str, is_atomic: bool) -> np.ndarray:
    stored = parts.astype(dtype)
    return stored.cumsum(axis=1)[:, -1].astype(float) if is_atomic else stored.astype(float).sum(1)


def likeliest(sample: ImpliedSums) -> list[Hypothesis]:
    """Returns the split that fits the most of the sample, unless chance could fit as many."""
    (low, high), fits, tried = sample.with_rounding(0), [], 0
    for split in _splits(sample):
        parts = split(sample.running_sums)
        may_be_atomic = sample.products.shape[1] > _LONGEST_STEP * parts.shape[1]
        for dtype, is_atomic in itertools.product(formats.HALF_DTYPES, {False, may_be_atomic}):
            change, tried = _total(parts, dtype, is_atomic) - parts.sum(axis=1), tried + 1
            misses = int((~((change >= low) & (change <= high))).sum())
            if misses <= _MOST_MISSES * len(change):
                fits.append((misses, change, split, parts.shape[1], dtype, is_atomic))
    if not fits:
        return []
    misses, change, split, count, dtype, is_atomic = min(fits, key=lambda each: each[0])
    # The chance that a change fits an element is the share of all the changes that would.
    fitting = (change >= low[:, None]) & (change <= high[:, None])
    bits = -np.log2(fitting.mean(axis=1)[fitting.diagonal() & ((low > 0) | (high < 0))]).sum()
    # Which elements miss is one more thing that was chosen to fit.
    if not implied_sums.is_believable(bits, tried * math.comb(len(change), misses)):
        return []
    problem = sample.stated.problem

    def simulate(chosen: np.ndarray) -> np.ndarray:
        products = products_of(problem, chosen)
        running = implied_sums.running_sums(products.reshape(-1, *products.shape[2:]))
        sums = _total(split(running), dtype, is_atomic).reshape(products.shape[:2])
        return finish(problem, round_to(sums, problem.spec().numerics.round_sum), chosen)

    how, keys = ("added", " and atomic_adds") if is_atomic else ("stored", "")
    detail = (
        f"{count} partial sums are {how} in {dtype}. If that is meant, set workspace_dtype{keys}"
    )
    return [Hypothesis(Cause("narrow split-K sums", detail), problem, simulate)]
