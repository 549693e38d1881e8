"""Compares two arrays element by element. Each function takes NumPy or JAX arrays alike."""

from typing import Any

import ml_dtypes
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

type Array = Any  # NumPy's or JAX's, which share no static type.
type Comparison = tuple[Array, Array]  # Which elements are wrong, and a size by which to rank them.


def is_float(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).name.startswith(("float", "bfloat", "complex"))


def _parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _codes(array: Array) -> Array:
    return array.view(f"uint{8 * array.dtype.itemsize}")


def _sign_and_steps(array: Array) -> tuple[Array, Array]:
    """Returns whether each value is negative, and how many of its type lie nearer to zero."""
    info, codes = ml_dtypes.finfo(array.dtype), _codes(array).astype(np.uint64)
    width = np.uint64(info.nexp + info.nmant)
    return codes >> width != 0, codes & ((np.uint64(1) << width) - np.uint64(1))


def widen(array: Array) -> Array:
    """Returns the array in float64 or complex128, unless the array is wider still."""
    xp = array.__array_namespace__()
    if xp is np:
        is_long = _parts(array)[0].dtype.itemsize > 8
        return array if is_long else array.astype(complex if array.dtype.kind == "c" else float)
    if array.dtype == np.complex64:
        return lax.complex(widen(array.real), widen(array.imag))
    if array.dtype.name not in ("float32", "bfloat16"):
        return array if array.dtype.kind == "c" else array.astype(float)
    # XLA may flush subnormals when it converts them.
    info, (negative, steps) = ml_dtypes.finfo(array.dtype), _sign_and_steps(array)
    tiny = steps.astype(np.float64) * 2.0 ** (info.minexp - info.nmant)
    return xp.where(steps >> info.nmant == 0, xp.where(negative, -tiny, tiny), array.astype(float))


def distance(actual: Array, expected: Array) -> Array:
    xp = actual.__array_namespace__()
    if actual.dtype.kind not in "iu":
        return xp.abs(widen(actual) - widen(expected))
    # float64 cannot tell large integers apart.
    high, low = (pick(actual, expected).astype(np.uint64) for pick in (xp.maximum, xp.minimum))
    return (high - low).astype(np.float64)


def ulps(actual: Array, expected: Array) -> Array:
    """Returns how many steps of their type lie between the values. The two zeros are one value."""
    if not is_float(actual.dtype):
        return distance(actual, expected)
    xp, counts = actual.__array_namespace__(), []
    for pair in zip(_parts(actual), _parts(expected), strict=True):
        (a_sign, a), (b_sign, b) = map(_sign_and_steps, pair)
        counts.append(xp.where(a_sign == b_sign, xp.maximum(a, b) - xp.minimum(a, b), a + b))
    return xp.maximum(counts[0], counts[-1]).astype(np.float64)


def _unless_nonfinite(right: Array, actual: Array, expected: Array, allow_nonfinite: bool) -> Array:
    xp, a, b = actual.__array_namespace__(), widen(actual), widen(expected)
    right = right & xp.isfinite(a) & xp.isfinite(b)
    if not allow_nonfinite:
        return right
    same = [
        (left == other) | (xp.isnan(left) & xp.isnan(other))
        for left, other in zip(_parts(a), _parts(b), strict=True)
    ]
    return right | (same[0] & same[-1])


def by_tolerance(
    actual: Array, expected: Array, rtol: Array, atol: Array, *, nonfinite: bool
) -> Comparison:
    xp, error = actual.__array_namespace__(), distance(actual, expected)
    allowed = widen(atol) + widen(rtol) * xp.abs(widen(expected))
    right = error <= allowed
    if xp is not np:  # XLA may flush a subnormal difference to zero.
        right &= (allowed > 0) | (ulps(actual, expected) == 0)
    return ~_unless_nonfinite(right, actual, expected, nonfinite), error


def by_ulps(actual: Array, expected: Array, most: Array, *, nonfinite: bool) -> Comparison:
    right = _unless_nonfinite(ulps(actual, expected) <= most, actual, expected, nonfinite)
    return ~right, distance(actual, expected)


def by_bits(actual: Array, expected: Array) -> Comparison:
    if isinstance(actual, np.ndarray):
        raw = f"V{actual.dtype.itemsize}"
        return actual.view(raw) != expected.view(raw), distance(actual, expected)
    pairs = zip(_parts(actual), _parts(expected), strict=True)
    differ = [_codes(a) != _codes(b) if is_float(a.dtype) else a != b for a, b in pairs]
    return differ[0] | differ[-1], distance(actual, expected)
