"""How far a correct fast or Winograd result can lie from the oracle's, for each element.

A sum of n terms in any order is within gamma(n) * sum(|terms|) of the true one, where gamma(n) is
(1 + ulp)**n - 1: a whole ULP for each step, since tensor cores truncate. Two values that differ by
d still differ by at most d plus one ULP after both are rounded.
"""

import math

import numpy as np

from jaxconv.oracle import epilogues, propagation, sum_errors, winograd
from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.epilogues import Oracle
from jaxconv.oracle.likely import Method
from jaxconv.oracle.norm import NormCall
from jaxconv.oracle.propagation import Bounded, after_rounding, sum_error
from jaxconv.oracle.rounding import widen
from jaxconv.oracle.terms import size_in
from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics

_IN_FLOAT64 = Numerics(accumulator="float64")


@np.errstate(all="ignore")
def forward(
    call: Oracle, method: Method | None = None, *, has_exact_sums: bool = False
) -> np.ndarray:
    """Returns a bound for each element of `call.result()`. It is zero where the bits are fixed."""
    spec, activation = call.spec, getattr(call, "activation", None)
    is_fixed = not activation or activation.is_bitwise(
        spec.numerics.is_portable, spec.epilogue_dtype
    )
    if spec.is_bitwise and is_fixed:
        return np.zeros(epilogues.shape_of(call))
    y = epilogues.before_store(call, _rounded_sums(call, method or Method(), has_exact_sums))
    if requantized := epilogues.requantized_range(call, y):
        return np.nan_to_num(requantized[1] - requantized[0]).astype(float)
    numerics, error = call.spec.numerics, y.error
    # A kernel with other random bits may round the other way.
    if numerics.rounding == "stochastic":
        error = after_rounding(error, y.value, numerics.round_result or numerics.out_dtype)
    error = after_rounding(error, y.value, numerics.round_result)
    error = after_rounding(error, y.value, numerics.out_dtype)
    return np.where(np.isfinite(error), error, 0)


def _rounded_sums(call: Oracle, method: Method, are_exact: bool) -> Bounded:
    """Returns the sums after `round_sum`, or a norm's input, and the most that each can be off."""
    numerics, wide = call.spec.numerics, call.spec.epilogue_dtype
    if isinstance(call, NormCall) or numerics.is_portable or are_exact:
        value = call.x if isinstance(call, NormCall) else call.rounded_sums
        return Bounded(value, np.zeros(value.shape), wide)
    value, error = call.terms().total(), sum_errors.worst(call, method)
    return Bounded(value, after_rounding(error, value, numerics.round_sum), wide)


@np.errstate(all="ignore")
def gradients(call: Oracle, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a bound for each element of each of `call.gradients(cotangent)`."""
    if isinstance(call, Convolution | Contraction) and call.scaling:
        return _quantized_gradients(call, cotangent)
    if isinstance(call, Contraction):
        return _contraction_gradients(call, cotangent)
    assert isinstance(call, Convolution | NormCall)
    dz, shares = upstream_gradients(call, cotangent)
    if isinstance(call, Convolution):
        bounds = _convolution_gradients(call, dz)
    else:
        bounds = {"x": call.as_output(after_rounding(dz.error, dz.value, call.spec.x_dtype))}
    for name, each in shares.items():
        total = each.sum(0)
        bounds[name] = after_rounding(total.error, total.value, call.dtype_of(name))[0]
    return bounds


def _quantized_gradients(
    call: Convolution | Contraction, cotangent: np.ndarray
) -> dict[str, np.ndarray]:
    """An activation's error could move a quantised cotangent by a whole step, so there is none."""
    assert call.activation is None and getattr(call, "norm", None) is None
    found = {}
    for name, (plain, own) in call.backward_passes(cotangent).items():
        error, value = gradients(plain, own)[name], widen(plain.gradients(own)[name])
        found[name] = after_rounding(error, value, call.dtype_of(name))
    return found


@np.errstate(all="ignore")
def upstream_gradients(
    call: Convolution | Contraction | NormCall, cotangent: np.ndarray, name: str = ""
) -> tuple[Bounded, dict[str, Bounded]]:
    """Returns the gradient that the sums for `name` read, and each row's share of the vectors'."""
    dy = Bounded(widen(cotangent), np.zeros(cotangent.shape), call.spec.epilogue_dtype)
    shares: dict[str, Bounded] = {}
    if isinstance(call, Contraction):
        if name == "bias":
            return dy, shares
        dy = dy if call.alpha == 1 else dy * dy.exactly(call.alpha)
    elif call.norm or call.spec.activation:
        z, activation = _rounded_sums(call, Method(), False), call.activation
        z = epilogues.with_addends(call, z)
        dy, shares = propagation.norm_and_activation_gradients(cotangent, z, call.norm, activation)
    return dy.rounded_to(call.spec.numerics.cotangents), shares


def _convolution_gradients(call: Convolution, dz: Bounded) -> dict[str, np.ndarray]:
    spec = call.spec
    inherited = call.adjoint(dz.error, np.abs)
    magnitudes = call.adjoint(dz.magnitude, size_in(*spec.operand_formats))
    # Padding that copies x lets every output of an axis read one input.
    copies = math.prod(axis.out for axis in spec.geometry.axes if axis.mode != "zeros")
    rows = len(call.positions)
    x_terms = spec.geometry.taps * spec.geometry.out_channels * copies
    repeats = math.prod(spec.out_shape[axis] for axis in spec.residual_broadcasts)
    terms = {"x": x_terms, "w": rows, "bias": rows, "residual": repeats}
    wide = formats.widened(spec.numerics.accumulator)
    errors = {name: sum_error(each, terms[name] + 1, wide) for name, each in magnitudes.items()}
    for axes in winograd.axis_counts(spec):
        for name, each in winograd.gradient_magnitudes(call, dz.magnitude, axes).items():
            length = winograd.roundings(terms[name] + 1, axes, sums_taps=name == "x")
            errors[name] = np.fmax(errors[name], sum_error(each, length, wide))
    return {
        name: after_rounding(inherited[name] + errors[name], magnitude, call.dtype_of(name))
        for name, magnitude in magnitudes.items()
    }


def _contraction_gradients(call: Contraction, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    spec = call.spec
    terms = {"a": spec.sum.producing("x").terms, "b": spec.sum.producing("w").terms, "c": 1}
    if call.bias is not None:
        terms["bias"] = cotangent.size // call.bias.size
    magnitudes = call.adjoint(cotangent, _IN_FLOAT64, size_in(*spec.operand_formats))
    return {
        name: after_rounding(
            sum_error(np.abs(magnitude), terms[name] + 1, spec.epilogue_dtype),
            magnitude,
            call.dtype_of(name),
        )
        for name, magnitude in magnitudes.items()
    }
