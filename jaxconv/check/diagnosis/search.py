"""Finds the fault that explains an output, if one does.

A fault is claimed only if every element is within the error bound of what that fault would give,
and the output is far nearer to that than to the right result. The second test finds faults of
rounding that the bound allows, and keeps noise from being blamed on a fault that changes little.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.check import elements
from jaxconv.check.diagnosis import (
    accumulators,
    formula_faults,
    layout_faults,
    rounding_faults,
    tails,
)
from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.problems import Problem, SumProblem
from jaxconv.oracle import bounds, rounding
from jaxconv.spec import formats

_NEARER = 8
_MOST_FROM_ROUNDING = 0.2  # As a mean relative error.
# How many elements must side with a fault of rounding, or with any other, to rule out chance.
_ROUNDING_EVIDENCE, _OTHER_EVIDENCE = 8, 3
# Every hypothesis is tried on a few products, and the best on all, or on many if it is simulated.
_SCREENED_PRODUCTS, _SIMULATED_PRODUCTS = 2**20, 2**25


def diagnose(
    problem: Problem,
    output: np.ndarray,
    chosen: np.ndarray,
    expected: np.ndarray,
    wrong: np.ndarray,
) -> list[Cause]:
    """Returns no cause, one, or one and a fault of rounding. `expected` holds the chosen rows."""
    if wrong.any() and (cause := tails.unwritten(problem, output, chosen, wrong)):
        return [cause]
    if not isinstance(problem, SumProblem):
        return []
    accumulator = formats.widened(problem.spec().numerics.accumulator)
    problem = problem.changed(
        accumulate="fast", accumulator=accumulator, patterns=["normal"], checks=["forward"]
    )
    search = _Search(problem, output, chosen, expected, wrong)
    # A long sum's bound may be too loose to reject anything.
    if wrong.any() or search.as_stated > _MOST_FROM_ROUNDING / 16:
        others = formula_faults.hypotheses(problem), layout_faults.hypotheses(problem, output)
        near = search.nearest(itertools.chain(*others))
        if cause := search.first_fit(near, _OTHER_EVIDENCE):
            return [cause]
        for each in near[:1]:
            predicted, none_wrong = each.predicted(chosen), np.zeros_like(wrong)
            rest = _Search(each.problem, search.output_under(each), chosen, predicted, none_wrong)
            if _NEARER * rest.as_stated <= search.as_stated and (cause := rest.rounding_fault()):
                return [each.cause, cause]
    return [cause] if (cause := search.rounding_fault()) else []


class _Search:
    """Scores hypotheses against one output. `as_stated` is the right result's mean misfit."""

    def __init__(
        self,
        problem: Problem,
        output: np.ndarray,
        chosen: np.ndarray,
        expected: np.ndarray,
        wrong: np.ndarray,
    ) -> None:
        self.problem, self.output, self.chosen, self.wrong = problem, output, chosen, wrong
        sizes = np.abs(rounding.widen(expected))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        self.typical = float(np.median(sizes)) if sizes.size else 1.0
        self.stated_misfit = self.misfit(problem.rows.gather(output, chosen), expected)
        self.as_stated = self.stated_misfit.mean()

    def output_under(self, hypothesis: Hypothesis) -> np.ndarray:
        return self.output if hypothesis.output is None else hypothesis.output

    def _actual(self, hypothesis: Hypothesis, chosen: np.ndarray) -> np.ndarray:
        return self.problem.rows.gather(self.output_under(hypothesis), chosen)

    @np.errstate(all="ignore")
    def misfit(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Returns a relative error from 0 to 1 for each element."""
        differs, error = elements.by_tolerance(actual, predicted, *np.zeros(2), nonfinite=True)
        share = error / (np.abs(rounding.widen(actual)) + self.typical)
        return np.where(differs, np.where(share < 1, share, 1), 0)

    def _sample(self, products: int, most: int | None = None) -> np.ndarray:
        """Returns places in `chosen`, half of them of wrong rows if there are that many."""
        columns, source = self.problem.rows.columns, np.random.default_rng(0)
        count = products // (columns * max(self.problem.terms, 1))
        count = max(min(count, -(-(most or products) // columns)), 2)
        wrong = source.permutation(np.flatnonzero(self.wrong.any(axis=1)))[: count // 2]
        return np.union1d(wrong, source.permutation(len(self.chosen))[: count - len(wrong)])

    def rounding_fault(self) -> Cause | None:
        problem, accumulator = self.problem, self.problem.spec().numerics.accumulator
        if accumulator not in formats.FORMATS:
            return None
        ordinary_noise = 16 * 2.0 ** -formats.FORMATS[accumulator].fraction_bits
        if not ordinary_noise < self.as_stated < _MOST_FROM_ROUNDING:
            return None
        for faults in (rounding_faults, accumulators):
            near = self.nearest(faults.hypotheses(problem))
            if cause := self.first_fit(near, _ROUNDING_EVIDENCE):
                return cause
        chosen = self.chosen[self._sample(_SIMULATED_PRODUCTS)]
        return accumulators.in_any_order(problem, problem.rows.gather(self.output, chosen), chosen)

    def nearest(self, hypotheses: Iterator[Hypothesis]) -> list[Hypothesis]:
        """Returns the best few of those that are nearer than the right result, on a sample."""
        places = self._sample(_SCREENED_PRODUCTS, 1024)
        chosen, as_stated = self.chosen[places], self.stated_misfit[places].mean()
        scored = [
            (self.misfit(self._actual(each, chosen), each.predicted(chosen)).mean(), each)
            for each in (hypotheses if as_stated else ())
        ]
        scored.sort(key=lambda pair: pair[0])
        return [each for misfit, each in scored[:8] if 2 * misfit <= as_stated]

    def first_fit(self, hypotheses: list[Hypothesis], evidence: int) -> Cause | None:
        return next((each.cause for each in hypotheses if self._fits(each, evidence)), None)

    @np.errstate(all="ignore")
    def _fits(self, hypothesis: Hypothesis, evidence: int) -> bool:
        places = self._sample(_SIMULATED_PRODUCTS) if hypothesis.simulate else slice(None)
        chosen, other, as_stated = (
            self.chosen[places],
            hypothesis.problem,
            self.stated_misfit[places],
        )
        actual, predicted = self._actual(hypothesis, chosen), hypothesis.predicted(chosen)
        bound = np.concatenate([bounds.forward(other.oracle(p)) for p in other.in_parts(chosen)])
        outside, _ = elements.by_tolerance(actual, predicted, np.zeros(()), bound, nonfinite=True)
        misfit = self.misfit(actual, predicted)
        return bool(
            not outside.any()
            and _NEARER * misfit.mean() <= as_stated.mean()
            and (_NEARER * misfit < as_stated).sum() >= evidence
        )
