"""Finding the fault that explains an output, if one does.

A fault is claimed only if every element is within the error bound of what that fault would give,
and the output is far nearer to that than to the right result. The second test finds faults of
rounding that the bound allows, and keeps noise from being blamed on a fault that changes little.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.spec import formats
from jaxconv.testing import elements, rounding
from jaxconv.verify import accumulators, formula_faults, layout_faults, rounding_faults, tails
from jaxconv.verify.hypothesis import Cause, Hypothesis
from jaxconv.verify.subject import Subject

_NEARER = 8
_MOST_FROM_ROUNDING = 0.2  # As a mean relative error.
# How many elements must side with a fault of rounding, or with any other, to rule out chance.
_ROUNDING_EVIDENCE, _OTHER_EVIDENCE = 8, 3
# Every hypothesis is tried on a few products, and the best on all, or on many if it is simulated.
_SCREENED_PRODUCTS, _SIMULATED_PRODUCTS = 2**20, 2**25


def diagnose(
    subject: Subject, picks: np.ndarray, expected: np.ndarray, wrong: np.ndarray
) -> list[Cause]:
    """No cause, one, or one with a fault of rounding too. The arrays are of the rows in `picks`."""
    if wrong.any() and (cause := tails.unwritten(subject, picks, wrong)):
        return [cause]
    accumulator = formats.widened(subject.numerics.accumulator)
    subject = subject.changed(accumulate="fast", accumulator=accumulator)
    search = _Search(subject, picks, expected, wrong)
    # A long sum's bound may be too loose to reject anything.
    if wrong.any() or search.as_stated > _MOST_FROM_ROUNDING / 16:
        others = (each.hypotheses(subject) for each in (formula_faults, layout_faults))
        near = search.nearest(itertools.chain(*others))
        if cause := search.first_fit(near, _OTHER_EVIDENCE):
            return [cause]
        for each in near[:1]:
            rest = _Search(each.subject, picks, each.predicted(picks), np.zeros_like(wrong))
            if _NEARER * rest.as_stated <= search.as_stated and (cause := rest.of_rounding()):
                return [each.cause, cause]
    return [cause] if (cause := search.of_rounding()) else []


class _Search:
    def __init__(
        self, subject: Subject, picks: np.ndarray, expected: np.ndarray, wrong: np.ndarray
    ) -> None:
        self.subject, self.picks, self.expected, self.wrong = subject, picks, expected, wrong
        sizes = np.abs(rounding.widen(expected))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        self.typical = float(np.median(sizes)) if sizes.size else 1.0
        self.as_stated = self.misfit(subject.actual(picks), expected).mean()

    @np.errstate(all="ignore")
    def misfit(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """For each element, a relative error from 0 to 1."""
        differs, error = elements.by_tolerance(actual, predicted, *np.zeros(2), nonfinite=True)
        share = error / (np.abs(rounding.widen(actual)) + self.typical)
        return np.where(differs, np.where(share < 1, share, 1), 0)

    def rows(self, products: int, most: int | None = None) -> np.ndarray:
        """Some of the rows, with half of them wrong if that many are."""
        subject, source = self.subject, np.random.default_rng(0)
        count = products // (subject.columns * max(subject.terms, 1))
        count = max(min(count, -(-(most or products) // subject.columns)), 2)
        wrong = source.permutation(np.flatnonzero(self.wrong.any(axis=1)))[: count // 2]
        return np.union1d(wrong, source.permutation(len(self.picks))[: count - len(wrong)])

    def of_rounding(self) -> Cause | None:
        subject, accumulator = self.subject, self.subject.numerics.accumulator
        if accumulator not in formats.FORMATS:
            return None
        ordinary_noise = 16 * 2.0 ** -formats.FORMATS[accumulator].fraction_bits
        if not ordinary_noise < self.as_stated < _MOST_FROM_ROUNDING:
            return None
        for faults in (rounding_faults, accumulators):
            if cause := self.first_fit(
                self.nearest(faults.hypotheses(subject)), _ROUNDING_EVIDENCE
            ):
                return cause
        return accumulators.by_signature(subject, self.picks[self.rows(_SIMULATED_PRODUCTS)])

    def nearest(self, hypotheses: Iterator[Hypothesis]) -> list[Hypothesis]:
        """The best few of those that are nearer than the right result, on a sample."""
        rows = self.rows(_SCREENED_PRODUCTS, 1024)
        picks = self.picks[rows]
        as_stated = self.misfit(self.subject.actual(picks), self.expected[rows]).mean()
        scored = [
            (self.misfit(each.subject.actual(picks), each.predicted(picks)).mean(), each)
            for each in (hypotheses if as_stated else ())
        ]
        scored.sort(key=lambda pair: pair[0])
        return [each for misfit, each in scored[:8] if 2 * misfit <= as_stated]

    def first_fit(self, hypotheses: list[Hypothesis], evidence: int) -> Cause | None:
        return next((each.cause for each in hypotheses if self._fits(each, evidence)), None)

    def _fits(self, hypothesis: Hypothesis, evidence: int) -> bool:
        rows = self.rows(_SIMULATED_PRODUCTS) if hypothesis.simulate else slice(None)
        picks, subject = self.picks[rows], hypothesis.subject
        actual, predicted = subject.actual(picks), hypothesis.predicted(picks)
        with np.errstate(all="ignore"):
            outside, _ = elements.by_tolerance(
                actual, predicted, np.zeros(()), subject.bound(picks), nonfinite=True
            )
        misfit = self.misfit(actual, predicted)
        as_stated = self.misfit(self.subject.actual(picks), self.expected[rows])
        return bool(
            not outside.any()
            and _NEARER * misfit.mean() <= as_stated.mean()
            and (_NEARER * misfit < as_stated).sum() >= evidence
        )
