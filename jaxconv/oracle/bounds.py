"""How far a correct fast or Winograd result can lie from the oracle's, for each element.

A sum of n terms in any order is within gamma(n) * sum(|terms|) of the true one, where gamma(n) is
(1 + ulp)**n - 1: a whole ULP for each step, since tensor cores truncate. Two values that differ by
d still differ by at most d plus one ULP after both are rounded.
"""

import math

import numpy as np

from jaxconv.oracle import propagation, winograd
from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.norm import RmsNorm
from jaxconv.oracle.propagation import Bounded, after_rounding, sum_error
from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics

type Oracle = Convolution | Contraction | RmsNorm
_IN_FLOAT64 = Numerics(accumulator="float64")


def forward(call: Oracle) -> np.ndarray:
    """Returns a bound for each element of `call.result()`. It is zero where the bits are fixed."""
    with np.errstate(all="ignore"):
        if isinstance(call, Convolution):
            return _convolution(call)
        return _norm(call) if isinstance(call, RmsNorm) else _contraction(call)


def gradients(call: Oracle, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a bound for each element of each of `call.gradients(cotangent)`."""
    with np.errstate(all="ignore"):
        if isinstance(call, Convolution):
            return _convolution_gradients(call, cotangent)
        if isinstance(call, RmsNorm):
            return _norm_gradients(call, cotangent)
        return _contraction_gradients(call, cotangent)


def _after_store(error: np.ndarray, value: np.ndarray, numerics: Numerics) -> np.ndarray:
    """Returns the error once the result is rounded and stored, or zero for an inf or a NaN."""
    # A kernel with other random bits may round the other way.
    if numerics.rounding == "stochastic":
        error = after_rounding(error, value, numerics.round_result or numerics.out_dtype)
    error = after_rounding(error, value, numerics.round_result)
    error = after_rounding(error, value, numerics.out_dtype)
    return np.where(np.isfinite(error), error, 0)


def _winograd_error(magnitude: np.ndarray, terms: int, axes: int, accumulator: str) -> np.ndarray:
    """Returns the error of a sum of `terms` terms at each point, and of its transforms."""
    return sum_error(magnitude, terms + winograd.ROUNDINGS_PER_AXIS * axes, accumulator)


def _with_addends(call: Convolution) -> Bounded:
    spec = call.spec
    if spec.numerics.is_portable:
        value = call.with_addends(call.rounded_sums)
        return Bounded(value, np.zeros_like(value), spec.epilogue_dtype)
    value = call.sums()
    error = sum_error(call.sums(np.abs), spec.geometry.terms, spec.numerics.accumulator)
    for axes in winograd.axis_counts(spec):
        magnitude, terms = winograd.magnitudes(call, axes), spec.geometry.terms // 3**axes
        error = np.fmax(error, _winograd_error(magnitude, terms, axes, spec.numerics.accumulator))
    error = after_rounding(error, value, spec.numerics.round_sum)
    for addend in call.addends():
        value = value + addend
        error = after_rounding(error, value, spec.epilogue_dtype)
    return Bounded(value, error, spec.epilogue_dtype)


def _convolution(call: Convolution) -> np.ndarray:
    spec = call.spec
    if spec.is_bitwise:
        return np.zeros((len(call.positions), spec.geometry.out_channels))
    y = propagation.norm_and_activation(_with_addends(call), call.norm, spec.activation)
    return _after_store(y.error, y.value, spec.numerics)


def _convolution_gradients(call: Convolution, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    spec, z = call.spec, _with_addends(call)
    dz, dgamma = propagation.norm_and_activation_gradients(cotangent, z, call.norm, spec.activation)
    inherited, magnitudes = (call.adjoint(each, np.abs) for each in (dz.error, dz.magnitude))
    # Padding that copies x lets every output of an axis read one input.
    copies = math.prod(axis.out for axis in spec.geometry.axes if axis.mode != "zeros")
    rows = len(call.positions)
    x_terms = spec.geometry.taps * spec.geometry.out_channels * copies
    terms = {"x": x_terms, "w": rows, "bias": rows, "residual": 1}
    wide = formats.widened(spec.numerics.accumulator)
    errors = {name: sum_error(each, terms[name] + 1, wide) for name, each in magnitudes.items()}
    for axes in winograd.axis_counts(spec):
        for name, each in winograd.gradient_magnitudes(call, dz.magnitude, axes).items():
            length = terms[name] // 3**axes if name == "x" else terms[name]
            errors[name] = np.fmax(errors[name], _winograd_error(each, length + 1, axes, wide))
    bounds = {
        name: after_rounding(inherited[name] + errors[name], magnitude, call.dtype_of(name))
        for name, magnitude in magnitudes.items()
    }
    if dgamma is not None:
        bounds["gamma"] = after_rounding(dgamma.error, dgamma.value, spec.gamma_dtype)[0]
    return bounds


def _exact_input(call: RmsNorm) -> Bounded:
    return Bounded(call.x, np.zeros_like(call.x), call.spec.epilogue_dtype)


def _norm(call: RmsNorm) -> np.ndarray:
    y = propagation.norm_and_activation(_exact_input(call), call.norm, call.spec.activation)
    return _after_store(y.error, y.value, call.spec.numerics)


def _norm_gradients(call: RmsNorm, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    spec, x = call.spec, _exact_input(call)
    dx, dgamma = propagation.norm_and_activation_gradients(cotangent, x, call.norm, spec.activation)
    assert dgamma is not None
    return {
        "x": call.as_output(after_rounding(dx.error, dx.value, spec.x_dtype)),
        "gamma": after_rounding(dgamma.error, dgamma.value, spec.norm.gamma_dtype)[0],
    }


def _contraction(call: Contraction) -> np.ndarray:
    numerics, wide = call.spec.numerics, call.spec.epilogue_dtype
    if call.spec.is_bitwise:
        return np.zeros(call.out_shape)
    magnitude = call.sums(_IN_FLOAT64, np.abs)
    error = sum_error(magnitude, call.spec.sum.terms, numerics.accumulator)
    value = np.abs(call.sums(numerics))
    error, value = (
        abs(call.alpha) * each for each in (after_rounding(error, value, numerics.round_sum), value)
    )
    if (addend := call.addend()) is not None:
        value = value + np.abs(call.beta * addend)
    error = error + sum_error(value + error, 2, wide)
    return _after_store(error, value, numerics)


def _contraction_gradients(call: Contraction, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    spec = call.spec
    terms = {"a": spec.sum.producing("x").terms, "b": spec.sum.producing("w").terms, "c": 1}
    return {
        name: after_rounding(
            sum_error(np.abs(magnitude), terms[name] + 1, spec.epilogue_dtype),
            magnitude,
            call.arrays[name].dtype.name,
        )
        for name, magnitude in call.adjoint(cotangent, _IN_FLOAT64, np.abs).items()
    }
