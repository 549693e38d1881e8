"""The oracle's rounding: scale to a whole number of units, round that, and scale back."""

import jax
import ml_dtypes
import numpy as np
from jax.extend.random import threefry2x32_p
from numpy.typing import ArrayLike

from jaxconv.spec.numerics import Numerics, RoundingName

type Key = jax.Array | np.ndarray | None
_CACHED_ELEMENTS = 2**15


def format_limits(name: str) -> tuple[int, int, float]:
    """Returns the fraction bits, least normal exponent and largest value of a format."""
    if name in ("tf32", "xf32"):
        return 10, -126, (2 - 2.0**-10) * 2.0**127
    info = ml_dtypes.finfo(np.dtype(name))
    return info.nmant, info.minexp, float(info.max)


def least_normal(name: str) -> float:
    return 2.0 ** format_limits(name)[1]


def as_numpy(name: str, array: ArrayLike) -> np.ndarray:
    """Returns the argument `name` as a NumPy array."""
    return np.asarray(array)


def widen(values: ArrayLike) -> np.ndarray:
    """Returns the values as float64, int64 or complex128."""
    values = np.asarray(values)
    if "int" in values.dtype.name:
        return values.astype(np.int64)
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def from_parts(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    """Returns `real + 1j * imaginary`, but keeping inf and the sign of zero."""
    return np.stack(np.broadcast_arrays(real, imaginary), axis=-1).view(np.complex128)[..., 0]


def round_to(
    values: ArrayLike,
    name: str | None,
    rounding: RoundingName = "nearest",
    saturate: bool = False,
    noise: np.ndarray | None = None,
) -> np.ndarray:
    """Rounds to a format, and returns 64-bit values. Stochastic rounding reads uint32 `noise`."""
    values = widen(values)
    if name is None:
        return values
    if name == "int32":
        return widen(values.astype(np.int32))
    if "int" in name:
        info, whole = ml_dtypes.iinfo(np.dtype(name)), to_whole(values, rounding, noise)
        return np.clip(whole, info.min, info.max) + 0.0
    if name.startswith("complex"):
        part = np.finfo(name).dtype.name
        return from_parts(round_to(values.real, part), round_to(values.imag, part))
    if values.size > _CACHED_ELEMENTS and noise is None:  # Three times as quick, in the cache.
        parts = np.array_split(values.ravel(), -(-values.size // _CACHED_ELEMENTS))
        rounded = np.concatenate([round_to(each, name, rounding, saturate) for each in parts])
        return rounded.reshape(values.shape)
    if name == "xf32" and rounding == "nearest":
        rounding = "toward_zero"
    fraction_bits, least_exponent, largest = format_limits(name)
    with np.errstate(all="ignore"):
        unit = np.maximum(np.frexp(values)[1] - 1, least_exponent) - fraction_bits
        units = np.ldexp(np.abs(values, dtype=np.float64), -unit)
        whole = to_whole(units, rounding, noise)
        size = np.ldexp(np.maximum(whole, name.endswith("fnu")), unit)
    is_fnuz = name.endswith("fnuz")
    saturate = saturate or name.startswith(("float6_", "float4_"))  # They have no inf or NaN.
    clamps = np.where(
        np.isinf(values), saturate and not is_fnuz, saturate or rounding == "toward_zero"
    )
    beyond = np.nan if "fn" in name else np.inf
    rounded = np.copysign(np.where(size > largest, np.where(clamps, largest, beyond), size), values)
    if name.endswith("fnu"):  # It has no sign, and no zero.
        at_zero = 2.0**least_exponent if saturate else np.nan
        return np.where(values > 0, rounded, np.where(values == 0, at_zero, np.nan))
    return np.where(rounded == 0, 0.0, rounded) if is_fnuz else rounded


@np.errstate(all="ignore")
def to_whole(values: np.ndarray, rounding: RoundingName, noise: np.ndarray | None) -> np.ndarray:
    """Rounds to whole numbers, and returns float64."""
    sizes = np.abs(values, dtype=np.float64)
    whole = np.rint(sizes) if rounding == "nearest" else np.floor(sizes)
    if rounding == "stochastic":
        whole = whole + (np.floor((sizes - whole) * 2.0**32) + noise >= 2.0**32)
    return np.copysign(whole, values)


def store(values: ArrayLike, dtype: str) -> np.ndarray:
    """Rounds to nearest and converts. Every NaN gets the same bits, or is 0 in a type with none."""
    rounded = round_to(values, dtype)
    if rounded.dtype.kind == "c":
        parts = (store(part, "float64") for part in (rounded.real, rounded.imag))
        return from_parts(*parts).astype(dtype)
    if dtype == "int32":
        return rounded.astype(dtype)
    has_nan = not dtype.startswith(("float6_", "float4_", "int", "uint"))
    return np.where(np.isnan(rounded), np.nan if has_nan else 0, rounded).astype(dtype)


def noise_at(key: Key, index: np.ndarray, rounding: RoundingName) -> np.ndarray | None:
    """Returns the random bits for these flat indices, or None unless the rounding is stochastic."""
    if rounding != "stochastic":
        return None
    if key is None:
        raise ValueError("rounding='stochastic' has key=None; pass the key of the call.")
    words, counters = jax.random.key_data(key), index.astype(np.uint32)
    halves = threefry2x32_p.bind(words[0], words[1], np.zeros_like(counters), counters)
    return np.bitwise_xor(*map(np.asarray, halves))


def finish(values: np.ndarray, numerics: Numerics, key: Key, index: np.ndarray) -> np.ndarray:
    """Rounds and stores the result. `index` holds flat indices, for stochastic rounding."""
    target = numerics.round_result or numerics.out_dtype
    noise = noise_at(key, index, numerics.rounding)
    return store(
        round_to(values, target, numerics.rounding, numerics.saturate, noise), numerics.out_dtype
    )
