"""`ImpliedSums`: how far the sums of some wrong elements must be from the true ones."""

import dataclasses
import functools
import math
from typing import Self

import numpy as np

from jaxconv.check.expectation import ELEMENT_DEVIATIONS, Expectation
from jaxconv.oracle import epilogues
from jaxconv.oracle.activations import activate, formula
from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.propagation import ACTIVATION_ULPS, ulp
from jaxconv.oracle.rounding import format_limits, widen
from jaxconv.oracle.terms import Terms
from jaxconv.spec.activation import Activation

# A fit is believed if, with all that was tried, chance gives one like it under once in 2**24 times.
_EVIDENCE_BITS = 24
_MOST_PRODUCTS, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 2**24, 16, 256
_MOST_COMPARED = 4096


@dataclasses.dataclass(frozen=True)
class ImpliedSums:
    """A sample of wrong elements. Each one's sum is too large by `low` to `high`.

    Attributes:
      places: Flat indices in the checked rows.
      addends: What the epilogue adds, as a change of the sum.
      alpha: What the epilogue multiplies the sum by.
    """

    stated: Expectation
    places: np.ndarray
    low: np.ndarray
    high: np.ndarray
    addends: np.ndarray
    alpha: float

    @classmethod
    def build(cls, stated: Expectation, actual: np.ndarray, wrong: np.ndarray) -> Self | None:
        """Undoes the epilogue, where that is possible."""
        oracle, numerics, y = stated.oracles[0], stated.numerics, widen(actual)
        if np.iscomplexobj(y) or getattr(oracle, "norm", None) or "y" in stated.problem.quantized:
            return None
        is_contraction = isinstance(oracle, Contraction)
        activation = getattr(oracle if is_contraction else oracle.spec, "activation", None)
        if activation and not formula(activation).follows_input:
            return None
        if activation and (wrong & (y < _least_value(activation))).any():
            return None  # No sum gives such a value, so the fault lies after the activation.
        # The activation rises wherever it is positive.
        is_usable = wrong & np.isfinite(y) & np.isfinite(stated.sums) & ((y > 0) | (not activation))
        if not (places := _sample(is_usable, y, stated.problem.terms)).size:
            return None

        def total_added(each: epilogues.Oracle) -> list[np.ndarray]:
            return [sum(epilogues.addends(each), np.zeros(epilogues.shape_of(each)))]

        y, addends = y.flat[places], stated.by_parts(total_added)[0].flat[places]
        alpha, wide = float(oracle.alpha) if is_contraction else 1.0, oracle.spec.epilogue_dtype
        reach = _half_step(y, numerics.round_result or numerics.out_dtype)
        reach *= 1 if numerics.rounding == "nearest" else 2
        reach += 2 * ACTIVATION_ULPS * _half_step(abs(y) + abs(addends), wide) * (wide != "int32")
        ends = [(_before(activation, y + s * reach, wide) - addends) / alpha for s in (-1, 1)]
        low, high = np.sort(ends, axis=0)
        if numerics.round_sum:
            low, high = (
                end + side * _half_step(end, numerics.round_sum)
                for end, side in ((low, -1), (high, 1))
            )
        sums = stated.sums.flat[places]
        return cls(stated, places, low - sums, high - sums, addends / alpha, alpha)

    @functools.cached_property
    def _terms(self) -> tuple[Terms, np.ndarray]:
        rows, columns = np.divmod(self.places, self.stated.problem.rows.columns)
        used, rows = np.unique(rows, return_inverse=True)
        terms = self.stated.problem.oracles([self.stated.chosen[used]])[0].terms()
        return terms, terms.products(rows * self.stated.problem.rows.columns + columns)

    @property
    def products(self) -> np.ndarray:
        """Each element's terms, as (element, term)."""
        return self._terms[1]

    @property
    def taps(self) -> int:
        taps = self._terms[0].taps
        return 1 if self.products.shape[1] % taps else taps

    @functools.cached_property
    def running_sums(self) -> dict[str, np.ndarray]:
        return running_sums(self.products.reshape(len(self.places), self.taps, -1))

    @functools.cached_property
    def _some_terms(self) -> np.ndarray:
        return self.products[:, :: -(-self.products.shape[1] // _MOST_COMPARED)]

    @functools.cached_property
    def term_spread(self) -> np.ndarray:
        """The spread of each element's terms, apart from zeros."""
        return np.array([spread_of(each[each != 0]) for each in self._some_terms])

    @functools.cached_property
    def smallest_term(self) -> float:
        sizes = np.abs(self._some_terms[self._some_terms != 0])
        return float(sizes.min()) if sizes.size else 0.0

    @functools.cached_property
    def independence(self) -> np.ndarray:
        """One over how many elements have terms like each one's, as neighbours in an image do."""
        signs = np.sign(self._some_terms - np.median(self._some_terms, axis=1, keepdims=True))
        signs /= np.linalg.norm(signs, axis=1, keepdims=True).clip(1)
        return 1 / np.square(signs @ signs.T).sum(axis=1).clip(1)

    def with_rounding(self, truncation: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns `low` and `high`, widened by the error of an otherwise right sum."""
        slack = ELEMENT_DEVIATIONS * self.stated.deviation(truncation).flat[self.places]
        return self.low - slack, self.high + slack


def running_sums(products: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the sums of the first 0, 1, ... of (sum, tap, channel), by "tap" or by "channel"."""
    orders = {"tap": products}
    if 1 not in products.shape[1:]:
        orders["channel"] = products.swapaxes(1, 2)
    return {
        name: np.cumulative_sum(terms.reshape(len(terms), -1), axis=1, include_initial=True)
        for name, terms in orders.items()
    }


def evidence(low: np.ndarray, high: np.ndarray, spread: np.ndarray | float) -> np.ndarray:
    """Returns how unlikely it is that a change with this spread lands in each range, in bits.

    A range that is wide beside its distance from zero fits too many small changes to count much.
    """
    spread = np.minimum(spread, np.maximum(low, -high))
    bits = np.log2(math.sqrt(2 * math.pi) * spread / (high - low))
    return np.where(bits > 0, bits, 0)


def is_believable(bits: float, tried: int) -> bool:
    return bits >= _EVIDENCE_BITS + math.log2(tried)


def spread_of(values: np.ndarray) -> float:
    """Returns a standard deviation that a few large values do not raise."""
    values = values[np.isfinite(values)]
    return float(np.diff(np.percentile(values, [16, 84]))[0] / 2) if values.size else 0.0


def _sample(is_usable: np.ndarray, y: np.ndarray, terms: int) -> np.ndarray:
    """Returns the smallest of these elements, which are rounded least, and as many others."""
    count = min(max(_MOST_PRODUCTS // terms, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    places = np.random.default_rng(0).permutation(np.flatnonzero(is_usable))
    smallest = places[np.argsort(np.abs(y.flat[places]), kind="stable")[: count // 2]]
    return np.concatenate([smallest, places[~np.isin(places, smallest)][: count - len(smallest)]])


def _half_step(values: np.ndarray, name: str) -> np.ndarray:
    if name == "int32":
        return np.full(values.shape, 0.5)
    exponents = np.where(values == 0, -np.inf, np.frexp(values)[1] - 1)
    return ulp(name) / 2 * 2.0 ** np.maximum(exponents, format_limits(name)[1])


def _least_value(activation: Activation) -> float:
    """Returns a value a little below any that the activation gives, even once rounded."""
    return 1.25 * activate(-np.geomspace(2.0**-4, 2.0**64, 512), activation, "float64").min()


def _before(activation: Activation | None, y: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the positive input that gives y, by bisection."""
    if activation is None or dtype == "int32":
        return y
    low, high = y, 2 * y + 1  # As `Formula.follows_input` promises.
    for _ in range(60):
        middle = (low + high) / 2
        is_above = activate(middle, activation, dtype) > y
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return low
