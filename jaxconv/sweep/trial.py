"""The checks of a sweep: one case on one pattern of data, for any implementation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxconv
from jaxconv.sweep.case import Case
from jaxconv.testing import bounds, data, oracle
from jaxconv.testing.report import ValidationReport

Arrays = dict[str, Any]
_BATCH_NMSE = 1e-7


def make_arrays(case: Case, pattern: str) -> dict[str, np.ndarray]:
    """Weights are scaled so that sums have about the size of the inputs."""
    rng = np.random.default_rng(case.seed)
    scales = {"w": 1 / math.sqrt(case.spec().geometry.terms)}
    return {
        name: data.make(pattern, shape.shape, shape.dtype.name, rng, scales.get(name, 1.0))
        for name, shape in case.shapes().items()
    }


def packed(case: Case, arrays: Arrays) -> Arrays:
    """The arrays as `conv` is to be given them."""
    if not case.packed:
        return arrays
    return arrays | {"w": jaxconv.pack_weights(arrays["w"], layout=case.layout)}


def convolution(case: Case, implementation: str, **changes: Any) -> Callable[[Arrays], jax.Array]:
    options = case.options | changes
    return lambda arrays: jaxconv.conv(**arrays, **options, implementation=implementation)


class Trial:
    """Holds the data and what the oracle makes of it, so that implementations share them."""

    def __init__(self, case: Case, pattern: str, transform: Callable = lambda call: call) -> None:
        """`transform` wraps each forward call, in `jax.jit` for example."""
        self.transform = transform
        self.case, self.pattern, self.spec = case, pattern, case.spec()
        self.arrays = make_arrays(case, pattern)
        self.rng = np.random.default_rng([case.seed, 1])
        positions = None
        if case.samples is not None:
            positions = data.sample_positions(
                self.spec.geometry.y_shape[:-1], case.samples, self.rng
            )
        self.problem = oracle.Problem.build(
            **{"bias": None} | self.arrays, positions=positions, **case.options
        )

    def run(self, implementation: str, report: ValidationReport) -> np.ndarray:
        """Adds the case's checks to `report`, and returns the output."""
        y = self._conv(implementation, self.arrays)
        for check in self.case.checks:
            getattr(self, f"_check_{check}")(f"{self.pattern} {check}", implementation, y, report)
        return y

    def _conv(self, implementation: str, arrays: Arrays, **changes: Any) -> np.ndarray:
        call = self.transform(convolution(self.case, implementation, **changes))
        return np.asarray(call(packed(self.case, arrays)))

    @property
    def is_exact(self) -> bool:
        """Whether every correct implementation gives the oracle's very output."""
        return self._is_exact(0, ("relu", "leaky_relu"))

    def _is_exact(self, terms: int, activations: tuple[str, ...]) -> bool:
        activation = self.spec.activation
        return (
            self.pattern in ("dyadic", "ones")
            and terms <= data.DYADIC_EXACT_TERMS
            and self.spec.geometry.terms <= data.DYADIC_EXACT_TERMS
            and (activation is None or activation.name in activations)
        )

    @functools.cached_property
    def _expected(self) -> tuple[np.ndarray, Any]:
        return self.problem.result(), 0 if self.is_exact else bounds.forward_bound(self.problem)

    @functools.cached_property
    def _expected_gradients(self) -> tuple[np.ndarray, Arrays, Arrays]:
        problem, geometry = self.problem, self.spec.geometry
        shape = (len(problem.positions), geometry.out_channels)
        # Scaled like the weights, so that the sums over positions do not overflow float16.
        rows = data.make(
            self.pattern, shape, self.spec.numerics.out_dtype, self.rng, shape[0] ** -0.5
        )
        expected = problem.gradients(rows.astype(np.float64))
        exact = self._is_exact(max(shape[0], geometry.taps * shape[1]), ("relu",))
        tolerances = {} if exact else bounds.gradient_bounds(problem, rows.astype(np.float64))
        return problem.scatter(rows), expected, tolerances

    def _compare(
        self, name: str, actual: Any, expected: np.ndarray, atol: Any, report: ValidationReport
    ) -> None:
        # The oracle is independent, so zeros that it agrees with are right, and so is an overflow.
        report.check(
            name, actual, expected, rtol=0, atol=atol, allow_all_zero=True, allow_nonfinite=True
        )

    def _check_forward(self, name: str, _: str, y: np.ndarray, report: ValidationReport) -> None:
        expected, tolerance = self._expected
        if self.problem.sampled and y.shape == self.spec.out_shape:
            y = self.problem.gather(y)
        elif not self.problem.sampled:  # Whole arrays, so that errors give the output's indices.
            expected = self.problem.as_output(expected)
            tolerance = self.problem.as_output(tolerance) if np.ndim(tolerance) else tolerance
        self._compare(name, y, expected, tolerance, report)

    def _check_gradients(self, name: str, kind: str, _: Any, report: ValidationReport) -> None:
        cotangent, expected, tolerances = self._expected_gradients
        function = convolution(self.case, kind)

        @jax.jit
        def gradients(arrays: Arrays, cotangent: jax.Array) -> Arrays:
            return jax.vjp(lambda arrays: function(packed(self.case, arrays)), arrays)[1](
                cotangent
            )[0]

        for key, actual in gradients(self.arrays, cotangent).items():
            self._compare(f"{name} of {key}", actual, expected[key], tolerances.get(key, 0), report)

    def _check_repeat(self, name: str, kind: str, y: np.ndarray, report: ValidationReport) -> None:
        for _ in range(2):
            report.check_bitwise(name, self._conv(kind, self.arrays), y, allow_all_zero=True)

    def _check_fused(self, name: str, kind: str, y: np.ndarray, report: ValidationReport) -> None:
        """The implementation's own bare sums, then steps 4, 5, 7 and 8 one by one in NumPy."""
        numerics, wide = self.spec.numerics, self.spec.epilogue_dtype
        if self.spec.activation is not None:
            y = self._conv(kind, self.arrays, activation=None)
        bare = dataclasses.replace(
            numerics, round_sum=None, round_result=None, out_dtype=numerics.accumulator
        )
        operands = {key: self.arrays[key] for key in ("x", "w")}
        sums = self._conv(kind, operands, numerics=bare, activation=None)
        value = oracle.round_to(self.problem.gather(sums), numerics.round_sum).astype(wide)
        for addend in self.problem.addends():
            value = value + addend.astype(wide)
        expected = oracle.store(oracle.round_to(value, numerics.round_result), numerics.out_dtype)
        report.check_bitwise(name, self.problem.gather(y), expected, allow_all_zero=True)

    def _check_batch(self, name: str, kind: str, y: np.ndarray, report: ValidationReport) -> None:
        for item in range(self.case.batch):
            single = {
                key: array[item : item + 1] if key in ("x", "residual") else array
                for key, array in self.arrays.items()
            }
            alone = self._conv(kind, single)
            # Holding every element to this keeps the item's NMSE within the limit.
            atol = math.sqrt(_BATCH_NMSE * np.mean(alone.astype(np.float64) ** 2))
            if self._rounds_to_half:  # Another order of summation may cross a rounding boundary.
                atol = max(atol, 2.0**-7 * float(np.abs(alone).max()))
            self._compare(f"{name} item {item}", y[item : item + 1], alone, atol, report)

    @property
    def _rounds_to_half(self) -> bool:
        numerics = self.spec.numerics
        steps = {numerics.round_sum, numerics.round_result, numerics.out_dtype}
        return not steps <= {None, "float32", "float64"}

    def _check_im2col(self, name: str, _: str, __: Any, report: ValidationReport) -> None:
        kernel, x = self.spec.geometry.w_shape[:-2], self.arrays["x"]
        for dtype in dict.fromkeys((x.dtype.name, "float16", "float32")):
            options: Any = self.case.geometry_options | {"out_dtype": dtype}
            actual, expected = (op(x, kernel, **options) for op in (jaxconv.im2col, oracle.im2col))
            report.check_bitwise(f"{name} to {dtype}", actual, expected, allow_all_zero=True)
