"""One addition of a tensor core, in 32-bit integers, so that it has the same bits everywhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits
from jaxconv.spec.accumulate.tensor_cores import Unit
from jaxconv.spec.formats import FORMATS

_OPERAND_BITS = 10  # The fraction bits of the widest operand.
_TERM_BITS = 30  # Those of a term before it is aligned. A product is below 4.
_NO_EXPONENT = -1000  # That of a zero, which takes no part in the alignment.


class Operand(NamedTuple):
    """Values as significand * 2**exponent.

    Attributes:
      kind: inf and NaN as they are, and the sign of any other value: 1, 0 or -1.
    """

    significand: jax.Array
    exponent: jax.Array
    kind: jax.Array


def _split(values: jax.Array, fraction_bits: int, least_exponent: int) -> Operand:
    integer, unit = bits.decompose(values)
    exponent = jnp.maximum(unit + 23, least_exponent)
    significand = bits.unsigned(integer) >> bits.unsigned(exponent - fraction_bits - unit)
    sign = jnp.where(integer == 0, 0, jnp.where(bits.of(values) < 0, -1, 1)).astype(np.float32)
    exponent = jnp.where(integer == 0, _NO_EXPONENT, exponent)
    return Operand(significand, exponent, jnp.where(bits.is_finite(values), sign, values))


def operand(values: jax.Array, format: str) -> Operand:
    """Splits float32 values that fit in a format. Its subnormals are not normalised."""
    return _split(values, _OPERAND_BITS, FORMATS[format].min_exponent)


def add_block(c: jax.Array, a: Operand, b: Operand, is_term: jax.Array, unit: Unit) -> jax.Array:
    """Returns c plus the products along the first axis. a and b are zero where there is no term."""
    addend, exponents = _split(c, 23, FORMATS["float32"].min_exponent), a.exponent + b.exponent
    top = jnp.maximum(jnp.maximum(exponents.max(0), addend.exponent), unit.least_exponent)

    def aligned(significand: jax.Array, fraction_bits: int, exponent: jax.Array) -> jax.Array:
        dropped = top - exponent + (_TERM_BITS - unit.kept_bits)
        return significand << (_TERM_BITS - fraction_bits) >> bits.unsigned(dropped)

    products = aligned(a.significand * b.significand, 2 * _OPERAND_BITS, exponents)
    own, kinds = aligned(addend.significand, 23, addend.exponent), a.kind * b.kind
    # The sum can need 33 bits with its sign, so each sign has its own.
    up, down = (
        jnp.where(kinds == sign, products, 0).sum(0, np.uint32)
        + jnp.where(addend.kind == sign, own, 0)
        for sign in (1, -1)
    )
    size = _rounded(jnp.maximum(up, down) - jnp.minimum(up, down), top - unit.kept_bits, unit)
    finite = bits.to_float(size | jnp.where((up < down) & (size != 0), np.int32(-(2**31)), 0))
    special = jnp.where(is_term, kinds, 0).sum(0) + addend.kind
    return jnp.where(bits.is_finite(special), finite, special)


def _rounded(word: jax.Array, exponent: jax.Array, unit: Unit) -> jax.Array:
    """Returns the float32 bits of word * 2**exponent, rounded to the unit's result."""
    accumulator, length = FORMATS[unit.accumulator], 32 - bits.signed(lax.clz(word))
    dropped = jnp.maximum(length - 1 - unit.result_bits, accumulator.unit_exponent - exponent)
    dropped = jnp.clip(dropped, 0, 31)
    kept = word >> bits.unsigned(dropped)
    if unit.rounding == "nearest":
        rest = jnp.where(dropped == 0, 0, word << bits.unsigned(32 - dropped))
        kept += ((rest | (kept & 1)) > np.uint32(2**31)).astype(np.uint32)
    size = bits.compose(kept, exponent + dropped, to_odd=False)
    largest, infinity = (bits.constant(each, np.float32) for each in (accumulator.largest, np.inf))
    return jnp.where(size > largest, infinity, size)
