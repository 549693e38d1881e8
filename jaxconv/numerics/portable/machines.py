"""IEEE float64 arithmetic on int64 bits: by the hardware, or in integers where it has none."""

import operator
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits, ieee

SIGN = np.int64(-(2**63))
_ROOT_BITS = 56  # Three more than a significand has, which is enough to round it.


class Machine(Protocol):
    """The four correctly rounded operations, on arrays of one shape."""

    def add(self, a: jax.Array, b: jax.Array) -> jax.Array: ...
    def multiply(self, a: jax.Array, b: jax.Array) -> jax.Array: ...
    def divide(self, a: jax.Array, b: jax.Array) -> jax.Array: ...
    def sqrt(self, a: jax.Array) -> jax.Array: ...


class Hardware:
    """A CPU's or GPU's own float64. A CPU flushes subnormals, which no float32 is near.

    Each result passes through an XOR with a zero that the compiler cannot see. So it cannot fuse
    two operations into an FMA, regroup them, or turn a division into a product or an `rsqrt`.
    """

    def __init__(self) -> None:
        self._zero = lax.optimization_barrier(jnp.zeros((), np.int64))

    def _apply(self, operation: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
        return lax.bitwise_xor(bits.of(operation(*map(bits.to_float, operands))), self._zero)

    def add(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self._apply(lax.add, a, b)

    def multiply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self._apply(lax.mul, a, b)

    def divide(self, a: jax.Array, b: jax.Array) -> jax.Array:
        # The divisor now seems to depend on a, so it is neither a constant nor a broadcast.
        return self._apply(lax.div, a, b ^ (a & self._zero))

    def sqrt(self, a: jax.Array) -> jax.Array:
        return self._apply(lax.sqrt, a)


class Integers:
    """float64 from 64-bit integer operations alone. It keeps subnormals.

    A barrier follows each result. Without them XLA takes minutes to fuse a long formula.
    """

    def add(self, a: jax.Array, b: jax.Array) -> jax.Array:
        is_larger = bits.magnitude(a) >= bits.magnitude(b)
        large, small = jnp.where(is_larger, a, b), jnp.where(is_larger, b, a)
        (left, exponent), (right, lower) = bits.decompose(large), bits.decompose(small)
        left, right = bits.unsigned(left << 10), bits.unsigned(right << 10)
        right = bits.shift_right_sticky(right, bits.unsigned(jnp.minimum(exponent - lower, 63)))
        word = jnp.where((a ^ b) < 0, left - right, left + right)
        sign = jnp.where(word == 0, a & b, large) & SIGN
        total = bits.compose(word, exponent - 10, to_odd=False) | sign
        return _unless_special(bits.is_finite(large), total, operator.add, a, b)

    def multiply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.optimization_barrier(ieee.product_bits(a, b))

    def divide(self, a: jax.Array, b: jax.Array) -> jax.Array:
        (left, exponent), (right, lower) = ieee.normalised(a), ieee.normalised(b)
        divisor = right >> 2

        def next_bit(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            quotient, rest = state
            fits = rest >= divisor
            return quotient << 1 | fits, jnp.where(fits, rest - divisor, rest) << 1

        nothing = (left ^ right) & 0  # It varies over the mesh axes of both.
        quotient, rest = lax.fori_loop(0, 58, next_bit, (nothing, left >> 2 | nothing))
        rounded = bits.compose(quotient | (rest != 0), exponent - lower - 57, to_odd=False)
        is_plain = _is_plain(a) & _is_plain(b)
        return _unless_special(is_plain, rounded | ((a ^ b) & SIGN), operator.truediv, a, b)

    def sqrt(self, a: jax.Array) -> jax.Array:
        word, exponent = ieee.normalised(a)
        odd = exponent & 1

        def next_bit(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            root, rest, word = state
            rest, trial = rest << 2 | word >> 62, root << 2 | 1
            fits = rest >= trial
            return root << 1 | fits, jnp.where(fits, rest - trial, rest), word << 2

        first = word & 0, word & 0, word >> bits.unsigned(odd)
        root, rest, _ = lax.fori_loop(0, _ROOT_BITS, next_bit, first)
        exponent = (exponent + odd) // 2 + 32 - _ROOT_BITS
        rounded = bits.compose(root | (rest != 0), exponent, to_odd=False)
        return _unless_special(_is_plain(a) & (a > 0), rounded, lax.sqrt, a)


def _is_plain(a: jax.Array) -> jax.Array:
    return bits.is_finite(a) & (bits.magnitude(a) != 0)


def _unless_special(
    is_plain: jax.Array, plain: jax.Array, operation: Callable[..., jax.Array], *operands: jax.Array
) -> jax.Array:
    """Returns `plain`, or else the zero, inf or NaN that float32 gives with finite values as ±1."""

    def narrow(a: jax.Array) -> jax.Array:
        size = jnp.where(bits.is_nan(a), np.float32(np.nan), np.float32(np.inf))
        size = jnp.where(bits.is_finite(a), _is_plain(a), size)
        return jnp.where(a < 0, -size, size)

    result = operation(*map(narrow, operands))
    zero, nan, infinity = (bits.constant(each, np.float64) for each in (0, np.nan, np.inf))
    size = jnp.where(result == 0, zero, jnp.where(jnp.isnan(result), nan, infinity))
    special = jnp.where(jnp.signbit(result), size | SIGN, size)
    return lax.optimization_barrier(jnp.where(is_plain, plain, special))
