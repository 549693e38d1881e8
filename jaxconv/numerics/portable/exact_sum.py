"""Exact sums of any shape: reductions, cumulative sums, windows and scatters.

Every term is a multiple of one power of two. In that unit it is cut into digits, and the caller's
own operation adds up each digit as an integer. Integers add to the same total in any order, and on
any number of devices.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits
from jaxconv.numerics.portable.double import Double, where
from jaxconv.spec import symbolic

_DIGIT_BITS = 31
_MOST_TERMS = 2**32 - 1
_BEYOND_ANY_EXPONENT = 2**12


class _Total(NamedTuple):
    """The digits of the sums so far, from the lowest up. Each is from -2**30 to 2**30 - 1.

    Attributes:
      last, second_last: The two latest digits.
      lower_sign: The sign of the number that all the earlier ones make.
      top, place: The highest digit that is not zero, and its index.
      rest: Twice the value of the two digits below that, plus the sign of all the lower ones.
    """

    carry: jax.Array
    last: jax.Array
    second_last: jax.Array
    lower_sign: jax.Array
    top: jax.Array
    place: jax.Array
    rest: jax.Array

    def plus(self, sums: jax.Array | int, index: jax.Array) -> "_Total":
        total = self.carry + sums
        digit = total << 64 - _DIGIT_BITS >> 64 - _DIGIT_BITS
        rest = 2 * ((self.last << _DIGIT_BITS) + self.second_last) + self.lower_sign
        return _Total(
            total - digit >> _DIGIT_BITS,
            digit,
            self.last,
            jnp.where(self.second_last == 0, self.lower_sign, jnp.sign(self.second_last)),
            jnp.where(digit == 0, self.top, digit),
            jnp.where(digit == 0, self.place, index),
            jnp.where(digit == 0, self.rest, rest),
        )

    def magnitude(self, unit: jax.Array, to_odd: bool) -> jax.Array:
        """Returns the bits of the sums' sizes, if the lowest digit counts 2**unit."""
        top, rest = jnp.abs(self.top), jnp.sign(self.top) * self.rest
        shift = lax.clz(top | 1) - 1
        word = (top << shift) + (rest >> 63 - shift) | (rest << shift + 1 != 0)
        exponent = unit + _DIGIT_BITS * self.place - shift
        return bits.compose(bits.unsigned(word), exponent, to_odd=to_odd)


def _exponent_range(terms: Sequence[Double], mesh_axes: Sequence[str]) -> tuple[jax.Array, ...]:
    """Returns exponents such that each finite term is a multiple of 2**low, and below 2**high."""
    ends = []
    for each in terms:
        significand, exponent = bits.decompose(each.bits)
        counts = each.is_finite & (significand != 0)
        lowest = exponent + 63 - lax.clz(significand & -significand)
        pair = (jnp.where(counts, a, -_BEYOND_ANY_EXPONENT) for a in (-lowest, exponent + 53))
        ends.append(
            jnp.stack([a.astype(np.int32).max(initial=-_BEYOND_ANY_EXPONENT) for a in pair])
        )
    widest = jnp.stack(ends).max(0)
    negated_low, high = (lax.pmax(widest, tuple(mesh_axes)) if mesh_axes else widest).astype(int)
    return -negated_low, high


def _digits(terms: Double, unit: jax.Array) -> jax.Array:
    """Returns the digit of each finite term that counts 2**unit, with the term's sign."""
    significand, exponent = bits.decompose(terms.bits)
    shifted = significand << jnp.clip(exponent - unit, 0, 63) >> jnp.clip(unit - exponent, 0, 63)
    digit = jnp.where(terms.is_finite, shifted & (1 << _DIGIT_BITS) - 1, 0)
    return jnp.where(terms.is_negative, -digit, digit)


def _infinities(terms: Double) -> jax.Array:
    """Returns 1 for inf, 2**32 for -inf, and both for NaN."""
    sides = jnp.where(terms.is_nan, 1 + 2**32, jnp.where(terms.is_negative, 2**32, 1))
    return jnp.where(terms.is_finite, 0, sides).astype(np.int64)


def exact_sum(
    add_up: Callable[..., jax.Array],
    *terms: Double,
    mesh_axes: Sequence[str] = (),
    to_odd: bool = False,
) -> Double:
    """Returns `add_up(*terms)` as if it never rounded, rounded once. An exact zero is +0.

    Args:
      add_up: Takes int64 arrays. Each element of its result is a sum of some of their elements.
      mesh_axes: The axes of `shard_map` that it also sums over.
      to_odd: Whether to round to odd, so that a later rounding to a narrower type is the only one.
    """
    if symbolic.surely_above(size := sum(each.bits.size for each in terms), _MOST_TERMS):
        raise ValueError(
            f"An exact reduction reads {size} values; split it into parts below 2**32."
        )
    terms = tuple(each.stored() for each in terms)
    infinities = add_up(*map(_infinities, terms))
    low, high = _exponent_range(terms, mesh_axes)
    count = jnp.maximum(-((low - high) // _DIGIT_BITS), 0)

    def add_digit(index: jax.Array, total: _Total) -> _Total:
        unit = low + _DIGIT_BITS * index
        return total.plus(add_up(*(_digits(each, unit) for each in terms)), index)

    zeros = jnp.zeros_like(infinities) & count  # It varies over the mesh axes of both.
    total = lax.fori_loop(count & 0, count, add_digit, _Total(*[zeros] * len(_Total._fields)))
    total = total.plus(0, count).plus(0, count + 1)
    finite = terms[0].with_bits(total.magnitude(low, to_odd)).negated_where(total.top < 0)
    up, down = infinities << 32 != 0, infinities >> 32 != 0
    return where(up & down, np.nan, where(up, np.inf, where(down, -np.inf, finite))).stored()
