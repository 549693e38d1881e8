"""Floats as base-256 numbers whose digits are int8, so that integer dots multiply them exactly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits
from jaxconv.spec.formats import FORMATS

_BEYOND_ANY_EXPONENT = 2**12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Range:
    """The exponent range of an array.

    Its finite values are multiples of 2**low, and are below 127/128 of 2**high.
    """

    low: jax.Array
    high: jax.Array
    has_special: jax.Array

    @classmethod
    def empty(cls) -> "Range":
        far = jnp.int32(_BEYOND_ANY_EXPONENT)
        return cls(far, -far, jnp.bool_(False))

    def including(self, values: jax.Array) -> "Range":
        significand, exponent = bits.decompose(values)
        counts = bits.is_finite(values) & (significand != 0)
        last = 8 * values.dtype.itemsize - 1
        low = exponent + last - lax.clz(significand & -significand)
        high = exponent + last + 1 - lax.clz(significand + (significand >> 7) + 1)
        empty = Range.empty()
        low, high, has_special = lax.reduce(
            (
                jnp.where(counts, low.astype(np.int32), empty.low),
                jnp.where(counts, high.astype(np.int32), empty.high),
                ~bits.is_finite(values),
            ),
            (empty.low, empty.high, empty.has_special),
            lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] | b[2]),
            range(values.ndim),
        )
        return Range(
            jnp.minimum(self.low, low), jnp.maximum(self.high, high), self.has_special | has_special
        )

    def over(self, mesh_axes: tuple[str, ...]) -> "Range":
        """Returns the range of the values on all the devices of these mesh axes."""
        own = jnp.stack([-self.low, self.high, self.has_special])
        low, high, special = lax.pmax(own, mesh_axes)
        return Range(-low, high, special > 0)

    @property
    def digits(self) -> jax.Array:
        return jnp.maximum(_count(self.low, self.high), 0)


def _count[T: (int, jax.Array)](low: T, high: T) -> T:
    return (high - low + 8) // 8  # One more bit, for the sign.


def most_digits(format_name: str) -> int:
    source = FORMATS[format_name]
    return _count(source.unit_exponent, source.max_exponent + 2)


def digit(values: jax.Array, exponent: jax.Array) -> jax.Array:
    """Returns the digit, from -128 to 127, whose unit is 2**exponent. It is 0 for inf and NaN.

    Adding 128 to every such digit gives the bytes of an ordinary integer. So a digit is the last
    byte of (value + 0.808080...₁₆ units) // unit, which needs none of the other digits.
    """
    significand, own = bits.decompose(values)
    significand = jnp.where(bits.is_finite(values), significand, 0)
    significand = jnp.where(bits.of(values) < 0, -significand, significand)
    width = 8 * values.dtype.itemsize
    shift = exponent.astype(own.dtype) - own
    right = jnp.clip(shift, 0, width - 2)  # By then the significand is under a quarter of a unit.
    offset = (int("80" * values.dtype.itemsize, 16) >> 2) >> (width - 2 - right)
    return ((significand + offset) >> right << jnp.clip(-shift, 0, 8)).astype(np.int8)
