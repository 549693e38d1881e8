"""How far a correct `accumulate="fast"` result can lie from the oracle's, for each element.

A sum of n terms in any order is within gamma(n) * sum(|terms|) of the true one, where gamma(n) is
(1 + ulp)**n - 1: a whole ULP for each step, since tensor cores truncate. Two values that differ by
d still differ by at most d plus one ULP after both are rounded.
"""

import math
from typing import Any

import numpy as np

from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics
from jaxconv.testing import oracle
from jaxconv.testing.contraction import Contraction
from jaxconv.testing.oracle import Problem
from jaxconv.testing.rounding import format_limits

# The error of step 6, in ULPs of its input.
ACTIVATION_ULPS = 8
_STEEPEST_SLOPE = 1.13  # GELU's; SiLU's is 1.10.
_SHARPEST_CURVE = 0.8  # GELU's second derivative at zero; SiLU's is 0.5.
_IN_FLOAT64 = Numerics(accumulator="float64")


def error_bound(
    x: Any, w: Any, bias: Any = None, *, positions: Any = None, **options: Any
) -> np.ndarray:
    """For each element of `oracle.conv` with these arguments, how far a correct result may lie.

    It is float64, and zero where the contract fixes every bit.
    """
    problem = Problem.build(x, w, bias, positions, **options)
    return problem.as_output(forward_bound(problem))


def contraction_error_bound(
    subscripts: str, a: Any, b: Any, c: Any = None, **options: Any
) -> np.ndarray:
    """As `error_bound`, for `oracle.contract`."""
    return contraction_bound(Contraction.build(subscripts, a, b, c, **options))


def _ulp(name: str) -> float:
    return 2.0 ** -format_limits(name)[0]


def _sum_error(magnitude: np.ndarray, terms: int, accumulator: str) -> np.ndarray:
    # CPUs flush each subnormal product and partial sum to zero.
    flushed = 2 * terms * 2.0 ** format_limits(accumulator)[1]
    return magnitude * math.expm1((terms + 1) * math.log1p(_ulp(accumulator))) + flushed


def _after_rounding(error: np.ndarray, value: np.ndarray, name: str | None) -> np.ndarray:
    if name is None:
        return error
    least_normal = 2.0 ** format_limits(name)[1]
    return error + _ulp(name) * np.maximum(np.abs(value) + error, least_normal)


def _after_store(error: np.ndarray, value: np.ndarray, numerics: Numerics) -> np.ndarray:
    """Steps 7 and 8. It is zero where an operand is inf or NaN, as the result has no neighbours."""
    if (
        numerics.rounding == "stochastic"
    ):  # A kernel with other random bits may round the other way.
        error = _after_rounding(error, value, numerics.round_result or numerics.out_dtype)
    error = _after_rounding(error, value, numerics.round_result)
    error = _after_rounding(error, value, numerics.out_dtype)
    return np.where(np.isfinite(error), error, 0)


def _before_activation(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The value after step 5, near enough to size its roundings, and its error."""
    spec = problem.spec
    if spec.numerics.is_portable:
        value = problem.before_activation(problem.rounded_sums)
        return value, np.zeros_like(value)
    value = problem.sums()
    error = _sum_error(problem.sums(np.abs), spec.geometry.terms, spec.numerics.accumulator)
    error = _after_rounding(error, value, spec.numerics.round_sum)
    for addend in problem.addends():
        value = value + addend
        error = _after_rounding(error, value, spec.epilogue_dtype)
    return value, error


@np.errstate(all="ignore")
def forward_bound(problem: Problem) -> np.ndarray:
    """A bound for each of `problem.result()`."""
    spec = problem.spec
    if spec.is_bitwise:
        return np.zeros((len(problem.positions), spec.geometry.out_channels))
    value, error = _before_activation(problem)
    if spec.activation is not None:
        steepest = max(_STEEPEST_SLOPE, abs(spec.activation.negative_slope))
        own = ACTIVATION_ULPS * _ulp(spec.epilogue_dtype) * (np.abs(value) + error)
        error = steepest * (error + own)
        value = oracle.activate(value, spec.activation, spec.epilogue_dtype)
    return _after_store(error, value, spec.numerics)


def gradient_bounds(problem: Problem, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    """A bound for each element of each gradient, given rows of the output's cotangent."""
    spec = problem.spec
    z, z_error = _before_activation(problem)
    slope = np.abs(oracle.activation_slope(z, spec.activation))
    slope_error = np.zeros_like(z)
    if spec.activation is not None:
        if spec.activation.name in ("silu", "gelu"):
            slope_error = _SHARPEST_CURVE * z_error
        else:  # Either side of the kink may be taken.
            slope_error = (np.abs(z) <= z_error) * (1 + abs(spec.activation.negative_slope))
        slope_error += ACTIVATION_ULPS * _ulp(spec.epilogue_dtype) * (1 + np.abs(z))
    inherited = problem.adjoint(np.abs(cotangent) * slope_error, np.abs)
    magnitudes = problem.adjoint(np.abs(cotangent) * (slope + slope_error), np.abs)
    # Padding that copies x lets every output of an axis read one input.
    copies = math.prod(axis.out for axis in spec.geometry.axes if axis.mode != "zeros")
    rows = len(problem.positions)
    x_terms = spec.geometry.taps * spec.geometry.out_channels * copies
    terms = {"x": x_terms, "w": rows, "bias": rows, "residual": 1}
    return {
        name: _after_rounding(
            inherited[name]
            + _sum_error(magnitude, terms[name] + 1, formats.widened(spec.numerics.accumulator)),
            magnitude,
            problem.dtype_of(name),
        )
        for name, magnitude in magnitudes.items()
    }


def _contraction_sum_error(magnitude: np.ndarray, terms: int, accumulator: str) -> np.ndarray:
    # Each part of a complex sum has twice the terms, and there are two parts.
    parts = 2 if accumulator.startswith("complex") else 1
    return parts * _sum_error(magnitude, parts * terms, accumulator)


@np.errstate(all="ignore")
def contraction_bound(problem: Contraction) -> np.ndarray:
    """A bound for each of `problem.result()`."""
    numerics, wide = problem.spec.numerics, problem.spec.epilogue_dtype
    if problem.spec.is_bitwise:
        return np.zeros(problem.out_shape)
    magnitude = problem.sums(_IN_FLOAT64, np.abs)
    error = _contraction_sum_error(magnitude, problem.spec.sum.terms, numerics.accumulator)
    value = np.abs(problem.sums(numerics))
    error, value = (
        abs(problem.alpha) * each
        for each in (_after_rounding(error, value, numerics.round_sum), value)
    )
    if (addend := problem.addend()) is not None:
        value = value + np.abs(problem.beta * addend)
    error = error + _contraction_sum_error(value + error, 2, wide)
    return _after_store(error, value, numerics)


def contraction_gradient_bounds(
    problem: Contraction, cotangent: np.ndarray
) -> dict[str, np.ndarray]:
    """A bound for each element of each gradient."""
    spec = problem.spec
    terms = {"a": spec.sum.producing("x").terms, "b": spec.sum.producing("w").terms, "c": 1}
    return {
        name: _after_rounding(
            _contraction_sum_error(np.abs(magnitude), terms[name] + 1, spec.epilogue_dtype),
            magnitude,
            problem.arrays[name].dtype.name,
        )
        for name, magnitude in problem.adjoint(cotangent, _IN_FLOAT64, np.abs).items()
    }
