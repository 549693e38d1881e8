"""The checks of a norm."""

import functools

import numpy as np

from jaxconv.sweep.case import Arrays
from jaxconv.sweep.norm_case import NormCase
from jaxconv.sweep.trial import Trial
from jaxconv.testing import bounds, rounding
from jaxconv.testing.normalised import NormProblem
from jaxconv.testing.report import ValidationReport


class NormTrial(Trial):
    case: NormCase

    @functools.cached_property
    def problem(self) -> NormProblem:
        return NormProblem.build(**self.arrays, **self.case.options)

    def _has_exact_epilogue(self, backward: bool) -> bool:
        return False

    def _result(self) -> np.ndarray:
        return self.problem.result()

    def _bound(self) -> np.ndarray:
        return bounds.norm_bound(self.problem)

    def _expect_gradients(self) -> tuple[np.ndarray, Arrays, Arrays | None]:
        cotangent = self._cotangent(self.spec.out_shape, self.spec.rows)
        rows = self.problem.as_rows(cotangent)
        tolerances = bounds.norm_gradient_bounds(self.problem, rows)
        return cotangent, self.problem.gradients(rows), tolerances

    def _check_fused(
        self, name: str, implementation: str, y: np.ndarray, report: ValidationReport
    ) -> None:
        """The implementation's own unrounded result, then the store in NumPy."""
        wide = self._call(implementation, self.arrays, out_dtype=self.spec.epilogue_dtype)
        expected = rounding.store(wide, self.spec.out_dtype)
        report.check_bitwise(name, y, expected, allow_all_zero=True)
