"""The checks of a convolution."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

import jaxconv
from jaxconv.spec import formats
from jaxconv.sweep.case import Arrays
from jaxconv.sweep.conv_case import ConvCase
from jaxconv.sweep.trial import Trial
from jaxconv.testing import bounds, data, oracle, rounding, winograd
from jaxconv.testing.convolution import Problem
from jaxconv.testing.report import ValidationReport

_BATCH_NMSE = 1e-7


class ConvTrial(Trial):
    case: ConvCase

    @functools.cached_property
    def problem(self) -> Problem:
        case, positions = self.case, None
        if case.samples is not None:
            extents = self.spec.geometry.y_shape[:-1]
            positions = data.sample_positions(extents, case.samples, data.stream(case.seed, 2))
        arguments = {"bias": None} | case.arguments(self.arrays)
        return oracle.problem_of(**arguments, positions=positions, op=case.OP, key=case.key)

    def _is_exact(self, terms: int, *, backward: bool) -> bool:
        return not winograd.axis_counts(self.spec) and super()._is_exact(terms, backward=backward)

    def _has_exact_epilogue(self, backward: bool) -> bool:
        activation = self.spec.activation
        # A slope would leave the terms of a fast backward sum too long to add exactly.
        leaky = ["leaky_relu"] * (self.spec.numerics.is_portable or not backward)
        return not self.spec.norm and (activation is None or activation.name in ("relu", *leaky))

    def _compared(self, y: np.ndarray) -> np.ndarray:
        is_sampled = self.problem.sampled and y.shape == self.spec.out_shape
        return self.problem.gather(y) if is_sampled else y

    def _result(self) -> np.ndarray:
        return self.problem.as_output(self.problem.result())

    def _bound(self) -> np.ndarray:
        return self.problem.as_output(bounds.forward_bound(self.problem))

    def _expect_gradients(self) -> tuple[np.ndarray, Arrays, Arrays | None]:
        problem, geometry = self.problem, self.spec.geometry
        positions, channels = len(problem.positions), geometry.out_channels
        rows = self._cotangent((positions, channels), positions)
        wide = rounding.widen(rows)
        exact = self._is_exact(max(positions, geometry.taps * channels), backward=True)
        tolerances = None if exact else bounds.gradient_bounds(problem, wide)
        return problem.scatter(rows), problem.gradients(wide), tolerances

    def _check_fused(
        self, name: str, implementation: str, y: np.ndarray, report: ValidationReport
    ) -> None:
        """The implementation's own bare sums, then steps 4, 5, 7 and 8 one by one in NumPy."""
        numerics = self.spec.numerics
        if self.spec.activation or self.spec.norm:
            y = self._without_step_six(implementation)
        bare = numerics.unrounded(formats.widened(numerics.accumulator))
        if numerics.accumulate != "exact":  # There, step 4 is the sum's own rounding.
            bare = dataclasses.replace(bare, round_sum=None)
        operands = {key: self.arrays[key] for key in ("x", "w")}
        sums = self._call(implementation, operands, numerics=bare, activation=None)
        problem = self.problem.without_step_six()
        expected = problem.result(rounding.round_to(problem.gather(sums), numerics.round_sum))
        report.check_bitwise(name, problem.gather(y), expected, allow_all_zero=True)

    def _without_step_six(self, implementation: str) -> np.ndarray:
        arrays = {key: array for key, array in self.arrays.items() if key != "gamma"}
        return self._call(implementation, arrays, activation=None)

    def _check_prenorm(
        self, name: str, implementation: str, y: np.ndarray, report: ValidationReport
    ) -> None:
        result, prenorm = self._call(implementation, self.arrays, return_prenorm=True)
        self._compare(f"{name}, result", self._compared(result), *self._expected, report)
        problem = self.problem.without_step_six()
        bound = bounds.forward_bound(problem)
        self._compare(name, problem.gather(prenorm), problem.result(), bound, report)

    def _check_whole(
        self, name: str, implementation: str, y: np.ndarray, report: ValidationReport
    ) -> None:
        """A stream's chunks against one call on all of it."""
        whole = self._call(implementation, self.arrays, chunks=None)
        is_direct_on_cpu = implementation == "cpu" and not winograd.axis_counts(self.spec)
        if self.spec.numerics.has_one_sum or implementation == "pallas" or is_direct_on_cpu:
            report.check_bitwise(name, y, whole, allow_all_zero=True)
        else:
            self._compare(name, self._compared(whole), *self._expected, report)

    def _check_batch(
        self, name: str, implementation: str, y: np.ndarray, report: ValidationReport
    ) -> None:
        numerics = self.spec.numerics
        if numerics.rounding == "stochastic":  # An item's random bits depend on its place.
            numerics = dataclasses.replace(numerics, rounding="nearest")
            y = self._call(implementation, self.arrays, numerics=numerics)
        for item in range(self.case.batch):
            single = {
                key: array[item : item + 1] if key in ("x", "residual") else array
                for key, array in self.arrays.items()
            }
            alone = self._call(implementation, single, numerics=numerics)
            atol = None if self.spec.is_bitwise else self._batch_tolerance(rounding.widen(alone))
            self._compare(f"{name} item {item}", y[item : item + 1], alone, atol, report)

    def _batch_tolerance(self, alone: np.ndarray) -> float:
        # Holding every element to this keeps the item's NMSE within the limit.
        atol = math.sqrt(_BATCH_NMSE * np.mean(alone**2))
        numerics = self.spec.numerics
        steps = {numerics.round_sum, numerics.round_result, numerics.out_dtype}
        for name in steps - {None, "float32", "float64"}:
            # Another order of summation may cross a rounding boundary.
            ulp = 2.0 ** -min(rounding.format_limits(name)[0], 7)
            atol = max(atol, ulp * float(np.abs(alone).max()))
        return atol

    def _check_im2col(self, _: str, __: str, ___: Any, report: ValidationReport) -> None:
        report.errors += self._im2col_report.errors
        report.checks += self._im2col_report.checks

    @functools.cached_property
    def _im2col_report(self) -> ValidationReport:
        """Patch matrices are large, and the same for every implementation."""
        kernel, x, report = self.spec.geometry.w_shape[:-2], self.arrays["x"], ValidationReport()
        for dtype in dict.fromkeys((x.dtype.name, "float16", "float32")):
            options: Any = self.case.geometry_options | {"out_dtype": dtype}
            actual, expected = (op(x, kernel, **options) for op in (jaxconv.im2col, oracle.im2col))
            name = f"{self.pattern} im2col to {dtype}"
            report.check_bitwise(name, actual, expected, allow_all_zero=True)
        return report
