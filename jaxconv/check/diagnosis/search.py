"""Finds the fault that explains an output, if one does. docs/verdicts.md has the rules."""

import functools
import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.check import elements
from jaxconv.check.diagnosis import (
    accumulators,
    epilogue_faults,
    formula_faults,
    layout_faults,
    moved_tiles,
    rounding_faults,
    scale_faults,
    split_sums,
    tensor_cores,
    term_faults,
    unwritten,
)
from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.diagnosis.implied_sums import ImpliedSums
from jaxconv.check.expectation import Comparison, Expectation, is_outside
from jaxconv.oracle.rounding import widen
from jaxconv.spec import formats

_NEARER = 8
_MOST_FROM_ROUNDING = 0.2  # As a mean relative error.
# How many elements must side with a fault of rounding, or with any other, to rule out chance.
_ROUNDING_EVIDENCE, _OTHER_EVIDENCE = 8, 3
# Every hypothesis is tried on a few products, and the best on all, or on many if it is simulated.
_SCREENED_PRODUCTS, _SIMULATED_PRODUCTS = 2**20, 2**24
# How much of a truncating adder's error is allowed beside a fault: none, an H100's, a V100's, all.
_TRUNCATIONS = (0, 1 / 16, 1 / 4, 1)


@np.errstate(all="ignore")
def diagnose(stated: Expectation, output: np.ndarray, found: Comparison) -> list[Cause]:
    """Returns no cause, one, or one and a fault of rounding."""
    problem = stated.problem
    may_be_unwritten = found.failed_test and not scale_faults.is_all_zero_point(problem, output)
    if may_be_unwritten and (cause := unwritten.find(stated, output, found.wrong)):
        return [cause]
    if not problem.has_scales and (cause := tensor_cores.other_order(stated, output)):
        return [cause]
    if problem.sums_products and (stated.numerics.is_portable or problem.is_bitwise):
        accumulator = formats.widened(stated.numerics.accumulator)
        changes = {"accumulate": "fast", "accumulator": accumulator, "order": None}
        fast = problem.changed(**changes, patterns=["normal"], checks=["forward"])
        stated = Expectation(fast, stated.chosen, is_builtin=False)
    elif stated.has_tolerance:
        stated = Expectation(problem, stated.chosen, is_builtin=False, uses_tolerance=False)
    return _Search(stated, output, found).causes()


class _Search:
    """Tries faults against one output. `as_stated` is the right result's mean misfit."""

    def __init__(self, stated: Expectation, output: np.ndarray, found: Comparison) -> None:
        self.stated, self.problem, self.chosen = stated, stated.problem, stated.chosen
        self.output, self.found = output, found
        self.actual = self.problem.rows.gather(output, self.chosen)
        sizes = np.abs(widen(stated.expected))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        self.typical = float(np.median(sizes)) if sizes.size else 1.0
        self.stated_misfit = self.misfit(self.actual, stated.expected)
        # Truncation may have hidden some of a fault's errors, or else caused the smaller ones.
        self.suspects = [found.wrong & (self.stated_misfit > 0)]
        if found.truncation:
            untruncated = is_outside(widen(self.actual), stated.element_range(0)) | found.wrong
            self.suspects.insert(0, untruncated if untruncated.any() else self.stated_misfit > 0)
        self.wrong = self.suspects[-1] if found.failed_test else self.suspects[0]
        if not found.failed_test and found.truncation:
            # A fault must also do better than the shrinking that a truncating adder would cause.
            shrunk = stated.result_from(stated.sums * self._best_scale())
            self.stated_misfit = min(
                self.stated_misfit, self.misfit(self.actual, shrunk), key=np.mean
            )
        self.as_stated = self.stated_misfit.mean()

    def _best_scale(self) -> float:
        expected = widen(self.stated.expected)
        slope = expected - widen(self.stated.result_from(self.stated.sums / 2))
        errors = widen(self.actual) - expected
        return 1 + np.nansum(errors * slope.conj()).real / np.nansum(np.abs(slope) ** 2) / 2

    def causes(self) -> list[Cause]:
        may_be_rounding = self.found.failed_test and 0 < self.as_stated < _MOST_FROM_ROUNDING
        may_be_rounding = may_be_rounding and not self.problem.has_scales
        if may_be_rounding and (cause := tensor_cores.fp8_accumulation(self.stated, self.actual)):
            return [cause]
        # A wrong formula would have failed a test, unless only the epilogue is a little off.
        formulas = formula_faults.of_epilogue(self.problem)
        if self.found.failed_test:
            layer = formula_faults.of_layer(self.problem, self.output)
            formulas = itertools.chain(formulas, scale_faults.hypotheses(self.problem), layer)
        if cause := self.best_fit(near := self.nearest(formulas), _OTHER_EVIDENCE):
            return [cause]
        if cause := self._indexing_fault():
            return [cause]
        if self.found.failed_test and self.as_stated > _MOST_FROM_ROUNDING / 16:
            layouts = self.nearest(layout_faults.hypotheses(self.problem, self.output))
            if cause := self.best_fit(layouts, _OTHER_EVIDENCE):
                return [cause]
            near = [*near[:1], *layouts[:1]]
        limits = self.stated.element_range(self.found.truncation)
        if self.found.failed_test and (
            cause := moved_tiles.find(self.stated, self.actual, self.wrong, limits)
        ):
            return [cause]
        for each in near[:2] if self.problem.sums_products else ():
            other = Expectation(each.problem, self.chosen, is_builtin=False)
            output = self._output_under(each)
            rest = _Search(other, output, other.compare(self._actual(each, self.chosen)))
            if _NEARER * rest.as_stated <= self.as_stated and (cause := rest.rounding_fault()):
                return [each.cause, cause]
        return [cause] if (cause := self.rounding_fault()) else []

    @functools.cached_property
    def _implied(self) -> list[ImpliedSums]:
        """A sample of each set of suspects that is much smaller than the one before."""
        first, *others = self.suspects if self.problem.sums_products else [self.wrong & False]
        sets = [first, *(each for each in others if 2 * each.sum() < first.sum())]
        samples = (ImpliedSums.build(self.stated, self.actual, each) for each in sets if each.any())
        return [each for each in samples if each]

    def _indexing_fault(self) -> Cause | None:
        for sample in self._implied:
            for truncation in _TRUNCATIONS if self.stated.deviation(1).any() else (0,):
                low, high = sample.with_rounding(truncation)
                if not ((low > 0) | (high < 0)).any():
                    break
                for find in (epilogue_faults.of_bias, epilogue_faults.of_scale, term_faults.find):
                    if cause := find(sample, low, high):
                        return cause
        return None

    def rounding_fault(self) -> Cause | None:
        problem, accumulator = self.problem, self.stated.numerics.accumulator
        if not (problem.sums_products and accumulator in formats.FORMATS) or problem.has_scales:
            return None
        if not 0 < self.as_stated < _MOST_FROM_ROUNDING:
            return None
        near = self.nearest(rounding_faults.hypotheses(problem))
        if cause := self.best_fit(near, _ROUNDING_EVIDENCE):
            return cause
        splits = split_sums.likeliest(self._implied[0]) if self._implied else []
        if cause := self.best_fit(splits, _ROUNDING_EVIDENCE):
            return cause
        near = self.nearest(accumulators.hypotheses(problem, self.as_stated))
        if cause := self.best_fit(near, _ROUNDING_EVIDENCE):
            return cause
        places = self._sample(_SIMULATED_PRODUCTS // 2)
        return accumulators.in_any_order(problem, self.actual[places], self.chosen[places])

    def _output_under(self, hypothesis: Hypothesis) -> np.ndarray:
        return self.output if hypothesis.output is None else hypothesis.output

    def _actual(self, hypothesis: Hypothesis, chosen: np.ndarray) -> np.ndarray:
        return self.problem.rows.gather(self._output_under(hypothesis), chosen)

    def misfit(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Returns a relative error from 0 to 1 for each element."""
        differs, error = elements.by_tolerance(actual, predicted, *np.zeros(2), nonfinite=True)
        share = error / (np.abs(widen(actual)) + self.typical)
        return np.where(differs, np.where(share < 1, share, 1), 0)

    def _sample(self, products: int, most: int | None = None) -> np.ndarray:
        """Returns places in `chosen`, half of them of wrong rows if there are that many."""
        columns, source = self.problem.rows.columns, np.random.default_rng(0)
        count = products // (columns * max(self.problem.terms, 1))
        count = max(min(count, -(-(most or products) // columns)), 2, 32 // columns)
        wrong = source.permutation(np.flatnonzero(self.wrong.any(axis=1)))[: count // 2]
        return np.union1d(wrong, source.permutation(len(self.chosen))[: count - len(wrong)])

    def nearest(self, hypotheses: Iterator[Hypothesis]) -> list[Hypothesis]:
        """Returns the best few of those that are nearer than the right result, on a sample."""
        places = self._sample(_SCREENED_PRODUCTS, 1024)
        chosen, as_stated = self.chosen[places], self.stated_misfit[places].mean()

        def score(each: Hypothesis) -> tuple[float, Hypothesis]:
            predicted = each.predicted(chosen)
            actual = each.where_known(self._actual(each, chosen), predicted)
            return self.misfit(actual, predicted).mean(), each

        best = heapq.nsmallest(8, map(score, hypotheses if as_stated else ()), lambda p: p[0])
        return [each for misfit, each in best if 2 * misfit <= as_stated]

    def best_fit(self, hypotheses: list[Hypothesis], evidence: int) -> Cause | None:
        """Returns the cause of the nearest that fits, or of the first, if it is simulated."""
        fits = []
        for each in hypotheses:
            if (misfit := self._misfit_under(each, evidence)) is not None:
                fits.append((misfit, each.cause))
                if each.simulate or not misfit:
                    break
        return min(fits, key=lambda pair: pair[0])[1] if fits else None

    def _misfit_under(self, hypothesis: Hypothesis, evidence: int) -> float | None:
        """Returns the mean square misfit, if the hypothesis explains the output."""
        places = self._sample(_SIMULATED_PRODUCTS) if hypothesis.simulate else slice(None)
        chosen, as_stated = self.chosen[places], self.stated_misfit[places]
        other = Expectation(hypothesis.problem, chosen, is_builtin=False, uses_tolerance=False)
        predicted = hypothesis.simulate(chosen) if hypothesis.simulate else other.expected
        actual = hypothesis.where_known(self._actual(hypothesis, chosen), predicted)
        misfit = self.misfit(actual, predicted)
        is_explained = (_NEARER * misfit < as_stated) & (actual == actual)
        if _NEARER * misfit.mean() > as_stated.mean() or is_explained.sum() < evidence:
            return None
        is_right = hypothesis.simulate or other.compare(actual).failed_test is None
        return np.square(misfit).mean() if is_right else None
