"""Accepting what callers pass as arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        shown = f"an array of {value.dtype}" if hasattr(value, "dtype") else repr(value)[:60]
        raise TypeError(f"{name} is {shown}; pass a JAX or NumPy array of floats.") from error


def require_x64_for(**dtypes: str) -> None:
    for name, dtype in dtypes.items():
        if dtype == "float64" and not jax.config.jax_enable_x64:
            raise ValueError(
                f"{name}='float64' needs JAX's 64-bit mode; make the call inside "
                "`with jax.enable_x64():`, or set JAX_ENABLE_X64=1."
            )
