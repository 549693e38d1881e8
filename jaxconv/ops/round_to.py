"""`round_to`, and the final rounding of a whole result."""

import functools

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxconv.numerics import arithmetic, epilogue, noise, placement
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import arrays
from jaxconv.ops.rules import mapped
from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics, RoundingName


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
      format: A floating-point dtype or its name, "tf32", or "xf32" (which truncates).
      rounding: "nearest" (ties to even), "toward_zero" or "stochastic".
      saturate: Whether to clamp to the largest finite value. Otherwise an overflow is inf, or NaN
        in a format with no inf.
      key: A random key, for stochastic rounding. The other modes do not read it.
    """
    x = arrays.as_array("x", x)
    dtype, target = formats.array_dtype("x", x), formats.format_name("format", format)
    changes_nothing = formats.fits(dtype, target) and saturate is False
    if not (changes_nothing or formats.fits(target, dtype)):
        raise ValueError(
            f"format={target!r} has values that x's dtype, {dtype}, cannot hold; pass "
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
    return _round_to(x, *([] if words is None else [words]), numerics=numerics)


def store(value: jax.Array, key: jax.Array | None, numerics: Numerics) -> jax.Array:
    """Returns a whole array of float32 or wider, rounded and stored as `numerics` says."""
    bits = noise.for_array(key, value.shape, placement.explicit_sharding(jax.typeof(value)))
    return epilogue.straight_through_store(value, bits, numerics)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _straight_through(x: jax.Array, key: jax.Array | None, numerics: Numerics) -> jax.Array:
    return store(arithmetic.convert(x, formats.widened(x.dtype.name)), key, numerics)


@_straight_through.defjvp
def _(numerics: Numerics, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    rounded = _straight_through(*primals, numerics)
    return rounded, placement.like(tangents[0], jax.typeof(rounded))


@mapped.straight_through
def _round_to(x: jax.Array, key: jax.Array | None = None, *, numerics: Numerics) -> jax.Array:
    return _straight_through(x, key, numerics)
