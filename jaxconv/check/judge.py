"""The one judge, by which `sweep`, `verify`, `search` and `tune` decide if a result is right."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.check.diagnosis import search
from jaxconv.check.expectation import Comparison, Expectation, Progress
from jaxconv.check.problems import Arrays, Problem
from jaxconv.check.report import ValidationReport
from jaxconv.check.verdict import Verdict
from jaxconv.oracle import bounds, propagation
from jaxconv.oracle.rounding import widen

_EPILOGUE_ULPS = 32  # For two kernels' norms and activations, apart from the norm's sum.


class Judge:
    """Judges results of one problem with its arrays. The oracle's work is done once for them all.

    Attributes:
      chosen: The rows of the output that are compared; by default the problem's `checked_rows`.
      expectation: Returns the `Expectation` for jaxconv's own results, or for another kernel's.
    """

    def __init__(
        self, problem: Problem, chosen: np.ndarray | None = None, progress: Progress = iter
    ) -> None:
        self.problem, self._progress = problem, progress
        self.chosen = problem.checked_rows() if chosen is None else chosen
        self.expectation = functools.cache(
            lambda is_builtin: Expectation(problem, self.chosen, is_builtin, progress)
        )

    @functools.cached_property
    def _with_tf32(self) -> list[Expectation]:
        """The expectations for each way to round to TF32, if the problem allows that."""
        problems = self.problem.with_tf32_operands() if self.problem.allows_tf32 else []
        return [Expectation(each, self.chosen, False, self._progress) for each in problems]

    def exact_result(self) -> np.ndarray:
        """Returns the rows from exact sums, which jaxconv computes if the oracle is too slow."""
        stated = self.expectation(False)
        if self.problem.IS_COMPILED and not (stated.numerics.is_portable or stated.has_exact_sums):
            return self.problem.exact_result(self.chosen)
        return stated.expected

    @np.errstate(all="ignore")
    def bound(self) -> np.ndarray:
        """Returns how far each element of another kernel's output may be from the exact result."""
        stated = self.expectation(False)
        widened = (
            each.bound + np.nan_to_num(np.abs(widen(each.expected) - widen(stated.expected)))
            for each in self._with_tf32
        )
        return functools.reduce(np.maximum, widened, stated.bound)

    @np.errstate(all="ignore")
    def verdict(self, output: np.ndarray, is_builtin: bool = False) -> Verdict:
        """Judges an output that has the right shape and type."""
        actual, stated = self.problem.rows.gather(output, self.chosen), self.expectation(is_builtin)
        found = stated.compare(actual)
        if not is_builtin and (found.failed_test or found.truncation):
            stated, found = _nearest(actual, stated, found, self._with_tf32)
        # An output that only truncation could excuse may have a fault that fits it far better.
        is_doubtful = found.failed_test or found.truncation
        causes = search.diagnose(stated, output, found) if is_doubtful else []
        return Verdict(stated, actual, found, causes)

    def check_output(
        self, report: ValidationReport, name: str, output: ArrayLike, is_builtin: bool = True
    ) -> Verdict | None:
        """Adds an output's verdict to a report, and returns it if the shape and type are right."""
        output, wanted = np.asarray(output), self.problem.output_type()
        if (output.shape, output.dtype) != (wanted.shape, wanted.dtype):
            report.check_bitwise(name, output, np.broadcast_to(wanted.dtype.type(0), wanted.shape))
            return None
        verdict = self.verdict(output, is_builtin)
        report.checks += 1
        if verdict.failed_test:
            report.errors.append(verdict.as_error(name))
        return verdict

    def expected_gradients(self, cotangent: np.ndarray) -> tuple[Arrays, Arrays | None]:
        """Returns all the oracle's gradients, and their bounds unless they must be equal."""
        rows = widen(self.problem.rows.gather(cotangent, self.chosen))
        oracles = self.expectation(True).oracles  # One may already have the forward sums.
        oracle: Any = self.problem.oracle(self.chosen) if oracles[1:] else oracles[0]
        is_exact = self.problem.is_bitwise or self.problem.has_exact_gradients(rows)
        return oracle.gradients(rows), None if is_exact else bounds.gradients(oracle, rows)

    def compare(
        self,
        report: ValidationReport,
        name: str,
        actual: ArrayLike,
        expected: ArrayLike,
        bound: ArrayLike | None,
    ) -> None:
        """Adds a comparison within a bound. None asks for the defined bits, or for equality."""
        # The oracle is independent, so zeros that it agrees with are right, and so is an overflow.
        if bound is None and self.problem.is_bitwise:
            report.check_bitwise(name, actual, expected, allow_all_zero=True)
        else:
            atol = 0 if bound is None else bound
            report.check(
                name, actual, expected, rtol=0, atol=atol, allow_all_zero=True, allow_nonfinite=True
            )


def _nearest(
    actual: np.ndarray, stated: Expectation, found: Comparison, others: list[Expectation]
) -> tuple[Expectation, Comparison]:
    """Returns the expectation that the output is nearest to, with its comparison."""

    def distance(each: Expectation) -> float:
        return np.nanmedian(np.abs(widen(actual) - widen(each.expected)))

    def rank(pair: tuple[Expectation, Comparison]) -> tuple[bool, float, int]:
        return bool(pair[1].failed_test), distance(pair[0]), pair[1].wrong.sum()

    pairs = [(stated, found), *((each, each.compare(actual)) for each in others)]
    return min(pairs, key=rank) if others else pairs[0]


def tolerances_on_exact_sums(problem: Problem) -> tuple[float, float]:
    """Returns rtol and atol between two right kernels whose sums are both exact."""
    spec = problem.spec()
    if not (spec.norm or spec.activation):
        return 0.0, 0.0
    atol = (_EPILOGUE_ULPS + (spec.norm.channels if spec.norm else 0)) * propagation.ulp("float32")
    return atol + propagation.ulp(spec.numerics.round_result or spec.numerics.out_dtype), atol
