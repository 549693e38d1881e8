"""How far a correct fast or Winograd result can lie from the oracle's, for each element.

A sum of n terms in any order is within gamma(n) * sum(|terms|) of the true one, where gamma(n) is
(1 + ulp)**n - 1: a whole ULP for each step, since tensor cores truncate. Two values that differ by
d still differ by at most d plus one ULP after both are rounded.
"""

import math
from typing import Any

import numpy as np

from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics
from jaxconv.testing import oracle, propagation, winograd
from jaxconv.testing.contraction import Contraction
from jaxconv.testing.convolution import Problem
from jaxconv.testing.normalised import NormProblem
from jaxconv.testing.propagation import Near, after_rounding, sum_error

_IN_FLOAT64 = Numerics(accumulator="float64")


def error_bound(
    x: Any, w: Any, bias: Any = None, *, positions: Any = None, op: str = "conv", **options: Any
) -> np.ndarray:
    """For each element of `oracle.conv` with these arguments, how far a correct result may lie.

    It is float64, and zero where the contract fixes every bit.
    """
    problem = oracle.problem_of(x, w, bias, positions, op, **options)
    return problem.as_output(forward_bound(problem))


def contraction_error_bound(
    subscripts: str, a: Any, b: Any, c: Any = None, **options: Any
) -> np.ndarray:
    """As `error_bound`, for `oracle.contract`."""
    return contraction_bound(Contraction.build(subscripts, a, b, c, **options))


def rms_norm_error_bound(x: Any, gamma: Any, **options: Any) -> np.ndarray:
    """As `error_bound`, for `oracle.rms_norm`."""
    return norm_bound(NormProblem.build(x, gamma, **options))


def _after_store(error: np.ndarray, value: np.ndarray, numerics: Numerics) -> np.ndarray:
    """Steps 7 and 8. It is zero where an operand is inf or NaN, as the result has no neighbours."""
    # A kernel with other random bits may round the other way.
    if numerics.rounding == "stochastic":
        error = after_rounding(error, value, numerics.round_result or numerics.out_dtype)
    error = after_rounding(error, value, numerics.round_result)
    error = after_rounding(error, value, numerics.out_dtype)
    return np.where(np.isfinite(error), error, 0)


def _winograd_error(magnitude: np.ndarray, terms: int, axes: int, accumulator: str) -> np.ndarray:
    """`terms` is the length of the sum at each point."""
    return sum_error(magnitude, terms + winograd.ROUNDINGS_PER_AXIS * axes, accumulator)


def _after_step_five(problem: Problem) -> Near:
    spec = problem.spec
    if spec.numerics.is_portable:
        value = problem.after_step_five(problem.rounded_sums)
        return Near(value, np.zeros_like(value), spec.epilogue_dtype)
    value = problem.sums()
    error = sum_error(problem.sums(np.abs), spec.geometry.terms, spec.numerics.accumulator)
    for axes in winograd.axis_counts(spec):
        magnitude, terms = winograd.magnitudes(problem, axes), spec.geometry.terms // 3**axes
        error = np.fmax(error, _winograd_error(magnitude, terms, axes, spec.numerics.accumulator))
    error = after_rounding(error, value, spec.numerics.round_sum)
    for addend in problem.addends():
        value = value + addend
        error = after_rounding(error, value, spec.epilogue_dtype)
    return Near(value, error, spec.epilogue_dtype)


@np.errstate(all="ignore")
def forward_bound(problem: Problem) -> np.ndarray:
    """A bound for each of `problem.result()`."""
    spec = problem.spec
    if spec.is_bitwise:
        return np.zeros((len(problem.positions), spec.geometry.out_channels))
    y = propagation.step_six(_after_step_five(problem), problem.norm, spec.activation)
    return _after_store(y.error, y.value, spec.numerics)


@np.errstate(all="ignore")
def gradient_bounds(problem: Problem, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    """A bound for each element of each gradient, given rows of the output's cotangent."""
    spec, z = problem.spec, _after_step_five(problem)
    dz, dgamma = propagation.step_six_gradients(cotangent, z, problem.norm, spec.activation)
    inherited, magnitudes = (problem.adjoint(each, np.abs) for each in (dz.error, dz.magnitude))
    # Padding that copies x lets every output of an axis read one input.
    copies = math.prod(axis.out for axis in spec.geometry.axes if axis.mode != "zeros")
    rows = len(problem.positions)
    x_terms = spec.geometry.taps * spec.geometry.out_channels * copies
    terms = {"x": x_terms, "w": rows, "bias": rows, "residual": 1}
    wide = formats.widened(spec.numerics.accumulator)
    errors = {name: sum_error(each, terms[name] + 1, wide) for name, each in magnitudes.items()}
    for axes in winograd.axis_counts(spec):
        for name, each in winograd.gradient_magnitudes(problem, dz.magnitude, axes).items():
            length = terms[name] // 3**axes if name == "x" else terms[name]
            errors[name] = np.fmax(errors[name], _winograd_error(each, length + 1, axes, wide))
    bounds = {
        name: after_rounding(inherited[name] + errors[name], magnitude, problem.dtype_of(name))
        for name, magnitude in magnitudes.items()
    }
    if dgamma is not None:
        bounds["gamma"] = after_rounding(dgamma.error, dgamma.value, spec.gamma_dtype)[0]
    return bounds


def _exact_input(problem: NormProblem) -> Near:
    return Near(problem.x, np.zeros_like(problem.x), problem.spec.epilogue_dtype)


@np.errstate(all="ignore")
def norm_bound(problem: NormProblem) -> np.ndarray:
    """A bound for each of `problem.result()`."""
    y = propagation.step_six(_exact_input(problem), problem.norm, problem.spec.activation)
    return problem.as_output(_after_store(y.error, y.value, problem.spec.numerics))


@np.errstate(all="ignore")
def norm_gradient_bounds(problem: NormProblem, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    spec, x = problem.spec, _exact_input(problem)
    dx, dgamma = propagation.step_six_gradients(cotangent, x, problem.norm, spec.activation)
    assert dgamma is not None
    return {
        "x": problem.as_output(after_rounding(dx.error, dx.value, spec.x_dtype)),
        "gamma": after_rounding(dgamma.error, dgamma.value, spec.norm.gamma_dtype)[0],
    }


def _contraction_sum_error(magnitude: np.ndarray, terms: int, accumulator: str) -> np.ndarray:
    # Each part of a complex sum has twice the terms, and there are two parts.
    parts = 2 if accumulator.startswith("complex") else 1
    return parts * sum_error(magnitude, parts * terms, accumulator)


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
        for each in (after_rounding(error, value, numerics.round_sum), value)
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
        name: after_rounding(
            _contraction_sum_error(np.abs(magnitude), terms[name] + 1, spec.epilogue_dtype),
            magnitude,
            problem.arrays[name].dtype.name,
        )
        for name, magnitude in problem.adjoint(cotangent, _IN_FLOAT64, np.abs).items()
    }
