"""Operations on the bits of floats. Unlike XLA's CPU arithmetic, they never flush subnormals.

Those that only read a float32 or float64 also take its bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxconv.spec import formats
from jaxconv.spec.formats import FORMATS

_LEAST_NORMAL_FLOAT32 = 2.0**-126
_FLOAT32_UNIT = 2.0**-149


def of(x: jax.Array) -> jax.Array:
    """Returns the bits of floats, as signed integers."""
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def unfolded[T](arrays: T) -> T:
    """Returns a tree's arrays behind barriers, so that XLA does not fold them as constants.

    It would fold the bitcast of a transposed constant, inside a nested `jit`, in the wrong order.
    """
    return jax.tree.map(lax.optimization_barrier, arrays)


def constant(value: float, dtype: DTypeLike) -> np.ndarray:
    """Returns the bits of a value in a floating-point type, or in one as wide as an integer."""
    if np.dtype(dtype).kind == "i":
        dtype = f"float{8 * np.dtype(dtype).itemsize}"
    return np.array(value, dtype).view(f"int{8 * np.dtype(dtype).itemsize}")


def to_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, f"float{8 * bits.dtype.itemsize}")


def unsigned(bits: jax.Array) -> jax.Array:
    return bits.astype(f"uint{8 * bits.dtype.itemsize}")


def signed(bits: jax.Array) -> jax.Array:
    return bits.astype(f"int{8 * bits.dtype.itemsize}")


def magnitude(x: jax.Array) -> jax.Array:
    """Returns the bits of |x|. They sort as the values do, with inf and then NaN at the top."""
    bits = of(x)
    return bits & np.iinfo(bits.dtype).max


def sign(x: jax.Array) -> jax.Array:
    """Returns the bits of x with all but the sign bit cleared."""
    return of(x) ^ magnitude(x)


def is_nan(x: jax.Array) -> jax.Array:
    return magnitude(x) > constant(np.inf, x.dtype)


def is_finite(x: jax.Array) -> jax.Array:
    return magnitude(x) < constant(np.inf, x.dtype)


def decompose(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns integers such that a finite float32 or float64 |x| is significand * 2**exponent."""
    source, bits = FORMATS[f"float{8 * x.dtype.itemsize}"], magnitude(x)
    binade = jnp.maximum(bits >> source.fraction_bits, 1) - 1
    return bits - (binade << source.fraction_bits), binade + source.unit_exponent


def compose(word: jax.Array, exponent: jax.Array, *, to_odd: bool) -> jax.Array:
    """Returns the bits of word * 2**exponent, rounded once to a float as wide as `word`.

    `word` is unsigned. If the caller dropped any bits, its last must be a sticky bit, at least two
    places below the last bit kept. `to_odd` rounds to odd, which avoids double rounding later.
    """
    width = 8 * word.dtype.itemsize
    target = FORMATS[f"float{width}"]
    zeros = jnp.minimum(lax.clz(word), width - 1)
    binade = exponent + (width - 1 - target.min_exponent) - signed(zeros)
    dropped = width - 3 - target.fraction_bits + jnp.maximum(-binade, 0)
    quarters = shift_right_sticky(word << zeros, unsigned(jnp.minimum(dropped, width - 1)))
    nearest = (quarters + 1 + ((quarters >> 2) & 1)) >> 2
    kept = shift_right_sticky(quarters, 2) if to_odd else nearest
    # The leading bit of `kept` adds one to the exponent field, unless it is subnormal.
    field = unsigned(jnp.clip(binade, 0, 2 * target.max_exponent))
    limit = (constant(np.inf, target.dtype) - to_odd).astype(word.dtype)
    return signed(
        jnp.where(word == 0, 0, jnp.minimum((field << target.fraction_bits) + kept, limit))
    )


def shift_right_sticky(word: jax.Array, count: jax.Array | int) -> jax.Array:
    """Returns word >> count, with the last bit set if any set bit was shifted out."""
    kept = word >> count
    return kept | ((kept << count) != word).astype(word.dtype)


def recast(x: jax.Array, dtype: str) -> jax.Array:
    """Returns values that fit in `dtype` as that type, keeping subnormals, with one NaN payload."""
    if x.dtype == "bfloat16":
        x = to_float(of(x).astype(np.int32) << 16)
    elif x.dtype == formats.E8M0:
        code = unsigned(of(x)).astype(np.int32)
        x = to_float((code << 23) | jnp.where((code == 0) | (code == 255), np.int32(1 << 22), 0))
    elif x.dtype.itemsize < 4:
        x = x.astype(np.float32)  # Their subnormals are normal in float32.
    if x.dtype != formats.widened(dtype):
        x = _to_float64(x) if dtype == "float64" else _to_float32(x)
    if dtype == formats.E8M0:
        return lax.bitcast_convert_type((of(x) >> 23).astype(np.uint8), dtype)
    if FORMATS[dtype].specials == "finite":
        return jnp.where(is_nan(x), 0, x).astype(dtype)
    bits = (of(x) >> 16).astype(np.int16) if dtype == "bfloat16" else of(x.astype(dtype))
    return lax.bitcast_convert_type(jnp.where(is_nan(x), constant(np.nan, dtype), bits), dtype)


def _to_float64(x: jax.Array) -> jax.Array:
    tiny = magnitude(x).astype(np.float64) * _FLOAT32_UNIT
    is_tiny = magnitude(x) < constant(_LEAST_NORMAL_FLOAT32, x.dtype)
    return jnp.where(is_tiny, jnp.where(of(x) < 0, -tiny, tiny), x.astype(np.float64))


def _to_float32(x: jax.Array) -> jax.Array:
    plain = x.astype(np.float32)
    tiny = (jnp.abs(x) * (1 / _FLOAT32_UNIT)).astype(np.int32) | sign(plain)
    return to_float(jnp.where(jnp.abs(x) < _LEAST_NORMAL_FLOAT32, tiny, of(plain)))
