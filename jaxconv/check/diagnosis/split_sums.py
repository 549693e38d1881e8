"""Split-K sums whose parts pass through a half-precision workspace."""

import math
from collections.abc import Iterator

import numpy as np

from jaxconv.check.diagnosis import implied_sums, term_faults
from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.diagnosis.implied_sums import ImpliedSums
from jaxconv.spec import formats

# A partial sum near a tie may round the other way in the kernel, whose own sums are not exact.
_LEAST_FITTING = 0.85
_LONGEST_STEP = 64  # Adding parts this short in half precision is a half-precision accumulator.


def _partial_sums(sample: ImpliedSums) -> Iterator[np.ndarray]:
    """Yields (element, part) for each usual split: into runs, or into interleaved tiles."""
    count, taps = sample.products.shape[1], sample.taps
    for order, running in sample.running_sums.items():
        for ends in term_faults.splits(count, count // taps if order == "tap" else taps):
            yield np.diff(running[:, ends])
        for tile in (16, 32, 64):
            tiles = np.diff(running[:, np.append(np.arange(0, count, tile), count)])
            for parts in (each for each in (2, 3, 4, 8, 16) if each < tiles.shape[1]):
                yield np.stack([tiles[:, i::parts].sum(axis=1) for i in range(parts)], axis=1)


def find(sample: ImpliedSums, low: np.ndarray, high: np.ndarray) -> Cause | None:
    count, fits, tried = sample.products.shape[1], [], 0
    for parts in _partial_sums(sample):
        for dtype in formats.HALF_DTYPES:
            stored, tried = parts.astype(dtype), tried + 2
            totals = {"stored": stored.astype(float).sum(axis=1)}
            if count > _LONGEST_STEP * parts.shape[1]:
                totals["stored and added"] = stored.cumsum(axis=1)[:, -1].astype(float)
            for how, total in totals.items():
                change = total - parts.sum(axis=1)
                if (share := ((change >= low) & (change <= high)).mean()) >= _LEAST_FITTING:
                    fits.append(
                        (share, change, f"{parts.shape[1]} partial sums are {how} in {dtype}")
                    )
    if not fits:
        return None
    _, change, detail = max(fits, key=lambda each: each[0])
    bits = implied_sums.evidence(change, low, high, implied_sums.spread_of(change)).sum()
    # Choosing which elements may miss is one more thing that was tried.
    misses = int(((change < low) | (change > high)).sum())
    if not implied_sums.is_believable(bits, tried * math.comb(len(change), misses)):
        return None
    return Cause("narrow split-K sums", f"{detail}. If that is meant, set workspace_dtype")
