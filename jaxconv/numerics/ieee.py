"""IEEE addition and multiplication of float32, float64 and their complex types, on any backend.

They keep subnormals, and no compiler can fuse them into an FMA, because a product is made of
integers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits, rounding
from jaxconv.spec.formats import FORMATS


def add(a: jax.Array, b: jax.Array, target: str | None = None) -> jax.Array:
    """Returns a + b, rounded to their type, or to a half-precision `target` that holds both.

    Rounding twice is harmless there: float32 has over twice the bits, and two to spare.
    """
    if a.dtype.kind == "c":
        return lax.complex(add(a.real, b.real), add(a.imag, b.imag))
    source = FORMATS[a.dtype.name]
    # Beside anything larger than this, a subnormal is under a quarter of an ULP.
    small = bits.constant(2.0 ** (source.min_exponent + source.fraction_bits + 3), a.dtype)
    least_normal = bits.constant(2.0**source.min_exponent, a.dtype)
    scale = np.array(-source.unit_exponent << source.fraction_bits, small.dtype)

    def in_units(x: jax.Array) -> jax.Array:
        magnitude = bits.magnitude(x)
        counted = bits.of(magnitude.astype(x.dtype))
        scaled = jnp.where(magnitude < least_normal, counted, magnitude + scale)
        return bits.to_float(scaled | bits.sign(x))

    units = in_units(a) + in_units(b)
    is_subnormal = jnp.abs(units) < 2.0**source.fraction_bits
    tiny = jnp.where(
        is_subnormal, jnp.abs(units).astype(small.dtype), bits.magnitude(units) - scale
    )
    sign = jnp.where(tiny == 0, bits.sign(a) & bits.sign(b), bits.sign(units))
    are_small = jnp.maximum(bits.magnitude(a), bits.magnitude(b)) < small
    return rounding.round_to(
        bits.to_float(jnp.where(are_small, tiny | sign, bits.of(a + b))), target
    )


def multiply(a: jax.Array, b: jax.Array, target: str | None = None) -> jax.Array:
    """Returns a * b, rounded once: to their type, or to a half-precision `target`."""
    if a.dtype.kind == "c":
        return lax.complex(
            add(multiply(a.real, b.real), -multiply(a.imag, b.imag)),
            add(multiply(a.real, b.imag), multiply(a.imag, b.real)),
        )
    product = product_bits(a, b, to_odd=target not in (None, a.dtype.name))
    return rounding.round_to(bits.to_float(product), target)


def product_bits(a: jax.Array, b: jax.Array, to_odd: bool = False) -> jax.Array:
    """Returns the bits of a * b, from two floats or from their bits."""
    (left, left_exponent), (right, right_exponent) = normalised(a), normalised(b)
    word = _high_word(left, right) | (left * right != 0).astype(left.dtype)
    exponent = left_exponent + right_exponent + 8 * a.dtype.itemsize
    product = bits.compose(word, exponent, to_odd=to_odd)
    infinity, nan = bits.constant(np.inf, a.dtype), bits.constant(np.nan, a.dtype)
    largest = jnp.maximum(bits.magnitude(a), bits.magnitude(b))
    special = jnp.where((largest > infinity) | (word == 0), nan, infinity)
    return jnp.where(largest < infinity, product, special) | (bits.sign(a) ^ bits.sign(b))


def _high_word(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `lax.mulhi(left, right)`, which XLA cannot compile for several devices."""
    half = 4 * left.dtype.itemsize
    (a, b), (c, d) = ((each >> half, each << half >> half) for each in (left, right))
    middle = a * d + (b * d >> half)
    return a * c + (middle >> half) + ((b * c + (middle << half >> half)) >> half)


def normalised(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `bits.decompose`'s result, with the significand unsigned and its top bit set."""
    significand, exponent = bits.decompose(x)
    zeros = lax.clz(significand | 1)
    return bits.unsigned(significand << zeros), exponent - zeros


def comparable(x: jax.Array) -> jax.Array:
    """Returns a value on the same side of zero as x, which no backend flushes."""
    least_normal = bits.constant(2.0 ** FORMATS[x.dtype.name].min_exponent, x.dtype)
    magnitude = bits.magnitude(x)
    raised = jnp.where(magnitude == 0, 0, jnp.maximum(magnitude, least_normal))
    return bits.to_float(raised | bits.sign(x))
