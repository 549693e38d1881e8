"""Seeded test data."""

import math

import numpy as np

from jaxconv.spec import checks

PATTERNS = ("dyadic", "normal", "heavy_tailed", "ones")
# Dyadic products are multiples of 1/16 and at most 1, so float32 sums this many exactly.
DYADIC_EXACT_TERMS = 2**20


def make(
    pattern: str, shape: tuple[int, ...], dtype: str, rng: np.random.Generator, scale: float = 1.0
) -> np.ndarray:
    """An array of one of `PATTERNS`. `scale` is ignored by those whose sums are exact.

    "dyadic" is the multiples of 1/4 from -1 to 1. "heavy_tailed" is Student's t with three degrees
    of freedom, cut off at 100 so that half-precision results stay finite.
    """
    checks.choice("pattern", pattern, PATTERNS)
    if pattern == "ones":
        return np.ones(shape, dtype)
    if pattern == "dyadic":
        return (np.arange(-4, 5) / 4).astype(dtype)[rng.integers(9, size=shape, dtype=np.int8)]
    if pattern == "normal":
        values = rng.standard_normal(shape, np.float64 if dtype == "float64" else np.float32)
    else:
        values = rng.standard_t(3, shape).clip(-100, 100)
    values *= scale
    return values.astype(dtype, copy=False)


def sample_positions(extents: tuple[int, ...], count: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct positions: the first, middle and last of every axis, and up to `count` at random."""
    landmarks = np.meshgrid(*([0, size // 2, size - 1] for size in extents), indexing="ij")
    rows = np.stack(landmarks, axis=-1).reshape(math.prod(landmarks[0].shape), -1)
    return np.unique(
        np.concatenate([rows, rng.integers(extents, size=(count, len(extents)))]), axis=0
    )
