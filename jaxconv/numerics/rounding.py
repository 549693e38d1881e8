"""Rounding that no compiler can skip.

XLA may drop a narrowing cast that is followed by a widening one, and `reduce_precision` flushes
subnormals. Integer operations on the bits have neither fault, and they also run in kernels.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.spec import formats
from jaxconv.spec.formats import FORMATS, Format


def round_nearest(x: jax.Array, target: str | None) -> jax.Array:
    """Rounds float32 or float64 values to `target` once, ties to even, and keeps their dtype."""
    source = FORMATS[x.dtype.name]
    if target is None or source.fits_in(FORMATS[target]):
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    magnitude = bits & np.iinfo(bits.dtype).max
    rounded = _round_magnitude(magnitude, source, FORMATS[target])
    return lax.bitcast_convert_type(rounded | (bits ^ magnitude), x.dtype)


def _round_magnitude(magnitude: jax.Array, source: Format, target: Format) -> jax.Array:
    """The bits of non-negative floats sort as their values do, and carries reach the exponent."""

    def bits_of(value: float) -> np.ndarray:
        return np.array(value, source.dtype).view(magnitude.dtype)

    has_own_subnormals = target.min_exponent > source.min_exponent
    dropped: jax.Array | int = source.fraction_bits - target.fraction_bits
    if has_own_subnormals:
        exponent = (magnitude >> source.fraction_bits) - source.max_exponent
        lost = jnp.maximum(target.min_exponent - exponent, 0)
        dropped = dropped + jnp.minimum(lost, target.fraction_bits)
    # With the whole fraction dropped, the last bit kept is the implicit one.
    odd = ((magnitude | (1 << source.fraction_bits)) >> dropped) & 1
    rounded = (magnitude + ((1 << (dropped - 1)) - 1) + odd) >> dropped << dropped
    if has_own_subnormals:
        smallest = bits_of(target.smallest)
        rounded = jnp.where(
            magnitude > bits_of(target.smallest / 2), jnp.maximum(rounded, smallest), 0
        )
    infinity = bits_of(np.inf)
    rounded = jnp.where(rounded > bits_of(target.largest), infinity, rounded)
    return jnp.where(magnitude > infinity, magnitude, rounded)


def cast(x: jax.Array, dtype: str) -> jax.Array:
    """Converts with one rounding. The caller keeps XLA from undoing it, with a barrier."""
    if x.dtype == np.float64 and dtype in formats.HALF_DTYPES:
        x = round_nearest(x, dtype)  # XLA would round to float32 on the way.
    return x.astype(dtype)


def round_operand(x: jax.Array, target: str | None, dtype: str) -> jax.Array:
    """Step 1: the values of x rounded to `target`, in a `dtype` that holds them."""
    if formats.after_rounding(x.dtype.name, target) == x.dtype.name:
        return x.astype(dtype)
    wide = x.astype(formats.promote(x.dtype.name, "float32"))
    return round_nearest(wide, target).astype(dtype)


def cast_tangent(tangent: jax.Array, dtype: str) -> jax.Array:
    """A linear cast whose narrow side XLA must really compute, forwards and transposed."""
    if tangent.dtype == dtype:
        return tangent
    if formats.itemsize(dtype) < tangent.dtype.itemsize:
        return lax.optimization_barrier(tangent.astype(dtype))
    return lax.optimization_barrier(tangent).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def convert(x: jax.Array, dtype: str) -> jax.Array:
    """`cast` for values that leave jaxconv: it cannot be skipped, and it has a gradient."""
    return lax.optimization_barrier(cast(lax.optimization_barrier(x), dtype))


@convert.defjvp
def _(dtype: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return convert(primals[0], dtype), cast_tangent(tangents[0], dtype)
