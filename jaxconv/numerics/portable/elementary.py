"""Elementary functions of float32 values, found in float64 so that they can be rounded once."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics import bits
from jaxconv.numerics.portable import coefficients
from jaxconv.numerics.portable.double import Double, where

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42ffp-1"), float.fromhex("-0x1.718432a1b0e26p-35")
_TWO_OVER_PI = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7  # Times 2**230.

# Taylor series, each cut where its next term is below 2**-55 of the sum.
_EXPM1 = [1 / math.factorial(n) for n in range(1, 14)]
_LOG = [2 / n for n in range(1, 22, 2)]
_SIN, _COS = ([(-1) ** n / math.factorial(2 * n + odd) for n in range(10)] for odd in (1, 0))
_ERF = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) * 2 / math.sqrt(math.pi) for n in range(12)]


def _exp_parts(x: Double) -> tuple[Double, Double]:
    """Returns a power of two, and a small `rest`, such that exp(x) is power * (1 + rest)."""
    x = x.clipped(300)  # Far beyond float32's range, and far within float64's.
    whole, count = (x * (1 / (_LN2_HIGH + _LN2_LOW))).nearest_integer()
    reduced = x - whole * _LN2_HIGH - whole * _LN2_LOW
    return x.with_bits(count + 1023 << 52), reduced * reduced.polynomial(_EXPM1)


def exp(x: Double) -> Double:
    power, rest = _exp_parts(x)
    return power * (rest + 1)


def expm1(x: Double) -> Double:
    power, rest = _exp_parts(x)
    return where(x.equals(0), x, power * rest + (power - 1))


def logistic(x: Double) -> Double:
    power, rest = _exp_parts(x)
    growth = power * (rest + 1)
    # Near zero many results are almost ties, so there it is 1/2 plus an accurate small part.
    share = where(x < -1, growth, 0.5 * (power * rest + (power - 1))) / (growth + 1)
    return where(x < -1, share, 0.5 + share)


def tanh(x: Double) -> Double:
    growth = expm1(2 * abs(x))
    return (growth / (growth + 2)).negated_where(x.is_negative)


def sinh(x: Double) -> Double:
    growth = expm1(abs(x))
    return (0.5 * (growth + growth / (growth + 1))).negated_where(x.is_negative)


def cosh(x: Double) -> Double:
    growth = exp(x)
    return 0.5 * (growth + 1 / growth)


def log(x: Double) -> Double:
    exponent = x.bits - bits.constant(math.sqrt(0.5), "float64") >> 52
    near_one = x.with_bits(x.bits - (exponent << 52))
    ratio, whole = (near_one - 1) / (near_one + 1), x.from_integer(exponent)
    value = whole * _LN2_HIGH + (whole * _LN2_LOW + ratio * (ratio * ratio).polynomial(_LOG))
    return where(x > 0, where(x.is_finite, value, x), where(x.equals(0), -np.inf, x * np.nan))


def log2(x: Double) -> Double:
    return log(x) * (1 / (_LN2_HIGH + _LN2_LOW))


def log1p(x: Double) -> Double:
    rounded = x + 1  # The quotient below undoes this rounding.
    return where(rounded.equals(1) | x.equals(np.inf), x, log(rounded) * (x / (rounded - 1)))


def _erf_of_small(x: Double) -> Double:
    return x * (x * x).polynomial(_ERF)


def _erfc_of_size(x: Double) -> Double:
    x = abs(x).clipped(12)
    scale = 1 / (x + 3)
    return exp(-(x * x)) * scale * ((x - 3) * scale).polynomial(coefficients.ERFC)


def erfc(x: Double) -> Double:
    tail = _erfc_of_size(x)
    return where(abs(x) < 0.5, 1 - _erf_of_small(x), where(x.is_negative, 2 - tail, tail))


def erf(x: Double) -> Double:
    far = (1 - _erfc_of_size(x)).negated_where(x.is_negative)
    return where(abs(x) < 0.5, _erf_of_small(x), far)


def erf_inv(x: Double) -> Double:
    place = 0.8 * (4 - log(1 - x * x)).sqrt() - 2.6
    return x * where(abs(x).equals(1), np.inf, place.polynomial(coefficients.ERF_INV))


def normal_cdf(x: Double) -> Double:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _quarter_turns(x: Double) -> tuple[jax.Array, Double]:
    """Returns n, modulo 4, and |x| - nπ/2, which is below 1. x must fit in float32.

    This is Payne and Hanek's method: only 128 bits of 2/π matter to any one exponent.
    """
    significand, exponent = bits.decompose(x.bits)
    significand, shift = bits.unsigned(significand >> 29), jnp.clip(75 - exponent, 0, 127)
    words = [np.uint64(_TWO_OVER_PI >> 64 * i & 2**64 - 1) for i in range(4)]
    near = [jnp.where(shift < 64, words[i], words[i + 1]) for i in range(3)]
    shift = bits.unsigned(shift & 63)
    low, high = (near[i] >> shift | near[i + 1] << 1 << 63 - shift for i in range(2))
    carry = (low >> 32) * significand + ((low & np.uint64(2**32 - 1)) * significand >> 32) >> 32
    high, low = high * significand + carry, low * significand  # The top two bits count turns.
    coarse = x.from_integer(bits.signed(high << 2) >> 14)
    fine = x.from_integer(bits.signed((high & 0xFFF) << 38 | low >> 26))
    rest = where(x.is_finite, (coarse + fine * 2.0**-50) * (math.pi * 2.0**-51), np.nan)
    is_small = abs(x) < 1
    return jnp.where(is_small, 0, (high >> 61) + 1 >> 1), where(is_small, abs(x), rest)


def _sine(turns: jax.Array, rest: Double) -> Double:
    square = rest * rest
    value = where(turns & 1 == 0, rest * square.polynomial(_SIN), square.polynomial(_COS))
    return value.negated_where(turns & 2 != 0)


def sin(x: Double) -> Double:
    return _sine(*_quarter_turns(x)).negated_where(x.is_negative)


def cos(x: Double) -> Double:
    turns, rest = _quarter_turns(x)
    return _sine(turns + 1, rest)


def tan(x: Double) -> Double:
    return sin(x) / cos(x)


def rsqrt(x: Double) -> Double:
    return 1 / x.sqrt()


def power(x: Double, y: Double) -> Double:
    """Returns x**y, with the special values of C's `pow`."""
    size = exp(y * log(abs(x)))
    # The last bits are in error. Without them, a power that is exactly a tie rounds to even.
    size = where(size.is_nan, size, size.with_bits(size.bits + 2**10 & -(2**11)))
    size = where(abs(x).equals(1) & ~y.is_nan, 1, size)
    whole, count = y.clipped(2.0**50).nearest_integer()
    is_whole = whole.equals(y.clipped(2.0**50))
    value = size.negated_where(x.is_negative & is_whole & (count & 1 == 1))
    value = where((x < 0) & x.is_finite & ~is_whole, np.nan, value)
    return where(y.equals(0) | x.equals(1), 1, value)


def integer_power(x: Double, exponent: int) -> Double:
    """Returns x**exponent, by squaring."""
    if exponent < 0:
        return 1 / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else x.with_bits(jnp.full_like(x.bits, x.constant(1).bits))
    even = integer_power(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def remainder(x: Double, y: Double) -> Double:
    """Returns C's `fmod`, which is exact. Both must fit in float32."""
    (left, exponent), (right, lower) = bits.decompose(x.bits), bits.decompose(y.bits)
    rest, divisor, gap = left >> 29, jnp.maximum(right >> 29, 1), exponent - lower
    for step in range(0, 277, 39):  # Long division, over all of float32's exponents.
        rest = (rest << jnp.clip(gap - step, 0, 39)) % divisor
    size = x.from_integer(rest) * x.with_bits(lower + (29 + 1023) << 52)
    value = where(abs(x) < abs(y), x, size.negated_where(x.is_negative))
    return where(x.is_finite & (abs(y) > 0), value, np.nan)
