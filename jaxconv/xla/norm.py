"""`rms_norm` in pure JAX."""

import jax

from jaxconv.numerics import arithmetic, epilogue, norm
from jaxconv.spec.norm import RmsNormSpec


def unrounded(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    """From arrays of the type that it computes in, to a result of that type."""
    value = norm.normalise(x, gamma, spec.norm, (spec.channel_axis,))
    return epilogue.activate(value, spec.activation)


def plain(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    wide = spec.epilogue_dtype
    value = unrounded(x.astype(wide), gamma.astype(wide), spec)
    return arithmetic.NATIVE.convert(value, spec.out_dtype)


def tuned(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec, platform: str) -> jax.Array:
    return plain(x, gamma, spec)
