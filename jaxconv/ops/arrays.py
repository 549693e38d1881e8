"""Converts and checks the arrays and random keys that callers pass."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics import arithmetic, noise
from jaxconv.spec import formats, symbolic


def as_array(name: str, value: object) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        shown = f"an array of {value.dtype}" if hasattr(value, "dtype") else repr(value)[:60]
        fix = "pass a JAX or NumPy array of numbers"
        if hasattr(value, "dequantize"):
            shown, fix = "a Quantized", f"pass {name}.dequantize()"
        raise TypeError(f"{name} is {shown}; {fix}.") from error


def as_readable(name: str, value: object) -> jax.Array:
    """Returns an array that XLA can read. It cannot read fp6, so that is widened on the host."""
    if (dtype := str(getattr(value, "dtype", ""))) not in formats.FP6_DTYPES:
        return as_array(name, value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is a traced array of {dtype}, which XLA cannot read; convert it with NumPy "
            f"first, as in np.asarray({name}).astype({formats.read_as(dtype)!r})."
        )
    return jnp.asarray(np.asarray(value).astype(np.float32).astype(formats.read_as(dtype)))


def as_operand(name: str, value: object) -> jax.Array:
    """Returns an array in the type that `formats.READ_AS` gives for its own."""
    array = as_readable(name, value)
    if (dtype := formats.READ_AS.get(str(array.dtype))) is None:
        return array
    return array.astype(dtype) if formats.is_integer(dtype) else arithmetic.convert(array, dtype)


def stored(array: jax.Array, dtype: str) -> jax.Array:
    """Returns a result in its own floating-point type, if it was computed in a wider one."""
    return array if array.dtype == dtype else arithmetic.convert(array, dtype)


def require_x64_for(**dtypes: str) -> None:
    for name, dtype in dtypes.items():
        if dtype in ("float64", "complex128") and not jax.config.jax_enable_x64:
            raise ValueError(
                f"{name}={dtype!r} needs JAX's 64-bit mode; make the call inside "
                "`with jax.enable_x64():`, or set JAX_ENABLE_X64=1."
            )


def key_words(key: Any, rounding: str, shape: Sequence[int]) -> jax.Array | None:
    """Returns the key as a pair of uint32, or None unless the rounding is stochastic."""
    if rounding != "stochastic":
        return None
    if key is None:
        raise ValueError("rounding='stochastic' has key=None; pass key=jax.random.key(seed).")
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if is_typed else key
    generator = jax.random.key_impl(key) if is_typed else jax.config.jax_default_prng_impl
    is_pair = getattr(words, "shape", None) == (2,) and words.dtype == np.uint32
    if not is_pair or generator != "threefry2x32":
        shown = f"{key.dtype}{list(key.shape)}" if hasattr(key, "shape") else repr(key)
        raise TypeError(
            f"key is {shown}; pass one Threefry key, such as "
            "jax.random.key(seed, impl='threefry2x32')."
        )
    if not getattr(jax.config, "jax_threefry_partitionable", True):
        raise ValueError(
            "rounding='stochastic' uses the bits of jax.random.bits, which "
            "jax_threefry_partitionable=False changes; make the call inside "
            "`with jax.threefry_partitionable(True):`."
        )
    if symbolic.surely_above(math.prod(shape), noise.MOST_ELEMENTS):
        raise ValueError(
            f"rounding='stochastic' numbers at most 2**32 elements, and the result has shape "
            f"{tuple(shape)}; split it, and give each part its own key."
        )
    return jnp.asarray(words)
