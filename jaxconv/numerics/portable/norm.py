"""Norms and their derivatives in float64, with exact sums. docs/numerics.md lists the steps."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics.portable import call
from jaxconv.numerics.portable.call import Arrays
from jaxconv.numerics.portable.double import Double, where
from jaxconv.numerics.portable.exact_sum import exact_sum
from jaxconv.numerics.portable.machines import Machine
from jaxconv.spec.norm import NormSpec

type Axes = tuple[int, ...]


class _Normalised:
    """An array over its root mean square, `unit`, with its channels split into any groups."""

    def __init__(self, machine: Machine, x: jax.Array, norm: NormSpec, channels: Axes) -> None:
        self._machine, self._norm, self._shape, self._channels = machine, norm, x.shape, channels
        self._grouped, self._axes = norm.grouped(x.shape, channels)
        centred = self._centred(self.read(x))
        mean_square = self._mean(centred * centred)
        self._is_clamped = mean_square < norm.floor if norm.clamp else jnp.asarray(False)
        floored = mean_square if norm.clamp else mean_square + norm.floor
        self._scale = 1 / where(self._is_clamped, norm.floor, floored).sqrt()
        self.unit = centred * self._scale

    def read(self, array: jax.Array) -> Double:
        return Double.of(array.reshape(self._grouped), self._machine)

    def per_channel(self, array: jax.Array) -> Double:
        values = Double.of(array, self._machine)
        whole = lax.broadcast_in_dim(values.bits, self._shape, self._channels)
        return values.with_bits(whole.reshape(self._grouped))

    def stored(self, values: Double, dtype: str) -> jax.Array:
        return values.with_bits(values.bits.reshape(self._shape)).to(dtype)

    def _mean(self, values: Double) -> Double:
        total = exact_sum(functools.partial(jnp.sum, axis=self._axes, keepdims=True), values)
        # Counted, because a size may be symbolic.
        sizes = (jnp.ones(self._grouped[axis], int).sum() for axis in self._axes)
        return total / total.from_integer(functools.reduce(operator.mul, sizes))

    def _centred(self, values: Double) -> Double:
        return values if self._norm.groups is None else values - self._mean(values)

    def derivative(self, values: Double) -> Double:
        """Returns the Jacobian of `unit` times the values. It is its own transpose."""
        along = where(self._is_clamped, 0, self._mean(values * self.unit))
        return (self._centred(values) - self.unit * along) * self._scale

    def channel_sums(self, values: Double, mesh_axes: Sequence[str]) -> Double:
        others = tuple(axis for axis in range(len(self._shape)) if axis not in self._channels)

        def add_up(digits: jax.Array) -> jax.Array:
            return lax.psum(digits.reshape(self._shape).sum(others), tuple(mesh_axes))

        return exact_sum(add_up, values, mesh_axes=mesh_axes)


def _forward(
    machine: Machine, x: jax.Array, *vectors: jax.Array, norm: NormSpec, channels: Axes, dtype: str
) -> Arrays:
    own = _Normalised(machine, x, norm, channels)
    gamma, *beta = map(own.per_channel, vectors)
    return [own.stored(sum(beta, own.unit * gamma), dtype)]


def normalise(
    x: jax.Array, vectors: Arrays, norm: NormSpec, channels: Axes, dtype: str
) -> jax.Array:
    """Returns the norm of x as `dtype`. `vectors` are gamma and any beta, with x's `channels`."""
    result = jax.typeof(x).update(dtype=jnp.dtype(dtype))
    static = {"norm": norm, "channels": channels, "dtype": dtype}
    return call.call(_forward, [x, *vectors], [result], **static)[0]


def _tangent(
    machine: Machine,
    x: jax.Array,
    gamma: jax.Array,
    dx: jax.Array,
    *tangents: jax.Array,
    norm: NormSpec,
    channels: Axes,
    dtype: str,
) -> Arrays:
    own = _Normalised(machine, x, norm, channels)
    dgamma, *dbeta = map(own.per_channel, tangents)
    total = own.derivative(own.read(dx)) * own.per_channel(gamma) + own.unit * dgamma
    return [own.stored(sum(dbeta, total), dtype)]


def tangent(
    x: jax.Array, gamma: jax.Array, tangents: Arrays, norm: NormSpec, channels: Axes, dtype: str
) -> jax.Array:
    """Returns the tangent of `normalise`, from those of x and of its vectors."""
    result = jax.typeof(x).update(dtype=jnp.dtype(dtype))
    static = {"norm": norm, "channels": channels, "dtype": dtype}
    return call.call(_tangent, [x, gamma, *tangents], [result], **static)[0]


def _gradients(
    machine: Machine,
    x: jax.Array,
    dy: jax.Array,
    *vectors: jax.Array,
    norm: NormSpec,
    channels: Axes,
    mesh_axes: Sequence[str],
) -> Arrays:
    own = _Normalised(machine, x, norm, channels)
    cotangent = own.read(dy)
    dx = own.derivative(cotangent * own.per_channel(vectors[0]))
    pairs = zip(vectors, (cotangent * own.unit, cotangent), strict=False)
    sums = (own.channel_sums(terms, mesh_axes).to(vector.dtype.name) for vector, terms in pairs)
    return [own.stored(dx, x.dtype.name), *sums]


def gradients(
    x: jax.Array,
    vectors: Arrays,
    dy: jax.Array,
    norm: NormSpec,
    channels: Axes,
    mesh_axes: tuple[str, ...],
) -> Arrays:
    """Returns the gradients of x and of the vectors, whose sums also span these manual axes."""
    results = [jax.typeof(each) for each in (x, *vectors)]
    static = {"norm": norm, "channels": channels, "mesh_axes": mesh_axes}
    return call.call(_gradients, [x, dy, *vectors], results, **static)
