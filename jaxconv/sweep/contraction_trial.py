"""The checks of a contraction."""

import functools

import numpy as np

from jaxconv.sweep.case import Arrays
from jaxconv.sweep.contraction_case import ContractionCase
from jaxconv.sweep.trial import Trial
from jaxconv.testing import bounds, rounding
from jaxconv.testing.contraction import Contraction


class ContractionTrial(Trial):
    case: ContractionCase

    @functools.cached_property
    def problem(self) -> Contraction:
        return Contraction.build(self.case.subscripts, **self.arrays, **self.case.options)

    def _has_exact_epilogue(self, backward: bool) -> bool:
        numerics, options = self.spec.numerics, self.case.options
        # Another alpha lengthens the backward terms, and a complex product may hold an FMA.
        scales = options["alpha"] != 1 or options["beta"] not in (0, 1)
        is_complex = numerics.accumulator.startswith("complex")
        return numerics.is_portable or not (scales and (backward or is_complex))

    def _result(self) -> np.ndarray:
        return self.problem.result()

    def _bound(self) -> np.ndarray:
        return bounds.contraction_bound(self.problem)

    def _expect_gradients(self) -> tuple[np.ndarray, Arrays, Arrays | None]:
        terms = max(self.spec.sum.producing(name).terms for name in "xw")
        cotangent = self._cotangent(self.spec.out_shape, terms)
        wide, exact = rounding.widen(cotangent), self._is_exact(terms, backward=True)
        tolerances = None if exact else bounds.contraction_gradient_bounds(self.problem, wide)
        return cotangent, self.problem.gradients(wide), tolerances
