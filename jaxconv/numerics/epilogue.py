"""The epilogue: rounding the sums, adding the bias and residual, norm, activation and storing."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import activations, arithmetic, norm, placement, rounding
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.numerics.portable import norm as portable_norm
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.numerics import Numerics


def apply(
    total: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    gamma: jax.Array | None,
    channel_axes: tuple[int, ...],
    spec: ConvSpec,
    noise: jax.Array | None = None,
    frequency: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns a convolution's results from its sums. With a norm, `total` needs every channel.

    The bias, the residual and Snake's `frequency` broadcast to it. gamma has its `channel_axes`.
    """
    z = add(total, bias, residual, spec)
    values = normalise_and_activate(z, gamma, channel_axes, spec, frequency)
    return [store(each, spec.numerics, noise) for each in values]


def add(
    total: jax.Array, bias: jax.Array | None, residual: jax.Array | None, spec: ConvSpec
) -> jax.Array:
    """Returns `total` rounded to `round_sum`, plus the bias and residual, which broadcast to it."""
    ops, wide = arithmetic.for_numerics(spec.numerics), spec.epilogue_dtype
    value = ops.convert(rounding.round_to(total, spec.numerics.round_sum), wide)
    for addend in (bias, residual):
        if addend is not None:
            value = ops.add(value, ops.convert(addend, wide))
            value = rounding.round_to(value, spec.numerics.round_adds)
    return value


def _normalise(
    z: jax.Array, gamma: jax.Array | None, channel_axes: tuple[int, ...], spec: ConvSpec
) -> jax.Array:
    if spec.norm is None or gamma is None:
        return z
    if spec.numerics.is_portable:
        return portable_norm.normalise(z, [gamma], spec.norm, channel_axes, spec.epilogue_dtype)
    gamma = rounding.cast_tangent(gamma, spec.epilogue_dtype)
    return norm.normalise(z, gamma, spec.norm, channel_axes)


def normalise_and_activate(
    z: jax.Array,
    gamma: jax.Array | None,
    channel_axes: tuple[int, ...],
    spec: ConvSpec,
    frequency: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns z after the norm and activation, and then z itself if the spec returns it too."""
    ops, value = arithmetic.for_numerics(spec.numerics), _normalise(z, gamma, channel_axes, spec)
    return [activations.activate(value, spec.activation, ops, frequency), z][: spec.results]


def scale_and_add(
    total: jax.Array,
    alpha: jax.Array | None,
    beta: jax.Array | None,
    c: jax.Array | None,
    numerics: Numerics,
) -> jax.Array:
    """Returns alpha * total + beta * c. A scalar of None means 1, and a zero drops its term."""
    ops = arithmetic.for_numerics(numerics)

    def scaled(x: jax.Array, scalar: jax.Array | None) -> jax.Array:
        if scalar is None:
            return x
        product = jnp.where(ops.comparable(scalar) == 0, 0, ops.multiply(x, scalar))
        return arithmetic.unfusable(product)

    value = scaled(rounding.round_to(total, numerics.round_sum), alpha)
    if c is None:
        return value
    both = ops.add(value, scaled(ops.convert(c, value.dtype.name), beta))
    return both if beta is None else jnp.where(ops.comparable(beta) == 0, value, both)


def store(value: jax.Array, numerics: Numerics, noise: jax.Array | None = None) -> jax.Array:
    """Returns the value rounded once, to `round_result` or `out_dtype`, and cast to `out_dtype`."""
    dtype = numerics.out_dtype
    if numerics.round_result or numerics.rounding != "nearest" or numerics.saturate:
        target = numerics.round_result or dtype
        value = rounding.round_to(value, target, numerics.rounding, numerics.saturate, noise)
    if numerics.is_portable and dtype in formats.COMPLEX_DTYPES:  # Gives NaNs one payload.
        parts = (arithmetic.convert(part, part.dtype.name) for part in (value.real, value.imag))
        return lax.complex(*parts)
    return arithmetic.for_numerics(numerics).convert(value, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def straight_through_store(
    value: jax.Array, noise: jax.Array | None, numerics: Numerics
) -> jax.Array:
    """Returns `store`'s result with a straight-through gradient. XLA cannot skip the rounding.

    With a `precision` it may on a GPU or TPU, where a barrier could cost a pass.
    """
    barrier = arithmetic.barrier_on_cpu if numerics.precision else lax.optimization_barrier
    return barrier(store(value, numerics, noise))


@straight_through_store.defjvp
def _(numerics: Numerics, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    stored, ops = straight_through_store(*primals, numerics), arithmetic.for_numerics(numerics)
    tangent = placement.like(tangents[0], jax.typeof(stored))
    return stored, ops.convert_tangent(tangent, numerics.out_dtype)
