"""The rules by which `sweep`, `verify` and `tune` decide whether a result is right.

1. Where the numerics contract fixes the bits, they must match.
2. Where the data makes every partial sum exact, the values must be equal.
3. Otherwise each element must be within its error bound.
4. An output within the bound still fails if a known fault fits it far better.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.check import elements
from jaxconv.check.diagnosis import search
from jaxconv.check.problems import Arrays, Problem
from jaxconv.check.report import ValidationReport
from jaxconv.check.verdict import Verdict
from jaxconv.oracle import bounds, propagation
from jaxconv.oracle.rounding import widen

type Progress = Callable[[list[np.ndarray]], Iterable[np.ndarray]]
_EPILOGUE_ULPS = 32  # For two kernels' norms and activations, apart from the norm's sum.


class Judge:
    """Judges results of one problem with its arrays. The oracle's work is done once for them all.

    `is_builtin` says that a result is jaxconv's own. It is then also held to what other kernels
    may do in another way: the bits of a NaN, the random bits of stochastic rounding, and each
    rounding of the epilogue. And only the NumPy oracle computes what to expect of it.

    Attributes:
      chosen: The rows of the output that are compared; by default the problem's `checked_rows`.
    """

    def __init__(
        self, problem: Problem, chosen: np.ndarray | None = None, progress: Progress = iter
    ) -> None:
        self.problem, self.spec = problem, problem.spec()
        self.chosen = problem.checked_rows() if chosen is None else chosen
        self._progress = progress
        self.is_exact = functools.cache(self._is_exact)

    @functools.cached_property
    def oracle(self) -> bounds.Oracle:
        return self.problem.oracle(self.chosen)

    def _by_parts(self, compute: Callable[[bounds.Oracle], np.ndarray]) -> np.ndarray:
        if len(parts := self.problem.in_parts(self.chosen)) == 1:
            return compute(self.oracle)
        return np.concatenate([compute(self.problem.oracle(p)) for p in self._progress(parts)])

    @functools.cached_property
    def expected(self) -> np.ndarray:
        """The oracle's rows."""
        return self._by_parts(lambda oracle: oracle.result())

    @functools.cached_property
    def exact_result(self) -> np.ndarray:
        """The rows from exact sums, which jaxconv computes if the oracle would be too slow."""
        return self.problem.exact_result(self.chosen)

    @functools.cached_property
    def _error_bound(self) -> np.ndarray:
        return self._by_parts(bounds.forward)

    def _is_exact(self, is_builtin: bool) -> bool:
        """Returns whether there is only one right output, apart from the sign of zero."""
        if self.spec.is_bitwise:
            return True
        if self.spec.numerics.rounding == "stochastic" and not is_builtin:
            return False
        return self.problem.has_exact_sums(with_epilogue=not is_builtin)

    def bound(self, is_builtin: bool = False) -> np.ndarray:
        """Returns how far each element may be from the expected one."""
        shape = len(self.chosen), self.problem.rows.columns
        return np.zeros(shape) if self.is_exact(is_builtin) else self._error_bound

    @np.errstate(all="ignore")
    def verdict(self, output: np.ndarray, is_builtin: bool = False) -> Verdict:
        """Judges an output that has the right shape and type."""
        may_compile = self.spec.numerics.is_portable and not is_builtin
        expected = self.exact_result if may_compile else self.expected
        actual, bound = self.problem.rows.gather(output, self.chosen), self.bound(is_builtin)
        if self.spec.is_bitwise:
            wrong = elements.by_bits(actual, expected)[0]
            if not is_builtin:
                wrong &= ~(np.isnan(widen(actual)) & np.isnan(widen(expected)))
        else:
            wrong = elements.by_tolerance(actual, expected, np.zeros(()), bound, nonfinite=True)[0]
        causes = []
        if wrong.any() or not self.is_exact(is_builtin):
            causes = search.diagnose(self.problem, output, self.chosen, expected, wrong)
        return Verdict(self.problem, self.chosen, actual, expected, bound, wrong, causes)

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
        if not verdict.is_right:
            report.errors.append(verdict.as_error(name))
        return verdict

    def expected_gradients(self, cotangent: np.ndarray) -> tuple[Arrays, Arrays | None]:
        """Returns the oracle's gradients, and their bounds unless they must be equal."""
        rows = widen(self.problem.rows.gather(cotangent, self.chosen))
        is_exact = self.spec.is_bitwise or self.problem.has_exact_gradients(rows)
        return self.oracle.gradients(rows), None if is_exact else bounds.gradients(
            self.oracle, rows
        )

    def compare(
        self,
        report: ValidationReport,
        name: str,
        actual: ArrayLike,
        expected: ArrayLike,
        bound: ArrayLike | None,
    ) -> None:
        """Adds a comparison by the first three rules. A bound of None asks for equality."""
        # The oracle is independent, so zeros that it agrees with are right, and so is an overflow.
        if bound is None and self.spec.is_bitwise:
            report.check_bitwise(name, actual, expected, allow_all_zero=True)
        else:
            atol = 0 if bound is None else bound
            report.check(
                name, actual, expected, rtol=0, atol=atol, allow_all_zero=True, allow_nonfinite=True
            )


def tolerances_on_exact_sums(problem: Problem) -> tuple[float, float]:
    """Returns rtol and atol between two right kernels whose sums are both exact."""
    spec = problem.spec()
    if not (spec.norm or spec.activation):
        return 0.0, 0.0
    atol = (_EPILOGUE_ULPS + (spec.norm.channels if spec.norm else 0)) * propagation.ulp("float32")
    return atol + propagation.ulp(spec.numerics.round_result or spec.numerics.out_dtype), atol
