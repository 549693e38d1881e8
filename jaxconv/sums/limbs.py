"""A wide fixed-point accumulator for each output: limb k is an int32 whose unit is 256**k."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits


def headroom(terms: int) -> int:
    """Returns how many limbs above the products' a carry can reach: two for every 16 bits."""
    return 2 * max(-(-terms.bit_length() // 16), 1)


def rounded_up[T: (int, jax.Array)](count: T, dtype: str) -> T:
    """Returns a count of limbs that fills whole words of `dtype`, as `to_float` needs."""
    return -(-count // np.dtype(dtype).itemsize) * np.dtype(dtype).itemsize


def clear(limbs: jax.Array, count: jax.Array) -> jax.Array:
    """Zeroes only the first limbs, in fours: most data needs few of them."""
    zeros = jnp.zeros((4, *limbs.shape[1:]), limbs.dtype)
    return lax.fori_loop(
        np.int32(0),
        count // 4,
        lambda i, limbs: lax.dynamic_update_slice_in_dim(limbs, zeros, 4 * i, 0),
        limbs,
    )


def add(limbs: jax.Array, products: jax.Array, first: jax.Array, spare: int) -> jax.Array:
    """Adds one of `products`, each at most 2**30, to each limb from `first` on.

    If `spare` limbs above are given, each limb then passes its upper half two limbs up, which
    leaves room for the next product.
    """

    def padded(array: jax.Array, low: int, high: int) -> jax.Array:
        return jnp.pad(array, [(low, high)] + [(0, 0)] * (array.ndim - 1))

    window = lax.dynamic_slice_in_dim(limbs, first, len(products) + spare) + padded(
        products, 0, spare
    )
    if spare:
        carries = window[:-2] >> 16
        window = window - padded(carries << 16, 0, 2) + padded(carries, 2, 0)
    return lax.dynamic_update_slice_in_dim(limbs, window, first, 0)


def add_over(limbs: jax.Array, count: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    """Returns the sum over devices. Each first carries its limbs into bytes, to avoid overflow."""

    def add_four(i: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (limbs, carry), digits = state, []
        for limb in lax.dynamic_slice_in_dim(limbs, 4 * i, 4):
            digits.append((limb + carry) & 0xFF)
            carry = (limb + carry) >> 8
        total = lax.psum(jnp.stack(digits), mesh_axes)
        return lax.dynamic_update_slice_in_dim(limbs, total, 4 * i, 0), carry

    return lax.fori_loop(np.int32(0), count // 4, add_four, (limbs, jnp.zeros_like(limbs[0])))[0]


def to_float(
    limbs: jax.Array, count: jax.Array, exponent: jax.Array, dtype: str, *, to_odd: bool
) -> jax.Array:
    """Returns the value of `count` limbs, times 2**exponent, rounded once. An exact zero is +0.

    It carries upward to make two's complement words, and keeps the highest that is more than an
    extension of the sign, with the one below it and whether any bit is set below that.
    """
    size = np.dtype(dtype).itemsize
    width, word_type = 8 * size, np.dtype(f"int{8 * size}")

    def step(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        carry, below, below_sticky, high, low, place = state
        word = jnp.zeros_like(below)
        for byte, limb in enumerate(lax.dynamic_slice_in_dim(limbs, index * size, size)):
            word |= ((limb + carry) & 0xFF).astype(word_type) << (8 * byte)
            carry = (limb + carry) >> 8
        word = lax.optimization_barrier(word)
        is_new = word != below >> (width - 1)
        return (
            carry,
            word,
            # The last bit is a sticky bit for the lower words. It is far below any rounding.
            word | (below_sticky != 0),
            jnp.where(is_new, word, high),
            jnp.where(is_new, below_sticky, low),
            jnp.where(is_new, index, place),
        )

    zeros, zero_words = (jnp.zeros(limbs.shape[1:], each) for each in (np.int32, word_type))
    state = (zeros, zero_words, zero_words, zero_words, zero_words, zeros)
    *_, high, low, place = lax.fori_loop(np.int32(0), count // size, step, state)
    negative = high < 0
    high = bits.unsigned(jnp.where(negative, ~high + (low == 0), high))
    low = bits.unsigned(jnp.where(negative, -low, low))
    # The two words hold at least `width` significant bits, so the top ones fill a word.
    shift = lax.clz(high)
    half, rest = shift // 2, shift - shift // 2  # A shift by the whole width is undefined.
    word = (high << half << rest) | (low >> (width // 2 - half) >> (width // 2 - rest))
    word |= (low << half << rest != 0).astype(word.dtype)
    unit = (exponent + width * place).astype(word_type) - bits.signed(shift)
    magnitude = bits.compose(word, unit, to_odd=to_odd)
    return bits.to_float(jnp.where(negative, magnitude | np.iinfo(word_type).min, magnitude))
