"""Applies an activation: with the backend's own functions, or rounded once from float64."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxconv.numerics import arithmetic
from jaxconv.numerics.arithmetic import PORTABLE, Arithmetic, Arrays
from jaxconv.numerics.portable import call, double, elementary
from jaxconv.numerics.portable.double import Double
from jaxconv.spec.activation import Activation, Formula, Operations

_IN_FLOAT64 = Operations(
    rounded=lambda z: Double.of(z.to("float32"), z.machine),
    where=double.where,
    exp=elementary.exp,
    expm1_of_negative=elementary.expm1,
    logistic=elementary.logistic,
    tanh=elementary.tanh,
    sin=elementary.sin,
    cos=elementary.cos,
    normal_cdf=elementary.normal_cdf,
)


def activate(
    z: jax.Array,
    activation: Activation | None,
    ops: Arithmetic = arithmetic.NATIVE,
    frequency: jax.Array | None = None,
) -> jax.Array:
    """Returns the activation of z. Snake's `frequency` broadcasts to z, and replaces its alpha."""
    if activation is None:
        return z
    row = activation.definition
    own = [] if frequency is None else [ops.convert(frequency, z.dtype.name)]
    if ops is PORTABLE and z.dtype == "float32" and not row.is_piecewise_linear:
        return _smooth(activation, z, *own)
    operations = Operations(multiply=ops.multiply, comparable=ops.comparable)
    return row.value(z, own[0] if own else activation.parameter, operations)


def backward(dy: jax.Array, z: jax.Array, activation: Activation | None) -> jax.Array:
    """Returns dy times the slope at z, for kernels, which cannot lower every JVP."""
    if activation is None:
        return dy
    if activation.definition.only_masks:
        return jnp.where(z <= 0, 0, dy)
    return dy * activation.definition.slope(z, activation.parameter, Operations())


def _in_float64(z: Double, *own: Double, formula: Formula, parameter: float) -> Double:
    return formula(z, own[0] if own else _IN_FLOAT64.rounded(z.constant(parameter)), _IN_FLOAT64)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _rounded_once(formula: Formula, parameter: float, *arrays: jax.Array) -> jax.Array:
    return call.elementwise(_in_float64, *arrays, formula=formula, parameter=parameter)


@_rounded_once.defjvp
def _(
    formula: Formula, parameter: float, primals: Arrays, tangents: Arrays
) -> tuple[jax.Array, jax.Array]:
    """Gives an activation's second derivative, in the backend's own arithmetic."""

    def native(z: jax.Array, *own: jax.Array) -> jax.Array:
        return formula(z, own[0] if own else parameter, Operations())

    return _rounded_once(formula, parameter, *primals), jax.jvp(native, primals, tangents)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _smooth(activation: Activation, *arrays: jax.Array) -> jax.Array:
    return _rounded_once(activation.definition.value, activation.parameter, *arrays)


@functools.partial(_smooth.defjvp, symbolic_zeros=True)
def _(activation: Activation, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    slopes = activation.definition.slope, activation.definition.parameter_slope
    terms = (
        PORTABLE.multiply(tangent, _rounded_once(slope, activation.parameter, *primals))
        for tangent, slope in zip(tangents, slopes, strict=False)
        if not isinstance(tangent, SymbolicZero)
    )
    return _smooth(activation, *primals), functools.reduce(PORTABLE.add, terms)
