"""Rounding that no compiler can skip.

XLA may drop a narrowing cast that is followed by a widening one, and `reduce_precision` flushes
subnormals. Integer operations on the bits do neither, and they also run in kernels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits
from jaxconv.spec import formats
from jaxconv.spec.formats import FORMATS, Format

NOISE_BITS = 32


class _Integers(Format):
    """A format whose subnormals are the integers."""

    @property
    def min_exponent(self) -> int:
        return self.fraction_bits


_INTEGERS = _Integers("integers", 8, 16, np.dtype(np.float32))


def round_to(
    x: jax.Array,
    target: str | None,
    mode: str = "nearest",
    saturate: bool = False,
    noise: jax.Array | None = None,
) -> jax.Array:
    """Returns float32 or float64 values rounded once to `target`, in the same dtype.

    Stochastic rounding takes a uniform uint32 for each element in `noise`.
    """
    if target not in FORMATS:
        return x
    if target == formats.E8M0:
        return _to_power_of_two(x, mode, saturate, noise)
    source = FORMATS[x.dtype.name]
    to = source if source.fits_in(FORMATS[target]) else FORMATS[target]
    if to is source and not saturate:
        return x
    if to.truncates and mode == "nearest":
        mode = "toward_zero"
    magnitude = bits.magnitude(x)
    if to is source:
        rounded = magnitude
    elif mode == "nearest":
        rounded = _nearest(magnitude, source, to)
    else:
        rounded = _truncated(magnitude, source, to, noise if mode == "stochastic" else None)
    rounded = _within_range(rounded, magnitude, source, to, saturate, mode == "toward_zero")
    result = rounded | bits.sign(x)
    return bits.to_float(jnp.where(rounded == 0, 0, result) if to.specials == "fnuz" else result)


def to_integer(x: jax.Array, mode: str = "nearest", noise: jax.Array | None = None) -> jax.Array:
    """Returns floats rounded once to whole numbers, in the same dtype, if they are below 2**16."""
    source, magnitude = FORMATS[x.dtype.name], bits.magnitude(x)
    if mode == "nearest":
        rounded = _nearest(magnitude, source, _INTEGERS)
    else:
        rounded = _truncated(magnitude, source, _INTEGERS, noise if mode == "stochastic" else None)
    is_small = magnitude < bits.constant(2.0**_INTEGERS.min_exponent, x.dtype)
    return bits.to_float(jnp.where(is_small, rounded, magnitude) | bits.sign(x))


def _to_power_of_two(x: jax.Array, mode: str, saturate: bool, noise: jax.Array | None) -> jax.Array:
    """Rounds to E8M0. A tie goes up, and negative values and zero are NaN."""
    source, target = FORMATS[x.dtype.name], FORMATS[formats.E8M0]
    least, nan = (bits.constant(value, x.dtype) for value in (target.smallest, np.nan))
    magnitude = jnp.maximum(bits.magnitude(x), least)
    # The least value is subnormal in float32, so its step is its own size.
    if source.min_exponent > target.min_exponent:
        step = jnp.where(magnitude < 2 * least, least, 2 * least)
    else:
        step = jnp.full_like(magnitude, 1 << source.fraction_bits)
    down = magnitude & -step
    rest = jnp.where(step < 1 << source.fraction_bits, 2 * (magnitude - down), magnitude - down)
    goes_up: jax.Array | bool = mode == "nearest" and rest >= 1 << (source.fraction_bits - 1)
    if mode == "stochastic":
        assert noise is not None
        spare = NOISE_BITS - source.fraction_bits
        goes_up = (rest << spare if spare > 0 else rest >> -spare).astype(np.uint32) > ~noise
    rounded = jnp.where(goes_up, down + step, down)
    rounded = _within_range(rounded, magnitude, source, target, saturate, mode == "toward_zero")
    is_zero = bits.magnitude(x) == 0
    has_value = jnp.where(is_zero, saturate, bits.of(x) >= 0)
    return bits.to_float(jnp.where(has_value, rounded, nan))


def _nearest(magnitude: jax.Array, source: Format, target: Format) -> jax.Array:
    """Rounds to nearest, ties to even. A carry out of the fraction increments the exponent."""
    has_own_subnormals = target.min_exponent > source.min_exponent
    dropped: jax.Array | int = source.fraction_bits - target.fraction_bits
    if has_own_subnormals:
        dropped = dropped + jnp.minimum(_lost_bits(magnitude, source, target), target.fraction_bits)
    # With the whole fraction dropped, the last bit kept is the implicit one.
    odd = ((magnitude | (1 << source.fraction_bits)) >> dropped) & 1
    rounded = (magnitude + ((1 << (dropped - 1)) - 1) + odd) >> dropped << dropped
    if not has_own_subnormals:
        return rounded
    smallest, half = (bits.constant(target.smallest / n, source.dtype) for n in (1, 2))
    return jnp.where(magnitude > half, jnp.maximum(rounded, smallest), 0)


def _lost_bits(magnitude: jax.Array, source: Format, target: Format) -> jax.Array:
    """Returns how many binades each value lies below the target's normal range."""
    exponent = jnp.maximum(magnitude >> source.fraction_bits, 1) - source.max_exponent
    return jnp.maximum(target.min_exponent - exponent, 0)


def _truncated(
    magnitude: jax.Array, source: Format, target: Format, noise: jax.Array | None
) -> jax.Array:
    """Adds `noise` just below the last bit that is kept, and rounds toward zero."""
    dropped = source.fraction_bits - target.fraction_bits + _lost_bits(magnitude, source, target)
    underflows = dropped > source.fraction_bits
    step = 1 << jnp.minimum(dropped, source.fraction_bits)
    down = jnp.where(underflows, 0, magnitude & -step)
    if noise is None:
        return down
    up = jnp.where(underflows, bits.constant(target.smallest, source.dtype), down + step)
    rest = jnp.where(underflows, bits.decompose(bits.to_float(magnitude))[0], magnitude - down)
    last = 8 * magnitude.dtype.itemsize - 1
    share = rest >> jnp.clip(dropped - NOISE_BITS, 0, last) << jnp.maximum(NOISE_BITS - dropped, 0)
    return jnp.where(share.astype(np.uint32) > ~noise, up, down)


def _within_range(
    rounded: jax.Array,
    magnitude: jax.Array,
    source: Format,
    target: Format,
    saturate: bool,
    toward_zero: bool,
) -> jax.Array:
    infinity, nan, largest = (
        bits.constant(value, source.dtype) for value in (np.inf, np.nan, target.largest)
    )
    beyond = {"ieee": infinity, "finite": largest}.get(target.specials, nan)
    overflow = largest if saturate or toward_zero else beyond
    rounded = jnp.where(rounded > largest, overflow, rounded)
    # Saturation clamps inf too, except in the fnuz formats, whose hardware makes it NaN.
    from_infinity = largest if saturate and target.specials != "fnuz" else beyond
    if from_infinity != overflow:
        rounded = jnp.where(magnitude == infinity, from_infinity, rounded)
    return jnp.where(magnitude > infinity, magnitude, rounded)


def cast(x: jax.Array, dtype: str) -> jax.Array:
    """Returns x as `dtype`, rounded once. The caller needs a barrier to stop XLA undoing it."""
    if x.dtype != dtype and dtype in FORMATS and formats.itemsize(dtype) == 1:
        return portable_cast(x, dtype)  # XLA would round to float16 on the way.
    if x.dtype == np.float64 and dtype in formats.HALF_DTYPES:
        x = round_to(x, dtype)  # XLA would round to float32 on the way.
    return x.astype(dtype)


def portable_cast(x: jax.Array, dtype: str) -> jax.Array:
    """Returns x as `dtype`, rounded to nearest, with the same bits on every backend."""
    if dtype not in FORMATS:
        return x.astype(dtype)
    return bits.recast(round_to(bits.recast(x, formats.widened(x.dtype.name)), dtype), dtype)


def round_operand(x: jax.Array, target: str | None, dtype: str) -> jax.Array:
    """Returns the values of x rounded to `target`, in a `dtype` that holds them."""
    if formats.after_rounding(x.dtype.name, target) == x.dtype.name:
        return x.astype(dtype)
    return round_to(x.astype(formats.widened(x.dtype.name)), target).astype(dtype)


def bfloat16_terms(array: jax.Array, name: str) -> list[jax.Array]:
    """Returns bfloat16 terms of one sign that add up to float32 values in the format `name`."""
    terms = []
    for _ in range(0 if formats.fits(name, "bfloat16") else 1 if formats.fits(name, "tf32") else 2):
        top = (array.view(jnp.uint32) & jnp.uint32(0xFFFF0000)).view(jnp.float32)
        terms.append(top)
        array = jnp.where(jnp.isinf(array), 0, array - top)
    return [each.astype(jnp.bfloat16) for each in (*terms, array)]


def cast_tangent(tangent: jax.Array, dtype: str) -> jax.Array:
    """Returns a linear cast whose rounding XLA cannot skip, forwards or transposed."""
    if tangent.dtype == dtype:
        return tangent
    if formats.itemsize(dtype) < tangent.dtype.itemsize:
        return lax.optimization_barrier(tangent.astype(dtype))
    return lax.optimization_barrier(tangent).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def convert(x: jax.Array, dtype: str) -> jax.Array:
    """Returns `cast`'s result with a straight-through gradient. XLA cannot skip the rounding."""
    return lax.optimization_barrier(cast(lax.optimization_barrier(x), dtype))


@convert.defjvp
def _(
    dtype: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return convert(primals[0], dtype), cast_tangent(tangents[0], dtype)
