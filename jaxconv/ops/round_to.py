"""`round_to`, and the final rounding of a whole result."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv.numerics import arithmetic, bits, epilogue, noise, placement, quantization
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import arrays
from jaxconv.ops.quantized import carriers
from jaxconv.ops.rules import mapped
from jaxconv.spec import checks, formats
from jaxconv.spec.numerics import ROUNDING_MODES, Numerics, RoundingName


def round_to(
    x: ArrayLike,
    format: DTypeLike,
    *,
    rounding: RoundingName = "nearest",
    saturate: bool = False,
    key: jax.Array | None = None,
) -> jax.Array:
    """Rounds x to a format, once, and keeps its dtype. The gradient is straight-through.

    The bits are the same on every backend, and under `jit`. Subnormals are kept.

    Args:
      x: A floating-point array whose dtype can hold the rounded values.
      format: A floating-point dtype or its name, "tf32", or "xf32" (which truncates). Or "int8",
        "uint8", "int4" or "uint4", which always saturate.
      rounding: "nearest" (ties to even), "toward_zero" or "stochastic".
      saturate: Whether to clamp to the largest finite value. Otherwise an overflow is inf, or NaN
        in a format with no inf.
      key: A random key, for stochastic rounding. The other modes do not read it.
    """
    given, x = str(getattr(x, "dtype", "")), arrays.as_operand("x", x)
    dtype = formats.array_dtype("x", x)
    own = given if given in formats.READ_AS else dtype
    target = formats.dtype_name("format", format, (*formats.FORMATS, *formats.INTEGER_FORMATS))
    if target in formats.INTEGER_FORMATS:
        if own not in formats.ARITHMETIC_DTYPES:
            raise ValueError(f"x's dtype, {own}, cannot hold {target}; pass x.astype('float32').")
        checks.choice("rounding", rounding, ROUNDING_MODES)
        words = arrays.key_words(key, rounding, x.shape)
        return _to_integers(x, *([] if words is None else [words]), format=target, mode=rounding)
    changes_nothing = formats.fits(own, target) and saturate is False
    if not (changes_nothing or formats.fits(target, own)):
        raise ValueError(
            f"format={target!r} has values that x's dtype, {own}, cannot hold; pass "
            f"x.astype({formats.promote(dtype, target)!r})."
        )
    numerics = Numerics(
        accumulate="exact",  # Asks for portable arithmetic.
        round_result=dtype if changes_nothing else target,
        out_dtype=dtype,
        rounding=rounding,
        saturate=saturate,
    )
    words = arrays.key_words(key, rounding, x.shape)
    return arrays.stored(_round_to(x, *([] if words is None else [words]), numerics=numerics), own)


def store(value: jax.Array, key: jax.Array | None, numerics: Numerics) -> jax.Array:
    """Returns a whole array of float32 or wider, rounded and stored as `numerics` says."""
    return epilogue.straight_through_store(value, _noise_for(value, key), numerics)


def _noise_for(value: jax.Array, key: jax.Array | None) -> jax.Array | None:
    return noise.for_array(key, value.shape, placement.explicit_sharding(jax.typeof(value)))


@mapped.straight_through
def _to_integers(
    x: jax.Array, key: jax.Array | None = None, *, format: str, mode: str
) -> jax.Array:
    wide = arithmetic.convert(bits.unfolded(lax.stop_gradient(x)), formats.widened(x.dtype.name))
    whole = quantization.to_integers(wide, None, format, mode, _noise_for(x, key))
    rounded = jnp.where(bits.is_nan(wide), wide, whole.astype(wide.dtype))
    return carriers.with_tangent_of(arithmetic.convert(rounded, x.dtype.name), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _straight_through(x: jax.Array, key: jax.Array | None, numerics: Numerics) -> jax.Array:
    return store(arithmetic.convert(bits.unfolded(x), formats.widened(x.dtype.name)), key, numerics)


@_straight_through.defjvp
def _(numerics: Numerics, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    rounded = _straight_through(*primals, numerics)
    return rounded, placement.like(tangents[0], jax.typeof(rounded))


@mapped.straight_through
def _round_to(x: jax.Array, key: jax.Array | None = None, *, numerics: Numerics) -> jax.Array:
    return _straight_through(x, key, numerics)
