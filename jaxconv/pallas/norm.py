"""`rms_norm`'s `pallas` implementation: what it supports, and the passes around its kernels."""

import jax
import jax.numpy as jnp

from jaxconv.pallas import operands
from jaxconv.pallas.config import WIDEST_NORM_ROW, choose_norm_config
from jaxconv.pallas.target import Target
from jaxconv.spec.geometry import INDEX_LIMIT
from jaxconv.spec.norm import RmsNormSpec


def why_unsupported(spec: RmsNormSpec, target: Target) -> str | None:
    if spec.norm.channels > WIDEST_NORM_ROW:
        return (
            f"the kernel holds rows of at most {WIDEST_NORM_ROW} channels, not "
            f"{spec.norm.channels}; pass implementation='xla'"
        )
    if spec.rows > INDEX_LIMIT // 2:
        return f"x has {spec.rows} rows, too many for 32-bit indices; split it"
    dtypes = (spec.x_dtype, spec.norm.gamma_dtype, spec.out_dtype)
    return operands.why_not_types(*dtypes) or target.why_not_hopper()


def rms_norm(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec, target: Target) -> jax.Array:
    from jaxconv.pallas import norm_kernel  # Importing Pallas is slow.

    channels = operands.addressable(spec.norm.channels, spec.x_dtype, spec.out_dtype)
    config, x = choose_norm_config(channels), jnp.moveaxis(x, spec.channel_axis, -1)
    rows = operands.padded_to(x.reshape(spec.rows, -1), (spec.rows, channels))
    gamma = operands.padded_to(gamma, (config.parts * config.width,))
    y = norm_kernel.rms_norm(rows, gamma, spec, config, target.interpreter)
    return jnp.moveaxis(y[:, : spec.norm.channels].reshape(x.shape), -1, spec.channel_axis)
