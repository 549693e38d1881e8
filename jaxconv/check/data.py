"""Seeded test data that is the same on every machine and with every version of every library.

NumPy promises only a bit generator's raw stream, and `log` and `exp` differ between machines. So
values are made from that stream with the operations that IEEE 754 defines exactly.
"""

import math

import numpy as np

from jaxconv.oracle.rounding import format_limits
from jaxconv.spec import checks, formats

# A fast sum may flush or overflow on these, so only the portable modes have a right answer.
EXTREME_PATTERNS = ("subnormal", "random_bits", "special")
PATTERNS = ("dyadic", "normal", "heavy_tailed", "ones", "cancelling", "tied", *EXTREME_PATTERNS)
EXACT_SUMS = "exact_sums"  # It makes a problem's arrays together: see `exact_data`.
_CHUNK = 2**16
_MOST_DYADIC_TERMS = 3 * 2**20  # Their sizes then add up to 93% of what float32 can count.


def stream(*seed: int) -> np.random.PCG64:
    return np.random.PCG64(list(seed))


def make(
    pattern: str,
    shape: tuple[int, ...],
    dtype: str,
    source: np.random.PCG64,
    *,
    terms: int | None = None,
    summed_axis: int | None = None,
) -> np.ndarray:
    """Returns an array of one of `PATTERNS`, which docs/sweeps.md describes.

    Args:
      terms: Marks the array as weights in sums of this many terms. They are made so that the sums
        have about the size of the other operand.
      summed_axis: The axis along which "cancelling" cancels.
    """
    checks.choice("pattern", pattern, PATTERNS)
    if dtype in formats.COMPLEX_DTYPES:
        part = np.finfo(dtype).dtype.name
        parts = [
            make(pattern, shape, part, source, terms=terms, summed_axis=summed_axis) for _ in "ri"
        ]
        return np.stack(parts, axis=-1).view(dtype)[..., 0]
    values = np.empty(math.prod(shape), dtype)
    for start in range(0, values.size, _CHUNK):
        raw = source.random_raw(min(_CHUNK, values.size - start))
        values[start : start + _CHUNK] = _from_bits(pattern, raw, dtype, terms)
    values = values.reshape(shape)
    if pattern == "cancelling" and summed_axis is not None and dtype in formats.FLOAT_DTYPES:
        _plant_opposites(np.moveaxis(values, summed_axis, 0), negate=terms is not None)
    return values


def kept(raw: np.ndarray, share: float) -> np.ndarray:
    """Returns True for about this share of some raw words, or for all if it is 1 or more."""
    return (raw >> 11) * 2.0**-53 < share


def _from_bits(pattern: str, raw: np.ndarray, dtype: str, terms: int | None) -> np.ndarray:
    if pattern == "ones":
        return np.ones(len(raw), dtype)
    if pattern == "dyadic":
        steps = (raw % 9).astype(np.int8) - 4
        steps *= kept(raw, _MOST_DYADIC_TERMS / (terms or 1))
        if np.dtype(dtype).name.startswith("uint"):
            return np.abs(steps).astype(dtype)
        return _stored(steps if dtype in formats.INTEGER_DTYPES else steps / 4, dtype)
    codes = raw.astype(f"uint{8 * formats.itemsize(dtype)}")
    if dtype in formats.INTEGER_DTYPES:
        return (codes & 15 if dtype.endswith("int4") else codes).view(dtype)
    if dtype in formats.READ_AS:  # Their range is too small to scale weights, or holds no zero.
        return _stored(_values("normal", raw, dtype, None), dtype)
    if pattern == "random_bits":
        with np.errstate(invalid="ignore"):
            is_finite = np.isfinite(codes.view(dtype))
        top = 1 << (8 * codes.itemsize - 2)  # Without the exponent's top bit, a value is below 2.
        codes = np.where(is_finite, codes, codes ^ top) & ~codes.dtype.type(top if terms else 0)
        return np.where(codes == 2 * top, 0, codes).view(dtype)  # That code is NaN in fnuz.
    values = _values(pattern, raw, dtype, terms)
    return values if dtype == "float64" else values.astype(np.float32).astype(dtype)


def _stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == formats.E8M0:
        values = np.maximum(np.abs(values), 0.25)
    return values.astype(np.float32 if values.dtype.kind == "f" else values.dtype).astype(dtype)


def _values(pattern: str, raw: np.ndarray, dtype: str, terms: int | None) -> np.ndarray:
    uniform = ((raw >> 12) + 0.5) * 2.0**-52
    scale, spare = 1 / math.sqrt(terms or 1), (raw & 0xFFF).astype(np.int64)
    if pattern == "heavy_tailed":  # Student's t with two degrees of freedom.
        return ((2 * uniform - 1) / np.sqrt(2 * uniform * (1 - uniform))).clip(-100, 100) * scale
    if pattern == "tied":
        exponents = np.array([0, -6, -12] if formats.itemsize(dtype) > 1 else [0, -3, -6])
        return np.ldexp(np.array([1.0, -1.0, 3.0, -3.0])[spare % 4], exponents[spare // 4 % 3])
    # Tukey's lambda distribution at 1/8 is close to the normal, and needs only square roots.
    low, high = (np.sqrt(np.sqrt(np.sqrt(each))) for each in (uniform, 1 - uniform))
    normal = (low - high) * 5.39
    if pattern == "cancelling":
        return np.ldexp(normal, -_half_spread(dtype))
    if pattern == "subnormal" and terms is None:
        return np.ldexp(normal, format_limits(dtype)[1] - 1)
    if pattern == "special":
        specials = np.array([np.inf, -np.inf, np.nan, *[0.0, -0.0] * 8])
        return np.where(
            spare // 4 < len(specials), specials[spare // 4 % len(specials)], normal * scale
        )
    return normal * scale


def _half_spread(dtype: str) -> int:
    return min(-format_limits(dtype)[1] // 3, 20)


def _plant_opposites(values: np.ndarray, *, negate: bool) -> None:
    """Makes the outer two of every three large: equal in one operand, and opposite in the other."""
    whole = len(values) - len(values) % 3
    large = np.ldexp(values[:whole:3].astype(np.float64), 2 * _half_spread(values.dtype.name))
    values[:whole:3], values[2:whole:3] = large, -large if negate else large


def sample_positions(extents: tuple[int, ...], count: int, source: np.random.PCG64) -> np.ndarray:
    """Returns the first, middle and last position of every axis, and up to `count` others."""
    landmarks = np.meshgrid(*([0, size // 2, size - 1] for size in extents), indexing="ij")
    rows = np.stack(landmarks, axis=-1).reshape(math.prod(landmarks[0].shape), -1)
    drawn = (source.random_raw((count, len(extents))) >> 1).astype(np.int64) % extents
    return np.unique(np.concatenate([rows, drawn]), axis=0)
