"""`rms_norm`'s `pallas` implementation: what it supports, and the passes around its kernels."""

import jax
import jax.numpy as jnp

from jaxconv.pallas import hopper, operands
from jaxconv.pallas.norm_config import WIDEST_NORM_ROW, choose_norm_config
from jaxconv.spec import symbolic
from jaxconv.spec.geometry import INDEX_LIMIT
from jaxconv.spec.norm import NormCallSpec
from jaxconv.spec.target import Target


def why_unsupported(spec: NormCallSpec, target: Target) -> str | None:
    if not spec.is_fast_rms:
        return "the kernel is an RMS norm with fast sums; pass implementation='xla'"
    if spec.norm.channels > WIDEST_NORM_ROW:
        return (
            f"the kernel holds rows of at most {WIDEST_NORM_ROW} channels, not "
            f"{spec.norm.channels}; pass implementation='xla'"
        )
    if symbolic.is_any(spec.rows):
        return f"the kernel needs fixed sizes, not {spec.out_shape}; pass implementation='xla'"
    if spec.rows > INDEX_LIMIT // 2:
        return f"x has {spec.rows} rows, too many for 32-bit indices; split it"
    dtypes = (spec.x_dtype, spec.norm.gamma_dtype, spec.out_dtype)
    return operands.why_not_types(*dtypes) or hopper.why_not(target)


def _addressable(spec: NormCallSpec) -> int:
    return operands.addressable(spec.norm.channels, spec.x_dtype, spec.out_dtype)


def _as_rows(array: jax.Array, spec: NormCallSpec) -> jax.Array:
    rows = jnp.moveaxis(array, spec.channel_axis, -1).reshape(spec.rows, -1)
    return operands.padded_to(rows, (spec.rows, _addressable(spec)))


def _from_rows(rows: jax.Array, spec: NormCallSpec) -> jax.Array:
    others = list(spec.out_shape)
    channels = others.pop(spec.channel_axis)
    return jnp.moveaxis(rows[:, :channels].reshape(*others, channels), -1, spec.channel_axis)


def rms_norm(x: jax.Array, gamma: jax.Array, spec: NormCallSpec, target: Target) -> jax.Array:
    from jaxconv.pallas import norm_kernel  # Importing Pallas is slow.

    config = choose_norm_config(_addressable(spec))
    gamma = operands.padded_to(gamma, (config.parts * config.width,))
    y = norm_kernel.rms_norm(_as_rows(x, spec), gamma, spec, config, target.interpreter)
    return _from_rows(y, spec)


def backward(
    x: jax.Array, gamma: jax.Array, dy: jax.Array, spec: NormCallSpec, target: Target
) -> list[jax.Array]:
    """Returns the cotangents of x and gamma."""
    from jaxconv.pallas import norm_kernel

    config = choose_norm_config(_addressable(spec))
    padded = operands.padded_to(gamma, (config.parts * config.width,))
    dx, partials = norm_kernel.rms_norm_backward(
        _as_rows(x, spec), padded, _as_rows(dy, spec), spec, config, target.interpreter
    )
    dgamma = operands.sum_in_order(partials).ravel()[: len(gamma)]
    return [_from_rows(dx, spec), dgamma.astype(gamma.dtype)]
