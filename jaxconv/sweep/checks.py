"""The checks that a config can ask for. Each runs an implementation, and asks the judge."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection

import numpy as np

import jaxconv
from jaxconv.check import user_function
from jaxconv.check.judge import Judge
from jaxconv.check.problems import (
    Arrays,
    ConvProblem,
    GradientProblem,
    Keywords,
    NormProblem,
    Problem,
)
from jaxconv.check.problems.base import SumProblem
from jaxconv.check.report import ValidationReport
from jaxconv.check.verdict import Verdict
from jaxconv.dispatch import target
from jaxconv.oracle import rounding, winograd
from jaxconv.oracle.convolution import Convolution
from jaxconv.spec import formats
from jaxconv.spec.numerics import mode_of
from jaxconv.sweep import digests
from jaxconv.testing import oracle

_BATCH_NMSE = 1e-7


class Checks:
    """A problem on one pattern of data. Implementations share the data and the oracle's results.

    `transform` wraps each forward call, in `jax.jit` for example.
    """

    def __init__(
        self, problem: Problem, pattern: str, transform: Callable = lambda call: call
    ) -> None:
        if isinstance(problem, SumProblem) and problem.spec().numerics.precision:
            problem = problem.changed(precision=None)  # Or a GPU need not keep the roundings.
        self.problem, self.pattern, self.transform = problem, pattern, transform
        self.arrays = problem.make_arrays(pattern)
        self.judge = Judge(problem.with_arrays(self.arrays))
        self.gradient_judge = functools.cache(self._judge_of_gradient)

    def run(
        self, implementation: str, report: ValidationReport, skipped: Collection[str] = ()
    ) -> "Run":
        """Runs an implementation, and adds the problem's checks of it to the report."""
        run = Run(self, implementation, report)
        for check in self.problem.checks:
            if check not in skipped:
                getattr(run, f"check_{check}")(f"{self.pattern} {check}")
        return run

    @functools.cached_property
    def cotangent(self) -> np.ndarray:
        return self.judge.problem.make_cotangent(self.pattern, self.judge.chosen)

    @functools.cached_property
    def gradients(self) -> tuple[Arrays, Arrays | None]:
        """The oracle's gradients, and their bounds unless they must be equal."""
        return self.judge.expected_gradients(self.cotangent)

    def check_gradient(
        self, implementation: str, of: str, report: ValidationReport
    ) -> Verdict | None:
        """Adds the verdict on one gradient from a user's function, on data made for its sums."""
        judge = self.gradient_judge(of)
        output = judge.problem.function(implementation)(judge.problem.arrays)
        return judge.check_output(report, f"{self.pattern} gradients of {of}", output, False)

    def _judge_of_gradient(self, of: str) -> Judge:
        problem = GradientProblem.build(self.problem, of)
        problem = problem.with_arrays(self.arrays | problem.make_arrays(self.pattern))
        return Judge(problem, problem.sampled_rows(getattr(self.problem, "samples", None)))

    @functools.cached_property
    def input_digest(self) -> str:
        return digests.of(*self.arrays.values())

    def output_digest(self, rows: np.ndarray) -> str:
        is_sampled = isinstance(self.problem, ConvProblem) and self.problem.samples is not None
        return digests.of(rows if is_sampled else self.problem.rows.assemble(rows))

    def expected_digests(self) -> dict[str, str]:
        """Returns what a run's digests should be, from the oracle alone."""
        found = {
            "inputs": self.input_digest,
            "output": self.output_digest(self.judge.expectation(True).expected),
        }
        gradients = self.gradients[0] if "gradients" in self.problem.checks else {}
        return found | {f"gradient of {key}": digests.of(each) for key, each in gradients.items()}

    @functools.cached_property
    def im2col_report(self) -> ValidationReport:
        """The comparison of patch matrices, which are large and belong to no implementation."""
        assert isinstance(self.problem, ConvProblem)
        kernel, x = self.problem.spec().geometry.w_shape[:-2], self.arrays["x"]
        report = ValidationReport()
        for dtype in dict.fromkeys((x.dtype.name, "float16", "float32")):
            options: Keywords = self.problem.geometry_options | {"out_dtype": dtype}
            actual, expected = (op(x, kernel, **options) for op in (jaxconv.im2col, oracle.im2col))
            name = f"{self.pattern} im2col to {dtype}"
            report.check_bitwise(name, actual, expected, allow_all_zero=True)
        return report


class Run:
    """One implementation's output `y`, with a method for each check of it.

    Attributes:
      digests: Of the inputs, and of each result that was compared.
      verdicts: On each output that the checks have judged.
    """

    def __init__(self, checks: Checks, implementation: str, report: ValidationReport) -> None:
        self._checks, self._implementation, self._report = checks, implementation, report
        self._problem, self._arrays, self._judge = checks.problem, checks.arrays, checks.judge
        self._spec, self._is_builtin = (
            self._problem.spec(),
            not user_function.is_named(implementation),
        )
        self.y, self.digests = self._call(self._arrays), {"inputs": checks.input_digest}
        self.verdicts: list[Verdict | None] = []
        if self.y.shape == self._problem.output_type().shape:
            self.digests["output"] = checks.output_digest(self._rows(self.y))

    def _call(self, arrays: Arrays, **changes: object) -> np.ndarray:
        call = self._checks.transform(self._problem.function(self._implementation, **changes))
        return np.asarray(call(self._problem.prepared(arrays)))

    def _rows(self, output: np.ndarray) -> np.ndarray:
        return self._problem.rows.gather(output, self._judge.chosen)

    def _require_same_bits(self, name: str, actual: np.ndarray, expected: np.ndarray) -> None:
        self._report.check_bitwise(name, actual, expected, allow_all_zero=True)

    def _without_norm_and_activation(self) -> Problem:
        return self._judge.problem.changed(norm=False, activation="none", checks=["forward"])

    def check_forward(self, name: str) -> None:
        self.verdicts.append(self._judge.check_output(self._report, name, self.y, self._is_builtin))

    def check_gradients(self, name: str) -> None:
        implementation, problem = self._implementation, self._problem
        judged = [] if self._is_builtin else problem.gradient_names()
        for of in judged:
            self.verdicts.append(self._checks.check_gradient(implementation, of, self._report))
        if self._is_builtin or not user_function.takes_torch(implementation):
            self._check_one_vjp(name, judged)

    def _check_one_vjp(self, name: str, judged: list[str]) -> None:
        """Takes the digests of all the gradients, and compares those not yet judged."""
        cotangent = self._checks.cotangent
        gradients = self._problem.gradient_function(self._implementation)(self._arrays, cotangent)
        for key, actual in gradients.items():
            self.digests[f"gradient of {key}"] = digests.of(actual := np.asarray(actual))
            if key not in judged:
                expected, bounds = self._checks.gradients
                bound = bounds[key] if bounds else None
                self._judge.compare(self._report, f"{name} of {key}", actual, expected[key], bound)

    def check_repeat(self, name: str) -> None:
        for _ in range(2):
            self._require_same_bits(name, self._call(self._arrays), self.y)

    def check_fused(self, name: str) -> None:
        """Compares with the implementation's own unrounded result, finished in NumPy."""
        if isinstance(self._problem, NormProblem):
            wide = self._call(self._arrays, out_dtype=self._spec.epilogue_dtype)
            self._require_same_bits(name, self.y, rounding.store(wide, self._spec.out_dtype))
            return
        numerics, linear, y = self._spec.numerics, self._without_norm_and_activation(), self.y
        if self._spec.activation or self._spec.norm:
            y = self._call(linear.arrays, activation=None)
        is_library_call = self._implementation == "xla" and target.default_platform() != "cpu"
        if is_library_call and not numerics.has_one_sum:  # Each result type has its own kernel.
            Judge(linear).check_output(self._report, name, y)
            return
        bare = numerics.unrounded(formats.widened(numerics.accumulator))
        if not mode_of(numerics).rounds_once:  # If it does, `round_sum` is part of the sum.
            bare = dataclasses.replace(bare, round_sum=None)
        sums = self._call({key: self._arrays[key] for key in "xw"}, numerics=bare, activation=None)
        call = linear.oracle(self._judge.chosen)
        assert isinstance(call, Convolution)
        expected = call.result(rounding.round_to(self._rows(sums), numerics.round_sum))
        self._require_same_bits(name, self._rows(y), expected)

    def check_prenorm(self, name: str) -> None:
        result, prenorm = self._call(self._arrays, return_prenorm=True)
        self._judge.check_output(self._report, f"{name}, result", result)
        Judge(self._without_norm_and_activation()).check_output(self._report, name, prenorm)

    def check_whole(self, name: str) -> None:
        """Compares a stream's chunks with one call on all of it."""
        whole, implementation = self._call(self._arrays, chunks=None), self._implementation
        is_direct_on_cpu = implementation == "cpu" and not winograd.axis_counts(self._spec)
        if self._spec.numerics.has_one_sum or implementation == "pallas" or is_direct_on_cpu:
            self._require_same_bits(name, self.y, whole)
        else:
            self._judge.check_output(self._report, name, whole)

    def check_batch(self, name: str) -> None:
        """Compares each item of the batch with a call on that item alone."""
        numerics, y = self._spec.numerics, self.y
        if numerics.rounding == "stochastic":  # An item's random bits depend on its place.
            numerics = dataclasses.replace(numerics, rounding="nearest")
            y = self._call(self._arrays, numerics=numerics)
        for item in range(self._spec.geometry.batch):
            single = {
                key: array[item : item + 1]
                if key in ("x", "residual") and len(array) > 1
                else array
                for key, array in self._arrays.items()
            }
            alone = self._call(single, numerics=numerics)
            atol = None if self._spec.is_bitwise else self._batch_tolerance(rounding.widen(alone))
            self._judge.compare(
                self._report, f"{name} item {item}", y[item : item + 1], alone, atol
            )

    def _batch_tolerance(self, alone: np.ndarray) -> float:
        # Holding every element to this keeps the item's NMSE within the limit.
        atol, numerics = math.sqrt(_BATCH_NMSE * np.mean(alone**2)), self._spec.numerics
        steps = {numerics.round_sum, numerics.round_result, numerics.out_dtype}
        for name in steps - {None, "float32", "float64"}:
            # Another order of summation may cross a rounding boundary.
            ulp = 2.0 ** -min(rounding.format_limits(name)[0], 7)
            atol = max(atol, ulp * float(np.abs(alone).max()))
        return atol

    def check_im2col(self, _: str) -> None:
        self._report.errors += self._checks.im2col_report.errors
        self._report.checks += self._checks.im2col_report.checks
