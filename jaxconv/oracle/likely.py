"""How large the error of a right sum is likely to be. docs/verdicts.md derives the model.

Each addition errs by up to one ULP of its partial sum. Errors of either sign add up as a random
walk. Those of a truncating adder all point toward zero, and so add up in full.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxconv.oracle.propagation import ulp
from jaxconv.oracle.rounding import least_normal
from jaxconv.oracle.terms import Block, Terms
from jaxconv.spec.accumulate.tensor_cores import Unit

# What a truncation loses on average, relative to the value, in units of the ULP of 1.
MEAN_TRUNCATION = 0.36
_SHARE_THAT_CARRY = 0.25  # A generous share of the additions that reach a higher exponent.
_PARTS = 8  # Runs of terms, and SIMD lanes, whose sums are computed.
_SUMS_SEARCHED_FOR_REPEATS = 16


@dataclasses.dataclass(frozen=True)
class Method:
    """What a kernel's author says that it does, besides adding products in the accumulator.

    Attributes:
      workspace: The format of split-K partial sums, or of Winograd or FFT transforms.
      atomic_adds: How many additions to each output are made in that format.
      starts_from_bias: Whether the worst case must cover that too. The likely error always does.
      unit: The tensor core that adds the products.
    """

    workspace: str | None = None
    atomic_adds: int = 0
    fft: bool = False
    starts_from_bias: bool = False
    unit: Unit | None = None

    @property
    def keeps_exact_sums(self) -> bool:
        """Whether a sum that float32 would add without rounding is still exact."""
        is_wide = self.unit is None or self.unit.result_bits == 23
        return is_wide and dataclasses.replace(self, unit=None) == Method()


class Moments(NamedTuple):
    """For each sum: its value, the sum of its terms' squares, and its partial sums' mean square."""

    total: np.ndarray
    squares: np.ndarray
    partial: np.ndarray
    repeats: float  # How many terms share one value, and so one rounding error.


class Spread(NamedTuple):
    """The standard deviation of each sum's error, and its RMS error if every addition truncates."""

    rounding: np.ndarray
    truncation: np.ndarray


@np.errstate(all="ignore")
def moments(terms: Terms) -> Moments:
    """Returns the moments, with partial sums as large as any usual order of the terms gives."""
    runs, lanes = (np.zeros((_PARTS, *terms.shape), terms.dtype) for _ in range(2))
    total, squares, largest = np.zeros(terms.shape, terms.dtype), *np.zeros((2, *terms.shape))
    searched = np.linspace(0, terms.places.size - 1, _SUMS_SEARCHED_FOR_REPEATS).astype(int)
    products = [np.zeros((len(searched), 0))]
    for block in terms.blocks():
        rows, left, right, _ = block
        in_runs = _partial_sums(block, interleaved=False)
        runs[: len(in_runs), rows] += in_runs
        if left.shape[-1] > _PARTS:
            lanes[:, rows] += _partial_sums(block, interleaved=True)
        total[rows] += in_runs.sum(axis=0)
        np.maximum(largest, np.abs(total), out=largest)
        left, right = (size(each) ** 2 for size, each in zip(terms.sizes, block[1:3], strict=True))
        squares[rows] += (left.swapaxes(0, 1) @ right).swapaxes(0, 1)
        products.append(terms.products_in(block, searched).real)
    largest = np.maximum(largest, np.abs(runs.cumsum(axis=0)).max(axis=0)) ** 2
    while len(lanes) > 1:
        largest = np.maximum(largest, (np.abs(lanes) ** 2).mean(axis=0))
        lanes = np.add(*np.split(lanes, 2))
    # In a random order, the partial sums are a straight line plus a Brownian bridge.
    partial = np.maximum(np.abs(total) ** 2 / 3 + squares / 6, largest / 3)
    repeats = max(map(_repeats, np.hstack(products)))
    return Moments(terms.wanted(total), terms.wanted(squares), terms.wanted(partial), repeats)


def _partial_sums(block: Block, *, interleaved: bool) -> np.ndarray:
    """Returns the sums of consecutive or interleaved parts of the terms, on a new first axis."""
    left, right = block.left, block.right
    count = left.shape[-1]
    step = max(-(-count // _PARTS), 1)
    parts = (
        [np.s_[first::_PARTS] for first in range(_PARTS)]
        if interleaved
        else [np.s_[first : first + step] for first in range(0, count, step)]
    )
    left = left.swapaxes(0, 1)
    sums = [
        np.ascontiguousarray(left[..., part]) @ np.ascontiguousarray(right[:, part])
        for part in parts
    ]
    return np.stack(sums).swapaxes(1, 2)


def _repeats(products: np.ndarray) -> float:
    """Returns the factor by which equal terms raise the variance. Opposite terms' errors cancel."""
    products = products[np.isfinite(products) & (products != 0)]
    which = np.unique(np.abs(products), return_inverse=True)[1]
    return max((np.bincount(which, np.sign(products)) ** 2).sum() / max(len(products), 1), 1.0)


def of_additions(sums: Moments, count: int, accumulator: str) -> Spread:
    """Returns the spread of sums of `count` terms, and of the rounding of each product."""
    unit = ulp(accumulator) * (2 if accumulator.startswith("complex") else 1)
    variance = sums.repeats * (count * sums.partial / 3 + sums.squares / 12)
    return Spread(unit * np.sqrt(variance), unit * MEAN_TRUNCATION * count * np.sqrt(sums.partial))


def blocks_of(terms: Terms, unit: Unit) -> int:
    """Returns the most additions that a tensor core makes, if each tap starts a new block."""
    taps = terms.taps if terms.count % terms.taps == 0 else 1
    return taps * math.ceil(terms.count / taps / unit.block)


@np.errstate(all="ignore")
def of_unit(sums: Moments, terms: Terms, unit: Unit) -> np.ndarray:
    """Returns the RMS error of a tensor core's sums."""
    blocks, size = blocks_of(terms, unit), np.sqrt(sums.partial)
    step, last_bit = 2.0**-unit.kept_bits * size, 2.0**-unit.result_bits * size
    if unit.accumulator != "float32":
        last_bit = np.maximum(last_bit, ulp(unit.accumulator) * least_normal(unit.accumulator))
    variance = sums.repeats * (terms.count * step**2 + blocks * last_bit**2) / 3
    # Each term is cut toward zero, so only the excess of one sign makes the errors add up.
    excess = np.abs(terms.total((np.sign, np.sign)))
    drift = MEAN_TRUNCATION * excess * step
    if unit.rounding == "toward_zero":
        # Where the terms have no more bits than the result, few sums have any bits to lose.
        share = 1 if unit.result_bits < unit.kept_bits else _SHARE_THAT_CARRY
        drift += MEAN_TRUNCATION * share * blocks * last_bit
    else:  # A large sum stops growing when a block is under half a ULP.
        stalled = min(blocks * 2.0**-unit.result_bits, 1) ** 3
        drift += stalled * excess / max(terms.count, 1) * np.abs(sums.total)
    return np.hypot(np.sqrt(variance), drift)


def of_workspace(sums: Moments, workspace: str, roundings: int) -> np.ndarray:
    """Returns the standard deviation from storing partial sums, and from rounding running ones."""
    return ulp(workspace) * np.sqrt((sums.squares + (3 + roundings) * sums.partial) / 12)


def transformed(sums: Moments, squares: np.ndarray) -> Moments:
    """Returns the moments of the sums inside a transform, given its terms' squares."""
    coherence = np.divide(sums.partial, sums.squares, np.ones_like(squares), where=sums.squares > 0)
    squares = np.maximum(squares, sums.squares)
    return Moments(sums.total, squares, squares * np.maximum(coherence, 0.5), sums.repeats)


def fft_squares(terms: Terms, largest_input: float) -> np.ndarray:
    """Returns the squares for an FFT, which spreads every input's error over every output."""
    squares = np.zeros(terms.shape)
    for block in terms.blocks():
        squares += (np.abs(block.right) ** 2).sum(axis=1)
    return terms.wanted(squares) * largest_input**2


def fft_roundings(length: int) -> int:
    """Returns how often three transforms of signals of this length round each value."""
    return 3 * math.ceil(math.log2(2 * length))
