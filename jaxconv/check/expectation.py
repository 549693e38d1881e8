"""`Expectation`: what a right output of one problem looks like, and the tests of an output.

docs/verdicts.md states the tests, and how often they fail a right output.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from jaxconv.check import elements
from jaxconv.check.problems import Problem
from jaxconv.oracle import bounds, epilogues, likely, sum_errors
from jaxconv.oracle.likely import Method, Spread
from jaxconv.oracle.norm import NormCall
from jaxconv.oracle.propagation import Bounded, ulp
from jaxconv.oracle.rounding import round_to, widen

type Progress = Callable[[list[np.ndarray]], Iterable[np.ndarray]]
type TestName = Literal["bits", "equality", "tolerance", "bound", "element", "whole", "fault"]
type Range = tuple[np.ndarray, np.ndarray]

ELEMENT_DEVIATIONS = 8
# The whole output's test counts the elements past the first number of deviations. Each is given
# with the chance that a normal error is past it.
_COUNTED = ((2, 0.0455), (3, 0.0027))
_LOG_FALSE_ALARM = math.log(1e-9)
_MOST_COUNTED_FOR_EACH = 4  # With fewer outliers than this, the whole output's test says more.
_TRUNCATION_MARGIN, _STANDARD_ERRORS, _UNSEEN_ROUNDINGS = 1.25, 4, 10


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The first test that an output failed, if any, and the elements that failed it.

    Attributes:
      truncation: The share of a truncating adder's error that had to be allowed for.
      most_wrong: How many elements a right output could have had in `wrong`, on average.
    """

    failed_test: TestName | None
    wrong: np.ndarray
    truncation: float = 0.0
    most_wrong: float = 0.0


class Expectation:
    """The oracle's work on some rows of a problem with its arrays. Each part is done once.

    `is_builtin` says that an output is jaxconv's own. It is then also held to what other kernels
    may do in another way: the bits of a NaN, the random bits of stochastic rounding, and each
    rounding of the epilogue. Only the NumPy oracle computes what to expect of it, and the problem's
    declarations about a kernel do not apply.
    """

    def __init__(
        self,
        problem: Problem,
        chosen: np.ndarray,
        is_builtin: bool,
        progress: Progress = iter,
        *,
        uses_tolerance: bool = True,
    ) -> None:
        self.problem, self.chosen, self.is_builtin = problem, chosen, is_builtin
        self.numerics, self._progress = problem.spec().numerics, progress
        self.method = Method() if is_builtin else problem.method
        is_stated = (problem.rtol, problem.atol) != (None, None)
        self.has_tolerance = is_stated and uses_tolerance and not is_builtin
        self._range = functools.lru_cache(maxsize=3)(self._stated_range)

    @functools.cached_property
    def _parts(self) -> list[np.ndarray]:
        return self.problem.in_parts(self.chosen)

    @functools.cached_property
    def oracles(self) -> list[Any]:
        return self.problem.oracles(self._parts)

    def by_parts(self, compute: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
        """Calls `compute` on each part's oracle and rows of the arrays. Joins what it returns."""
        results, first = [], 0
        parts = self._progress(self._parts) if self._parts[1:] else self._parts
        for part, oracle in zip(parts, self.oracles, strict=True):
            results.append(compute(oracle, *(each[first : first + len(part)] for each in arrays)))
            first += len(part)
        return [np.concatenate(each) for each in zip(*results, strict=True)]

    @functools.cached_property
    def expected(self) -> np.ndarray:
        if self.numerics.is_portable and not self.is_builtin and self.problem.IS_COMPILED:
            return self.problem.exact_result(self.chosen)  # The oracle would be too slow.
        return self.by_parts(lambda oracle: [oracle.result()])[0]

    def result_from(self, sums: np.ndarray) -> np.ndarray:
        """Returns the output that these sums would give."""
        sums = round_to(round_to(sums, self.numerics.accumulator), self.numerics.round_sum)
        return self.by_parts(lambda oracle, own: [oracle.result(own)], sums)[0]

    @functools.cached_property
    def has_exact_sums(self) -> bool:
        """Whether every order of summation gives the same sums, on this data."""

        def magnitude() -> float:
            return self.by_parts(lambda oracle: [oracle.terms().magnitude()])[0].max(initial=0)

        return self.method.keeps_exact_sums and self.problem.has_exact_sums(
            with_epilogue=not self.is_builtin, magnitude=magnitude
        )

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether there is only one right output, apart from the sign of zero."""
        if self.has_tolerance or self.problem.is_bitwise:
            return not self.has_tolerance
        if self.numerics.rounding == "stochastic" and not self.is_builtin:
            return False
        return self.problem.has_bitwise_epilogue and self.has_exact_sums

    @functools.cached_property
    def bound(self) -> np.ndarray:
        """How far each element may be from the expected one, at worst or by a tolerance."""
        if self.has_tolerance:
            sizes = np.nan_to_num(np.abs(widen(self.expected)), posinf=0)
            return (self.problem.atol or 0) + (self.problem.rtol or 0) * sizes
        if self.is_exact:
            return np.zeros((len(self.chosen), self.problem.rows.columns))
        return self._worst_case(self.method)

    def _worst_case(self, method: Method) -> np.ndarray:
        forward = functools.partial(bounds.forward, has_exact_sums=self.has_exact_sums)
        return self.by_parts(lambda oracle: [forward(oracle, method)])[0]

    @functools.cached_property
    def _sums_and_spread(self) -> list[np.ndarray]:
        def of_part(oracle: epilogues.Oracle) -> list[np.ndarray]:
            if isinstance(oracle, NormCall):
                sums = oracle.x
            elif self.numerics.has_one_sum:
                sums = oracle.rounded_sums
            elif self.has_exact_sums:
                sums = oracle.terms().total()
            else:
                sums, spread = sum_errors.spread(oracle, self.method)
                return [sums, *spread]
            return [sums, *np.zeros((2, *sums.shape))]

        return self.by_parts(of_part)

    @property
    def sums(self) -> np.ndarray:
        """The true sums, or a norm's input."""
        return self._sums_and_spread[0]

    def deviation(self, truncation: float) -> np.ndarray:
        """Returns each sum's standard deviation, with this share of a truncating adder's error."""
        spread = Spread(*self._sums_and_spread[1:])
        return np.hypot(spread.rounding, _TRUNCATION_MARGIN * truncation * spread.truncation)

    def _stated_range(self, deviations: float, truncation: float) -> Range:
        error = deviations * self.deviation(truncation)
        low, high = self.by_parts(epilogues.stored_range, self.sums, error)
        return low, high

    def element_range(self, truncation: float) -> Range:
        """Returns the least and the greatest value that passes the test of each element."""
        if self.is_exact:
            return widen(self.expected), widen(self.expected)
        return self._range(ELEMENT_DEVIATIONS, truncation)

    @np.errstate(all="ignore")
    def compare(self, actual: np.ndarray) -> Comparison:
        """Tests rows of an output."""
        if self.problem.is_bitwise and not self.has_tolerance:
            wrong = elements.by_bits(actual, self.expected)[0]
            if not self.is_builtin:
                wrong &= ~(np.isnan(widen(actual)) & np.isnan(widen(self.expected)))
            return Comparison("bits" if wrong.any() else None, wrong)
        differs = self._beyond(actual, np.zeros(()))
        if not differs.any():
            return Comparison(None, differs)
        if self.is_exact:
            return Comparison("equality", differs)
        beyond_bound = self._beyond(actual, self.bound)
        if self.has_tolerance:
            return Comparison("tolerance" if beyond_bound.any() else None, beyond_bound)
        if beyond_bound.any() and not self.is_builtin and epilogues.addends(self.oracles[0]):
            from_bias = dataclasses.replace(self.method, starts_from_bias=True)
            beyond_bound = self._beyond(actual, self._worst_case(from_bias))
        values = widen(actual) * np.where(differs, 1, np.nan)  # NaN is outside no range.
        found = self._compare_likely(values, 0.0)
        if found.failed_test and (truncation := self._truncation_shown(actual)):
            found = self._compare_likely(values, truncation)
        # The proof is the stronger claim, but it may reject only the tip of what is wrong.
        if beyond_bound.any() and 2 * beyond_bound.sum() >= found.wrong.sum():
            return Comparison("bound", beyond_bound, found.truncation)
        return dataclasses.replace(found, wrong=found.wrong | beyond_bound)

    def _beyond(self, actual: np.ndarray, bound: np.ndarray) -> np.ndarray:
        return elements.by_tolerance(actual, self.expected, np.zeros(()), bound, nonfinite=True)[0]

    def _compare_likely(self, actual: np.ndarray, truncation: float) -> Comparison:
        inner = self._range(_COUNTED[0][0], truncation)
        if not (counted := is_outside(actual, inner)).any():
            return Comparison(None, counted, truncation)
        outer = self.element_range(truncation)
        wrong = is_outside(actual, outer)
        if wrong.any() and _MOST_COUNTED_FOR_EACH * wrong.sum() >= counted.sum():
            return Comparison("element", wrong, truncation)
        # An element can be counted only if an error that large changes how it rounds.
        ranges = inner, self._range(_COUNTED[1][0], truncation), outer
        chance = np.zeros(actual.shape)
        for (_, past), narrow, wide in reversed([*zip(_COUNTED, ranges, ranges[1:], strict=False)]):
            chance[(narrow[0] != wide[0]) | (narrow[1] != wide[1])] = past
        # Equal sums, as from constant data, have equal errors and so count once.
        distinct = np.unique(self.sums + 1j * self.deviation(0), return_index=True)[1]
        if _is_too_many(counted.flat[distinct].sum(), chance.flat[distinct].sum()):
            return Comparison("whole", counted, truncation, chance.sum())
        return Comparison("element" if wrong.any() else None, wrong, truncation)

    @functools.cached_property
    def truncation_shrinkage(self) -> float:
        """The share of its value that a sum loses, on average, if every addition truncates."""
        is_exact = self.numerics.has_one_sum or self.has_exact_sums or self.problem.sums_integers
        if is_exact or self.method.unit:
            return 0.0
        return likely.MEAN_TRUNCATION * self.problem.terms * ulp(self.numerics.accumulator) / 2

    def _truncation_shown(self, actual: np.ndarray) -> float:
        """Returns an upper confidence limit for the share of that shrinkage in the output."""
        if not self.deviation(1).any() or self.problem.sums_integers:
            return 0.0
        if "y" in self.problem.quantized:  # Its steps hide the shrinkage.
            return 1.0

        def change(oracle: epilogues.Oracle, sums: np.ndarray) -> list[np.ndarray]:
            wide, step = oracle.spec.epilogue_dtype, 2.0**-10
            whole, shrunk = (
                epilogues.before_store(oracle, Bounded(sums * k, np.zeros(sums.shape), wide)).value
                for k in (1, 1 - step)
            )
            return [(shrunk - whole) / step]

        slope, numerics = self.by_parts(change, self.sums)[0], self.numerics
        errors = widen(actual) - widen(self.expected)
        # Each error is weighted by one over its variance, which rounding to a step raises.
        step = ulp(numerics.round_result or numerics.out_dtype) * np.abs(widen(self.expected))
        step += ulp(numerics.round_sum) * np.abs(slope) if numerics.round_sum else 0
        is_used = np.isfinite(errors) & np.isfinite(slope) & (slope != 0)
        if not is_used.any():
            return 1.0
        full, errors, step = (
            slope[is_used] * self.truncation_shrinkage,
            errors[is_used],
            step[is_used],
        )
        size = np.abs(full) + np.median(np.abs(full))
        weights = full.conj() / size / (size + step)
        evidence = (weights * errors).real
        # A small shrinkage changes few roundings, and by chance it may change none.
        unseen = _UNSEEN_ROUNDINGS * (np.abs(weights) * step).max()
        upper = abs(evidence.sum()) + _STANDARD_ERRORS * np.linalg.norm(evidence) + unseen
        return float(np.fmin(upper / (weights * full).real.sum(), 1))


def _is_too_many(count: int, mean: float) -> bool:
    """Returns whether independent events with this mean count are unlikely to be so many."""
    mean = max(mean, 1e-3)
    # Chernoff's bound on the logarithm of that chance.
    return count > mean and count * (1 - math.log(count / mean)) - mean < _LOG_FALSE_ALARM


def is_outside(values: np.ndarray, limits: Range) -> np.ndarray:
    """Returns where a value, or a part of a complex one, is outside its range."""
    outside = (values.real < limits[0].real) | (values.real > limits[1].real)
    if np.iscomplexobj(values):
        outside |= (values.imag < limits[0].imag) | (values.imag > limits[1].imag)
    return outside
